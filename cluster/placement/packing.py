"""Which of the free devices a replica takes. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def pack(
    offers: Mapping[str, Sequence[T]],
    count: int,
    own: Counter[str],
    others: Counter[str],
) -> list[tuple[str, T]] | None:
    """``count`` (host, device) pairs on as few hosts as will do, or None if there are too few.

    ``offers`` lists each host's devices, best first; of equal hosts the earlier wins. ``own`` and
    ``others`` count the ranks that this replica and its siblings already have on each host.
    """
    left = {host: devices for host, devices in offers.items() if devices}
    chosen: list[tuple[str, T]] = []
    while missing := count - len(chosen):
        if not left:
            return None
        host = min(
            left,
            key=lambda host: (-own[host], -min(len(left[host]), missing), others[host]),
        )
        chosen += [(host, device) for device in left.pop(host)[:missing]]
    return chosen


def pinned_order(pins: Sequence[T], replica: int, size: int, replicas: int) -> list[T]:
    """The pins that a replica may use: its own consecutive part, then the spares."""
    return [*pins[replica * size : (replica + 1) * size], *pins[size * replicas :]]
