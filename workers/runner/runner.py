"""One rank: a shard of the model, its KV cache, and the steps that run on them."""

import gc
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar, TypeVarTuple

import psutil
import torch

from shardwell.core.machine import available_memory
from shardwell.core.protocol import LAST_SAMPLED, LateMasks, Step, StoreIndex, StoreReport
from shardwell.parallel.group import Group, GroupError, GroupRef, SoloGroup
from shardwell.workers import memory
from shardwell.workers.checkpoint.source import Adapter
from shardwell.workers.config import Progress, RunnerConfig
from shardwell.workers.host_store.files import Segments, StoreAccess
from shardwell.workers.host_store.rank_store import RankStore
from shardwell.workers.loader import load_model, load_pooling_head
from shardwell.workers.models.decoder import Caches, CausalLM
from shardwell.workers.models.mtp import MtpModule
from shardwell.workers.runner.backends import AnyKernels, choose_kernels
from shardwell.workers.runner.block_copies import copy_blocks
from shardwell.workers.runner.block_table import BlockTable
from shardwell.workers.runner.drafters import Drafter, ModelDrafter, MtpDrafter
from shardwell.workers.runner.dummy_run import DummyRun
from shardwell.workers.runner.gpu_memory import GpuMemory
from shardwell.workers.runner.graph_runner import GraphRunner
from shardwell.workers.runner.host_memory import cpu_blocks
from shardwell.workers.runner.logprobs import score_prompts
from shardwell.workers.runner.pending import Outputs, PendingStep, StepOutputs
from shardwell.workers.runner.pooler import Pooler
from shardwell.workers.runner.sample_indices import SampleIndices
from shardwell.workers.runner.sampler import Sampler
from shardwell.workers.runner.scheduled_batch import ScheduledBatch, require
from shardwell.workers.runner.transfer import Transfers
from shardwell.workers.runner.verification import Verification
from shardwell.workers.runner.vocabulary import Vocabulary

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
MaskSource = Callable[[], LateMasks]


