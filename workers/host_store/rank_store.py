"""One rank's side of its host's store."""

import logging
from collections.abc import Callable
from typing import Any

from shardwell.core.memory_files import FileRef
from shardwell.core.protocol import StoreIndex
from shardwell.kernels.interface import Kernels
from shardwell.parallel.group import GroupRef
from shardwell.parallel.plan import Shard
from shardwell.workers.config import Progress, RunnerConfig
from shardwell.workers.host_store.copies import BlockCopies, CpuBlockCopies
from shardwell.workers.host_store.entries import open_entries
from shardwell.workers.host_store.files import Segment, Segments, StoreAccess
from shardwell.workers.host_store.gpu_copies import GpuBlockCopies
from shardwell.workers.host_store.weights import restore_weights, save_weights
from shardwell.workers.models.decoder import CausalLM

log = logging.getLogger(__name__)


class RankStore:
    """It keeps its segments open, so that a new holder can take them over from it."""

    def __init__(
        self, config: RunnerConfig, shard: Shard, kernels: Kernels[Any, Any], threads: int
    ) -> None:
        self._config, self._shard, self._kernels, self._threads = config, shard, kernels, threads
        self._segments: dict[str, Segment] = {}
        self._access: StoreAccess | None = None
        self.copies: BlockCopies | None = None

    @property
    def refs(self) -> Segments:
        return {name: segment.refs for name, segment in self._segments.items()}

    def open(self, access: StoreAccess | None) -> None:
        """With None, or if it cannot be reached, the rank does without. No step may be running."""
        self._access = None
        try:
            segments = access.segments.items() if access else ()
            self._segments = {name: self._segment(name, refs) for name, refs in segments}
        except OSError as error:
            log.warning("The host store cannot be opened: %s", error)
            return
        self._access = access

    def _segment(self, name: str, refs: tuple[FileRef, ...]) -> Segment:
        known = self._segments.get(name)
        return known if known and known.refs[0].name == refs[0].name else Segment(refs)

    def model(
        self, load: Callable[[], CausalLM], group_ref: GroupRef, progress: Progress
    ) -> CausalLM:
        """From the store, or else by ``load`` and then into the store."""
        if not (self._access and self._access.weights):
            return load()
        segment, kernels = self._segments[self._access.weights], self._kernels
        shared = {"kernels": kernels, "group": group_ref}
        # Cards with FP8 tensor cores lay FP8 out in a way that the host's others cannot read.
        packing = "e4m3" if kernels.rounds_fp8_inputs else "words"
        kept: CausalLM | None = restore_weights(
            segment, packing, shared, lambda nbytes: kernels.allocate_pages(1, nbytes)[0], progress
        )
        if kept is not None:
            log.info("Took the weights from the host store")
            return kept
        model = load()
        # Now, before any pass has had the chance to write where it should not.
        save_weights(segment, model, packing, shared, kernels.device, progress)
        return model

    def open_cache(self, model: CausalLM) -> list[StoreIndex] | None:
        """What it has of each kind of entry. None if it has no store."""
        if (access := self._access) is None:
            return None
        kernels, segments = self._kernels, [self._segments[name] for name in access.cache]
        entries = open_entries(self._config, self._shard, access, segments, kernels.heads_apart)
        if self.copies:
            self.copies.entries = entries
        elif kernels.device.type == "cuda":
            depth = model.cache_layout.depth
            self.copies = GpuBlockCopies(entries, kernels.device, depth, model.page_bytes)
        else:
            self.copies = CpuBlockCopies(entries, self._threads)
        return [each.index() for each in entries]
