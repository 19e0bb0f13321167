"""An executor's side of the host stores: their sizes, their segments, and what all ranks have."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from hashlib import sha256
from typing import Generic

import numpy as np

from shardwell.cluster.engine.executor import D
from shardwell.cluster.engine.host_cache import StoreContents
from shardwell.cluster.engine.waiting import gather_or_cancel
from shardwell.core.protocol import KEY_BYTES, StoreIndex, StoreReport
from shardwell.workers.config import RunnerConfig
from shardwell.workers.host_store.files import SegmentHolder, Segments, StoreAccess
from shardwell.workers.host_store.layout import StoreSize, copy_limits, size_store


class HostStores(ABC, Generic[D]):
    """One replica's. A subclass says which host a device is on, and who holds its segments."""

    def __init__(self, config: RunnerConfig, weights: str) -> None:
        """``weights`` is their fingerprint."""
        self._config = config
        self.sizes: dict[Hashable, StoreSize] = {}  # by host
        self.problem: str | None = None  # why some host has none
        self._hosts: dict[Hashable, list[int]] = {}  # their ranks
        self._names: dict[Hashable, list[str]] = {}
        self._copies: dict[Hashable, Segments] = {}
        self._slots: tuple[int, ...] = ()
        self._limits = 0, 0
        # All that shapes a cached byte or a packed weight, but for what a key covers.
        shaping = config.dtype, config.cache_dtype, config.max_model_len, config.num_token_ids
        identity = repr((weights, config.draft, config.device, config.reference_kernels, shaping))
        self._identity = sha256(identity.encode()).hexdigest()

    @abstractmethod
    def _host(self, device: D) -> Hashable: ...

    @abstractmethod
    def _budget(self, devices: Sequence[D]) -> int:
        """In bytes, on the host of these."""

    @abstractmethod
    async def _hold(self, host: Hashable, names: Sequence[str], copies: Segments) -> Segments:
        """See ``SegmentHolder.hold``. Raises ``OSError``."""

    async def open(self, devices: Sequence[D]) -> list[StoreAccess | None]:
        """By rank. A host without a store makes a recovery slow, and is no fault."""
        hosts: dict[Hashable, list[int]] = {}
        for rank, device in enumerate(devices):
            hosts.setdefault(self._host(device), []).append(rank)
        config, count = self._config, len(devices)
        if hosts != self._hosts:
            self._hosts, self._limits = hosts, copy_limits(config, count)
            self.sizes = {
                host: size_store(config, count, ranks, self._budget([devices[r] for r in ranks]))
                for host, ranks in hosts.items()
            }
        # An entry has the same slot on every host.
        by_kind = zip(*(size.slots for size in self.sizes.values()), strict=True)
        self._slots, self.problem = tuple(map(min, by_kind)), None
        self._names = {host: [*self._cache, *self._weights(host).values()] for host in hosts}
        found = await gather_or_cancel(map(self._open, hosts))
        by_rank = {rank: access for each in found for rank, access in each.items()}
        return [by_rank.get(rank) for rank in range(count)]

    @property
    def _cache(self) -> tuple[str, ...]:
        """The names of the segments, by kind."""
        return tuple(f"{self._identity}/cache {kind}" for kind in range(len(self._slots)))

    def _weights(self, host: Hashable) -> dict[int, str]:
        """And by rank."""
        count = sum(map(len, self._hosts.values()))
        kept = self._hosts[host] if self.sizes[host].weight_bytes else ()
        return {rank: f"{self._identity}/shard {rank} of {count}" for rank in kept}

    async def _open(self, host: Hashable) -> dict[int, StoreAccess]:
        ranks, slots = tuple(self._hosts[host]), self._slots
        cache, weights = self._cache, self._weights(host)
        try:
            held = await self.hold(host)
        except OSError as error:
            self.problem = str(error)
            return {}

        def access(rank: int) -> StoreAccess:
            own = {name: held[name] for name in (*cache, weights.get(rank)) if name}
            return StoreAccess(own, cache, slots, weights.get(rank), ranks)

        return {rank: access(rank) for rank in ranks}

    async def hold(self, host: Hashable) -> Segments:
        """Have the host's holder keep this replica's segments. A new one takes them over."""
        return await self._hold(host, self._names.get(host, ()), self._copies.get(host, {}))

    def contents(
        self, opened: Sequence[tuple[Segments, list[StoreIndex] | None]]
    ) -> StoreContents | None:
        """From what each rank has open and has found. None unless all have a store."""
        self._copies = {
            host: {name: refs for rank in ranks for name, refs in opened[rank][0].items()}
            for host, ranks in self._hosts.items()
        }
        indices = [index for _, index in opened if index is not None]
        if len(indices) < len(opened):
            self.problem = self.problem or "a worker could not open it"
            return None
        entries = tuple(map(_common_entries, zip(*indices, strict=True)))
        return StoreContents(self._slots, entries, *self._limits, self._config.device == "cpu")


class LocalHostStore(HostStores[D]):
    """For ranks on this host, with this process as the holder."""

    def __init__(self, config: RunnerConfig) -> None:
        super().__init__(config, weights="")  # the store ends with the engine, so it has no others
        self.holder = SegmentHolder()

    def _host(self, device: D) -> Hashable:
        return device.host

    def _budget(self, devices: Sequence[D]) -> int:
        return self._config.host_store_bytes or 0

    async def _hold(self, host: Hashable, names: Sequence[str], copies: Segments) -> Segments:
        return self.holder.hold(0, names, copies)


def merge_reports(reports: Sequence[StoreReport]) -> StoreReport:
    """All ranks' on one step. The worst counts."""
    return StoreReport(
        sorted({index for report in reports for index in report.damaged}),
        max(report.unwritten for report in reports),
        any(report.short_of_memory for report in reports),
    )


def _common_entries(indices: Sequence[StoreIndex]) -> list[tuple[int, bytes]]:
    """In the first rank's order. There may be a quarter of a million."""
    (slots, keys), *others = [
        (np.frombuffer(each.slots, np.int32), np.frombuffer(each.keys, f"V{KEY_BYTES}"))
        for each in indices
    ]
    size = 1 + slots.max(initial=0)
    for their_slots, their_keys in others:
        by_slot = np.zeros(max(size, 1 + their_slots.max(initial=0)), keys.dtype)
        by_slot[their_slots] = their_keys
        same = by_slot[slots] == keys
        slots, keys = slots[same], keys[same]
    return list(zip(slots.tolist(), keys.tolist(), strict=True))