class Runner:
    """Loads without its peers. Then: ``join``, ``allocate_kv``, ``warm_up`` and ``launch``.

    A group that is in a hurry calls ``reserve_workspace`` in place of ``warm_up``, runs eagerly,
    and calls ``capture`` for each of ``missing_graphs`` later.

    Every rank makes the same calls in the same order, each from one thread. After an error the
    slots mean nothing until the next ``join``.
    """

    def __init__(
        self,
        config: RunnerConfig,
        rank: int,
        world_size: int,
        progress: Progress,
        threads: int = 1,
        kernels: AnyKernels | None = None,
        store: StoreAccess | None = None,
    ) -> None:
        self._config = config
        self._rank = rank
        self._world_size = world_size
        self._progress = progress
        self._kernels = kernels = kernels or choose_kernels(config, threads)
        self._device = kernels.device
        self._transfers = transfers = Transfers(self._device)
        shard = config.spec.shards(world_size)[rank]
        self._planned = memory.plan_rank(config, shard, world_size)
        self._gpu = GpuMemory(config, self._planned) if self._device.type == "cuda" else None
        self._fallbacks: frozenset[str] = frozenset()
        self._group_ref = group_ref = GroupRef(SoloGroup())
        self._joined = False
        self._digests: list[str] = []
        self.num_dummy_steps = 0

        torch.set_num_threads(threads)
        self._store = RankStore(config, shard, kernels, threads)
        self._store.open(store)
        load = partial(load_model, config, rank, world_size, kernels, group_ref, progress)
        self._model = model = self._store.model(load, group_ref, progress)
        if not config.reference_kernels:
            # torch's threads spin after each operation, on cores that the kernels need.
            torch.set_num_threads(1)

        self._slots = slots = BlockTable(
            config, model.cache_layout, model.unscaled_rope_offset, transfers
        )
        self._graph_runner = GraphRunner(config, model, kernels, group_ref, slots, transfers)
        self._vocabulary = Vocabulary(config, model, kernels, group_ref, slots, transfers)
        self._sampler = Sampler(self._vocabulary, kernels, group_ref, rank, slots.padding + 1)
        self._drafter = self._make_drafter(model.draft)
        self._pooler: Pooler | None = None
        if config.spec.pooling:
            self._pooler = Pooler(config, load_pooling_head(config, progress), kernels, transfers)
        self._dummy_run = DummyRun(
            config, slots.padding, self._graph_runner.max_rows, self._vocabulary.slice_rows
        )
        if self._gpu:
            self._gpu.count_growth(True)

    def _make_drafter(self, draft: CausalLM | MtpModule | None) -> Drafter | None:
        config, graphs, vocabulary = self._config, self._graph_runner, self._vocabulary
        if isinstance(draft, MtpModule):
            return MtpDrafter(draft, config, graphs, self._sampler, vocabulary)
        if not (draft and config.draft_model):
            return None
        own = replace(config, spec=config.draft_model.spec, num_token_ids=vocabulary.width)
        shared = self._kernels, self._group_ref, self._slots, self._transfers
        return ModelDrafter(draft, graphs, self._sampler, Vocabulary(own, draft, *shared))

    def join(self, group: Group) -> None:
        """Take a new group and empty every slot. Weights, cache and compiled code stay."""
        if (group.rank, group.size) != (self._rank, self._world_size):
            raise ValueError(
                f"This runner holds shard {self._rank} of {self._world_size}, "
                f"and cannot be rank {group.rank} of {group.size}."
            )
        if self._joined and group is not self._group_ref.group:
            self.leave()
        self._group_ref.group = group
        group.captured_by(self._graph_runner.drop_captures)
        self._joined = True
        self._slots.clear()
        if self._gpu:
            self._gpu.enforce_limit()

    def open_host_store(
        self, access: StoreAccess | None
    ) -> tuple[Segments, list[StoreIndex] | None]:
        """The files that it now has open, and the entries that it finds there."""
        self._store.open(access)
        return self._store.refs, self._store.open_cache(self._model)

    def prefer(self, candidates: Collection[str]) -> None:
        """Before its first group; see ``Kernels.prefer``."""
        self._kernels.prefer(candidates)

    def fall_back(self, kernels: Collection[str]) -> None:
        """Do without these kernels from now on; see ``Kernels.fall_back``."""
        if not self._fallbacks.issuperset(kernels):
            self._fallbacks = self._fallbacks.union(kernels)
            self._drop_captures()
            self._kernels.fall_back(self._fallbacks)

    def leave(self) -> None:
        """Close the group once the device is idle. Raises if the device is poisoned."""
        group, self._joined = self._group_ref.group, False
        group.abort()
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
        finally:
            # NCCL's abort finishes only when no graph holds its communicator.
            if not isinstance(group, SoloGroup):
                self._drop_captures()
            group.close()
            self._transfers.recycle_all()
            if self._store.copies:
                self._store.copies.abandon()

    def measure_kv_blocks(self) -> int:
        """How many blocks this rank can hold, the padding block included."""
        config, planned = self._config, self._planned
        if config.kv_cache_memory_bytes is not None:
            return memory.requested_blocks(config.kv_cache_memory_bytes, planned)
        if self._gpu is None:
            return cpu_blocks(config, planned.block_bytes, self._world_size, available_memory())

        # Everything but the cache is put in place, so that nothing has to be estimated.
        self.allocate_kv(1)
        self.reserve_workspace("measuring memory")
        with self._gpu.measuring_step():
            self._run_dummy_steps("measuring memory", self._dummy_run.largest())
        self._capture("measuring memory")
        return self._gpu.kv_blocks()

    def allocate_kv(self, num_blocks: int) -> None:
        """Replace the cache, and so empty every slot, unless it has this size already."""
        if num_blocks == self._slots.num_blocks:
            return
        self.free_kv()
        if self._gpu and num_blocks > 1:
            self._gpu.count_growth(False)
        self._graph_runner.caches = self._model.allocate_caches(num_blocks)
        self._slots.num_blocks = num_blocks

    def free_kv(self) -> None:
        self._slots.clear()
        self._slots.num_blocks = 0
        self._graph_runner.caches = Caches()
        self._drop_captures()

    def set_adapters(self, adapters: Sequence[Adapter]) -> None:
        """Replace the set of adapters. Running requests keep theirs, if it is still among them."""
        digests = [adapter.digest for adapter in adapters]
        if digests != self._digests:
            self._drop_captures()
            self._model.set_adapters(adapters)
            self._slots.set_adapters(digests)
            self._digests = digests

    def warm_up(self) -> None:
        """Compile and capture ahead of need. No request's slot or block is touched."""
        if self._device.type == "cpu":
            self._run_dummy_steps("warming up", self._dummy_run.small())
            return
        self.reserve_workspace()
        self._run_dummy_steps("warming up", self._dummy_run.varied())
        self._capture("capturing graphs")
        if self._gpu:
            self._gpu.reserve_workspace()  # a capture empties torch's cache
        # The output head is outside the graph, and may have a variant for each size.
        sizes = {min(size, self._graph_runner.max_rows) for size in self._graph_runner.buckets}
        self._run_dummy_steps("warming up", map(self._dummy_run.decodes, sorted(sizes)))

    def reserve_workspace(self, stage: str = "warming up") -> None:
        """The least that keeps a GPU within its limit: one dummy step. A CPU needs nothing."""
        if self._gpu:
            # What cuBLAS and NCCL allocate at their first use is kept, so it must come first.
            self._run_dummy_steps(stage, [self._dummy_run.decodes(1)])
            self._gpu.reserve_workspace()

    @property
    def missing_graphs(self) -> list[int]:
        return self._graph_runner.missing

    def capture(self, size: int) -> None:
        """Capture one bucket. No step may be in flight, and no request's state is touched."""
        self._collectively(self._graph_runner.capture, size)
        if self._gpu:
            self._gpu.reserve_workspace()  # a capture empties torch's cache

    def _capture(self, stage: str) -> None:
        buckets = self._graph_runner.buckets
        for done, size in enumerate(buckets):
            self._progress(stage, done, len(buckets))
            self._collectively(self._graph_runner.capture, size)

    def launch(self, step: Step, late_masks: MaskSource | None = None) -> PendingStep:
        """Queue a step without waiting for the device. Raises ``StepError`` for a faulty one.

        If the step has ``late_masks``, they are asked for once its forward pass is queued.
        """
        rows = ScheduledBatch(step)
        rows.check(self._config)
        self._slots.apply(step)
        for new_request in step.new_requests:
            self._sampler.admit(new_request)
        self._slots.claim(rows)
        self._sampler.check(step)
        if self._pooler:
            self._pooler.claim(rows)
        report = self._start_copies(step)
        for pairs in filter(None, (step.restores, step.saves)):
            pages = self._graph_runner.caches.pages
            copy_blocks(pairs, pages, self._transfers)
        require(late_masks or not step.late_masks, "nothing can give its late masks")
        pending = self._run(rows, late_masks)
        pending.store_report = report
        return pending

    def _start_copies(self, step: Step) -> Callable[[], StoreReport] | None:
        if (copies := self._store.copies) is None:
            require(not step.store, "this rank has no host store")
            return None
        copies.before_step()
        if not step.store:
            return None
        require(not (problem := copies.problem(step.store, self._slots.num_blocks)), problem or "")
        return copies.start(step.store, self._graph_runner.caches.pages, idle=not step.slots)

    @property
    def num_replays(self) -> int:
        """How many passes have run from a capture."""
        return self._graph_runner.num_replays

    def memory_bytes(self) -> int:
        """What this rank holds on its device. Safe from any thread."""
        if self._device.type == "cuda":
            return torch.cuda.memory_reserved(self._device)
        return psutil.Process().memory_info().rss

    def _run(self, rows: ScheduledBatch, late_masks: MaskSource | None = None) -> PendingStep:
        outputs = self._collectively(self._queue, rows, late_masks) if rows.count else None
        return PendingStep(rows.step.id, outputs, self._group_ref.group, self._transfers)

    def _collectively(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Run what holds collectives. A lost group is a ``GroupError``, however it shows."""
        group = self._group_ref.group
        if not self._joined:
            raise GroupError("This rank is in no group.")
        group.check()
        try:
            return work(*arguments)
        except Exception as error:
            group.check(error)
            raise

    def _queue(self, rows: ScheduledBatch, late_masks: MaskSource | None) -> Outputs | None:
        step, upload, download = rows.step, self._transfers.upload, self._transfers.download
        graphs, builder = self._graph_runner, self._graph_runner.builder
        if self._drafter:
            self._drafter.propose(rows)
        verification = None
        if step.drafts:
            verification = Verification(rows, self._model.cache_layout, builder, self._transfers)
            hidden, stops = graphs.run_with_drafts(rows, verification), rows.stops
        else:
            hidden, stops = graphs.run(rows)
        pooled = self._pooler.run(hidden, rows, stops) if self._pooler and not self._rank else None
        # An MTP head's cache needs every step's tokens, since later requests may share the blocks.
        if self._pooler and not self._pooler.leaves_draws(rows) and not self._config.mtp:
            return pooled
        draws = SampleIndices.of(rows, stops)
        if step.provisional:
            draws.lags = builder.lags(draws.slots, rows.provisional[draws.rows])
        all_draw = rows.decode_only or verification
        last = hidden if all_draw else hidden.index_select(0, upload(draws.sources))
        masks = step.masks
        if late_masks and step.late_masks:
            late = late_masks().masks
            masks = masks | {row: late[row] for row in step.late_masks if row in late}
        drawn = self._sampler.draw(last, draws, masks)
        kept = verification.accept(drawn.tokens) if verification else None
        latest = drawn.tokens if kept is None else drawn.tokens.index_select(0, kept)
        builder.held(LAST_SAMPLED).index_copy_(0, upload(rows.slots), latest)
        if self._drafter:
            ends = upload(draws.sources) if kept is None else kept
            self._drafter.follow(rows, draws, hidden, drawn.tokens, ends)
        prompt_scores = []
        if step.targets:
            parameters = self._sampler.parameters
            prompt_scores = score_prompts(hidden, rows, stops, parameters, self._vocabulary)
        if self._rank:
            return None
        outputs = StepOutputs(
            rows,
            stops,
            draws,
            finite=download(self._kernels.finite_rows(hidden)),
            tokens=download(drawn.tokens),
            maxima=[download(part) for part in drawn.maxima],
            scores=drawn.scores,
            prompt_scores=prompt_scores,
            kept=None if kept is None else download(kept),
        )
        return pooled.beside(outputs) if pooled else outputs

    def _run_dummy_steps(self, stage: str, steps: Iterable[Step]) -> None:
        steps = list(steps)
        for done, step in enumerate(steps):
            self._progress(stage, done, len(steps))
            self._sampler.admit(step.new_requests[0])
            self._run(ScheduledBatch(step)).discard()
            self.num_dummy_steps += 1
        self._sampler.admit(self._dummy_run.decodes(1).new_requests[0])

    def _drop_captures(self) -> None:
        if self._device.type == "cpu":
            self._graph_runner.drop_captures()
            return
        try:
            torch.cuda.synchronize(self._device)  # a step in flight may be using them
        finally:
            self._graph_runner.drop_captures()
            gc.collect()
        torch.cuda.empty_cache()
