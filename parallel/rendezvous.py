"""Forming one generation's group, on a store of its own and without torch's global state."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Literal

from torch.distributed import TCPStore

from shardwell.parallel.gloo import GlooGroup
from shardwell.parallel.group import Group, GroupError, SoloGroup
from shardwell.parallel.meeting import Meeting
from shardwell.parallel.nccl import NcclGroup

Transport = Literal["auto", "gloo", "nccl"]

_POLL_S = 0.02
# The store is listening before anyone learns its port, so there is no point in retrying for long.
_CONNECT_S = 5.0
# Lets a wait that knows which ranks are late say so before the general deadline does.
_GRACE_S = 0.25


class StoreHost:
    """The store at which one generation's ranks meet. It listens on ``address`` alone."""

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        # Left to itself, torch listens on every interface.
        listener = socket.create_server((address, 0), family=family)
        self.port: int = listener.getsockname()[1]
        self._store: TCPStore | None = TCPStore(
            address,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def close(self) -> None:
        """Stop listening, which also ends every wait on this store."""
        self._store = None


def form_group(
    store_address: str,
    store_port: int,
    rank: int,
    size: int,
    *,
    address: str,
    device: str,
    timeout_s: float,
    cancelled: threading.Event,
    transport: Transport = "auto",
) -> Group:
    """Meet the other ranks, or raise ``GroupError`` by the deadline or once ``cancelled`` is set.

    ``address`` is this host's own. By default GPUs use NCCL, and CPU ranks use shared memory if
    they can all reach it, else gloo. Once the group is returned, only ``abort`` ends its waits.
    """
    if size == 1 and transport == "auto":
        return SoloGroup()
    deadline = time.monotonic() + timeout_s

    def form() -> Group:
        patience = timedelta(seconds=min(timeout_s, _CONNECT_S))
        store = TCPStore(store_address, store_port, timeout=patience, wait_for_workers=False)
        store.set_timeout(timedelta(seconds=timeout_s))
        meeting = Meeting(store, rank, size, deadline, cancelled)
        # The libraries' own waits cannot be cancelled, so enter them only when all are here.
        meeting.share("present")
        return _connect(meeting, address, device, transport)

    return _unless_cancelled(form, deadline + _GRACE_S, cancelled)


def _connect(meeting: Meeting, address: str, device: str, transport: Transport) -> Group:
    if transport == "nccl" or (transport == "auto" and device != "cpu"):
        return NcclGroup(meeting, address, device)
    if transport == "auto":
        # Imported late because it brings in Numba, which a GPU worker never needs.
        from shardwell.parallel.shared_memory import SharedMemoryGroup

        if group := SharedMemoryGroup.form(meeting):
            return group
    return GlooGroup(meeting, address)


def _unless_cancelled(
    form: Callable[[], Group], deadline: float, cancelled: threading.Event
) -> Group:
    """Run ``form`` on a thread that can be left behind, since a frozen peer can block any call.

    Such a thread ends when that peer or the store goes, and closes whatever it had formed.
    """
    outcome: Future[Group | str] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(form())
        except Exception as error:
            # Only the text is kept: a traceback would hold the store's connection open.
            outcome.set_result(str(error).strip() or repr(error))

    def discard(late: Future[Group | str]) -> None:
        if isinstance(group := late.result(), Group):
            group.close()

    threading.Thread(target=attempt, name="shardwell-rendezvous", daemon=True).start()
    while not (outcome.done() or cancelled.is_set() or time.monotonic() > deadline):
        wait([outcome], _POLL_S)
    if cancelled.is_set() or not outcome.done():
        outcome.add_done_callback(discard)
        cause = "was cancelled" if cancelled.is_set() else "timed out"
        raise GroupError(f"Forming the group {cause}.")
    if isinstance(result := outcome.result(), str):
        raise GroupError(f"The group could not form: {result}")
    return result
