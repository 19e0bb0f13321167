"""The worker: a thin shell that runs a runner on one thread and answers for it on another.

Methods report trouble by returning a ``Fault``. Those that involve the group name its generation,
so that a call which arrives after ``leave`` does nothing.
"""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeVar, cast

from shardwell.core import nvml
from shardwell.core.compiling import is_compiling
from shardwell.core.endpoint import LOOPBACK, Endpoint
from shardwell.core.errors import ShardwellError
from shardwell.core.process import Identity, init_process, large_imports
from shardwell.core.protocol import StoreIndex
from shardwell.kernels.candidates import CANDIDATES
from shardwell.parallel.transport import Transport
from shardwell.workers.channel import StepChannel
from shardwell.workers.checkpoint.source import Adapter
from shardwell.workers.config import RunnerConfig
from shardwell.workers.control_messages import CaptureGraph, CommitAdapters, Control, ControlReply
from shardwell.workers.device import UnusableGpuError, is_device_error, name_device, pin_gpu
from shardwell.workers.holdings import Assignment, Holdings, Setup
from shardwell.workers.host_store.files import Segments, StoreAccess
from shardwell.workers.runner_thread import RunnerThread

if TYPE_CHECKING:  # torch takes seconds to import, and the driver imports this module too
    from shardwell.parallel.group import Group
    from shardwell.parallel.rendezvous import StoreHost
    from shardwell.workers.kernel_check import KernelCheck
    from shardwell.workers.runner import Runner

T = TypeVar("T")
log = logging.getLogger(__name__)

HEARTBEAT_S = 0.5

_UNWIND_S = 2.0  # for a thread to come out of NCCL's start, once its peer has gone
_NCCLS_CUDA_ERROR = "ncclUnhandledCudaError"

FaultKind = Literal[
    "exited",
    "frozen",
    "stuck",  # alive, but it did not come back from a kernel or a collective
    "error",
    "device_error",
    "out_of_memory",
    "graph_capture",  # the replica goes on without CUDA graphs
    "refused",  # the checkpoint or the settings are at fault
    "restart",  # asked for by an operator
    "collective",  # the group broke, and this rank only noticed
]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    cause: str


@dataclass(frozen=True)
class Heartbeat:
    stage: tuple[str, int, int] | None
    compiling: bool
    memory_bytes: int


def init_worker_process(env: Mapping[str, str]) -> Identity:
    """For a worker that is a Ray actor."""
    identity = init_process(env)
    # Our kernels bring their own threads; these pools would only compete with them.
    for pool in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(pool, "1")
    return identity


def local_identity() -> Identity:
    """For a worker outside Ray. Its parent holds its process, so nothing has to find it again."""
    return Identity(os.getpid(), 0, socket.gethostname(), "", LOOPBACK, "")


class Worker:
    def __init__(
        self,
        init: Callable[[], Identity],
        thread_context: AbstractContextManager[object] | None = None,
    ) -> None:
        """``init`` prepares the process. The runner's thread runs inside ``thread_context``."""
        self._identity = init()
        self._thread = RunnerThread(thread_context)
        self._device = "cpu"
        self._assignment: Assignment | None = None
        self._load_begun = False
        self._runner: Runner | None = None
        self._loaded: RunnerConfig | None = None
        self._fallbacks: Mapping[str, str] = {}
        self._setup: Setup | None = None
        self._kernel_check: KernelCheck | None = None
        self._failed_kernels: dict[str, str] = {}
        self._nccl_has_started = False
        self._forming: threading.Thread | None = None  # one that a failed join left behind
        self._device_errors: list[Exception] = []
        self._stage: tuple[str, int, int] | None = None
        self._fault: Fault | None = None
        self._left = -1  # the last generation that it was told to leave
        self._latest = -1  # and the last that a call has named
        self._cancelled = threading.Event()
        self._store: StoreHost | None = None
        self._group: Group | None = None
        self._channel: StepChannel | None = None

    async def identify(self) -> Identity:
        return self._identity

    async def heartbeat(self) -> Heartbeat:
        """Answers after a pause, so that a call is always open for a death to break."""
        await asyncio.sleep(HEARTBEAT_S)
        memory = self._runner.memory_bytes() if self._runner else 0
        return Heartbeat(self._stage, is_compiling(self._thread.id), memory)

    async def holdings(self) -> Holdings:
        generation = max(self._latest, self._left)
        return Holdings(self._assignment, self._loaded, generation, self._fallbacks, self._setup)

    async def preload(self, config: RunnerConfig) -> Fault | None:
        def run() -> None:
            with large_imports():
                from shardwell.workers.runner import preload

            preload(config)

        return await self._run(run)

    async def load(
        self, config: RunnerConfig, assignment: Assignment, store: StoreAccess | None
    ) -> dict[str, str] | Fault:
        """Returns the kernels that fail here and the candidates that do not win, and why."""
        # Now, or a new driver would take it for a standby while this waits behind ``preload``.
        self._assignment = self._assignment or assignment

        def run() -> None:
            if self._load_begun:
                return
            self._load_begun = True
            self._progress("importing torch", 0, 1)
            # Freezing the heap of a process that has served before would keep its garbage.
            imported = "shardwell.workers.runner" in sys.modules
            with contextlib.nullcontext() if imported else large_imports():
                if assignment.gpu_uuid:
                    pin_gpu(assignment.gpu_uuid)
                importlib.import_module("shardwell.workers.runner")

            rank, size = assignment.rank, assignment.world_size
            self._device = config.device
            if config.device == "cuda" and not assignment.gpu_uuid:
                import torch

                self._device = f"cuda:{rank % torch.cuda.device_count()}"
                torch.cuda.set_device(self._device)
            if assignment.gpu_uuid and not config.reference_kernels:
                from shardwell.workers.kernel_check import KernelCheck

                self._kernel_check = KernelCheck(config, rank, size)
                self._failed_kernels = self._kernel_check.run(self._progress)
            self._progress("preparing kernels", 0, 1)
            self._runner = self._make_runner(config, assignment, store)
            if self._kernel_check:
                # A group does without all that any of its ranks reports, so its ranks are alike.
                self._runner.prefer(winners := self._kernel_check.winners)
                self._failed_kernels |= dict.fromkeys(CANDIDATES.keys() - winners, "it did not win")
            self._loaded = config
            log.info("Loaded shard %d of %d on %s", rank, size, assignment.device)

        return await self._run(run) or self._fault or self._failed_kernels

    def _make_runner(
        self, config: RunnerConfig, assignment: Assignment, store: StoreAccess | None
    ) -> "Runner":
        from shardwell.workers.runner import Runner

        rank, size = assignment.rank, assignment.world_size
        return Runner(config, rank, size, self._progress, assignment.threads, store=store)

    async def unload(self) -> None:
        """Free the shard and end the runner's thread, in a process that lives on."""

        def run() -> None:
            self._runner = None
            if self._device != "cpu":
                gc.collect()  # the next engine measures the memory that is free

        await self._run(run)
        self._thread.stop()

    async def open_store(self, generation: int) -> Endpoint | Fault:
        def run() -> Endpoint:
            from shardwell.parallel.rendezvous import StoreHost

            self._store = StoreHost(self._identity.address)
            return self._store.endpoint

        return await self._run(run, generation)

    async def join(
        self,
        generation: int,
        store: Endpoint,
        transport: Transport,
        timeout_s: float,
        fallbacks: Mapping[str, str],
    ) -> str | Fault | None:
        """``fallbacks`` are the kernels that fail on any rank. Returns why NCCL is not in use."""
        cancelled = self._cancelled

        def run() -> str | None:
            from shardwell.parallel.rendezvous import AbandonedError, form_group

            assert self._runner and self._assignment
            self._fallbacks = fallbacks
            self._runner.fall_back(fallbacks)
            if self._kernel_check:
                used = [name for name in self._kernel_check.winners if name not in fallbacks]
                log.info("Candidates in use: %s", "; ".join(used) or "none")
            try:
                self._group = group = form_group(
                    store,
                    self._assignment.rank,
                    self._assignment.world_size,
                    address=self._identity.address,
                    device=self._device,
                    timeout_s=timeout_s,
                    cancelled=cancelled,
                    transport=transport,
                    nccl_obstacle=self._nccl_obstacle,
                )
            except AbandonedError as error:
                self._forming = error.thread if self._device != "cpu" else None
                raise
            self._nccl_has_started |= group.nccl_obstacle is None
            if cancelled.is_set():
                group.abort()
            self._runner.join(group)
            log.info("Joined generation %d", generation)
            return group.nccl_obstacle

        return await self._run(run, generation)

    def _nccl_obstacle(self) -> str:
        """NCCL's first start in a process asks after every card of the host, visible or not."""
        if self._nccl_has_started or not (lost := nvml.lost_gpus()):
            return ""
        return f"GPU {', '.join(map(str, lost))} of {self._identity.host} has fallen off the bus"

    async def open_host_store(
        self, generation: int, access: StoreAccess | None
    ) -> tuple[Segments, list[StoreIndex] | None] | Fault:
        def run() -> tuple[Segments, list[StoreIndex] | None]:
            assert self._runner
            return self._runner.open_host_store(access)

        return await self._run(run, generation)

    async def measure(self, generation: int, adapters: Sequence[Adapter]) -> int | Fault:
        def run() -> int:
            assert self._runner
            self._runner.free_kv()  # new adapters may need some of its room
            self._runner.set_adapters(adapters)
            return self._runner.measure_kv_blocks()

        return await self._run(run, generation)

    async def prepare(self, generation: int, setup: Setup, warm_up: bool) -> list[int] | Fault:
        """Get ready for steps. Returns the sizes of the graphs that are left to capture."""

        def run() -> list[int]:
            assert self._runner
            self._runner.set_adapters(setup.adapters)
            self._runner.allocate_kv(setup.num_blocks)
            if warm_up:
                self._runner.warm_up()
            else:
                self._runner.reserve_workspace()
            self._setup = setup
            return self._runner.missing_graphs

        return await self._run(run, generation)

    async def serve(self, generation: int, driver: Endpoint) -> Fault:
        """Run the driver's steps until something ends that."""
        cancelled = self._cancelled

        def run() -> Fault:
            assert self._runner and self._assignment
            self._channel = StepChannel(driver, self._assignment.rank)
            if cancelled.is_set():
                self._channel.interrupt()
            self._channel.serve(self._runner, self._obey)
            return Fault("collective", "the connection to the driver ended")

        return await self._run(run, generation)

    def _obey(self, message: Control) -> ControlReply:
        assert self._runner
        if isinstance(message, CaptureGraph):
            self._runner.capture(message.size)
            return ControlReply()
        if isinstance(message, CommitAdapters):
            self._runner.set_adapters(message.adapters)
            self._runner.warm_up()
            self._setup = self._setup and replace(self._setup, adapters=message.adapters)
            self._stage = None
            return ControlReply()
        try:
            self._runner.set_adapters(message.adapters)
        except Exception as error:
            fault = self._classify(error)
            if fault.kind not in ("refused", "out_of_memory"):
                raise
            log.warning("Refused the adapters: %s", fault.cause)
            return ControlReply(fault.cause)
        return ControlReply()

    async def abort(self) -> None:
        """Make every wait in the group end."""
        if self._group:
            await asyncio.to_thread(self._group.abort)

    async def leave(self, generation: int) -> Fault | None:
        """Abort the group, and return once this rank is idle, with any fault of its own.

        A rank that was only waiting for another returns at once. One that is stuck cannot.
        """
        self._left = max(self._left, generation)
        self._cancelled.set()
        self._cancelled = threading.Event()
        if self._runner is None:
            return self._fault
        if self._channel:
            self._channel.interrupt()
        await self.abort()

        def run() -> None:
            assert self._runner
            self._group = self._channel = None
            self._runner.leave()
            if self._store:
                self._store.close()
                self._store = None

        await self._run(run)
        fault, self._fault = self._fault, None
        return fault or await self._stranded()

    async def _stranded(self) -> Fault | None:
        """NCCL's start cannot be cancelled, and spins until its peers come or the process ends.

        Its non-blocking mode could be, but hands every later collective to a thread of its own.
        """
        if forming := self._forming:
            await asyncio.to_thread(forming.join, _UNWIND_S)
            if forming.is_alive():
                return Fault("collective", "NCCL's start is still waiting for a peer that has gone")
        self._forming = None
        return None

    async def _run(self, work: Callable[[], T], generation: int | None = None) -> T | Fault:
        def guarded() -> T | Fault:
            if generation is not None and generation <= self._left:
                return Fault("collective", f"generation {generation} is over")
            try:
                return work()
            except Exception as error:
                fault = self._classify(error)
                if fault.kind in ("device_error", "graph_capture"):
                    # Its frames hold tensors, whose destructors may now abort the process.
                    self._device_errors.append(error)
                if fault.kind == "graph_capture" and self._kernel_check:
                    self._kernel_check.capture_failed(fault.cause)
                if fault.kind != "collective":
                    self._report(error)
                    # NCCL says only that CUDA failed. The next call of ours gets CUDA's own words.
                    vague = self._fault and _NCCLS_CUDA_ERROR in self._fault.cause
                    if self._fault is None or (vague and fault.kind == "device_error"):
                        self._fault = fault
                return fault
            finally:
                self._stage = None

        if generation is not None:
            self._latest = max(self._latest, generation)
        return await asyncio.wrap_future(self._thread.submit(guarded))

    def _report(self, error: Exception) -> None:
        log.error("%s", self._named("".join(traceback.format_exception(error)).rstrip()))

    def _classify(self, error: Exception) -> Fault:
        from shardwell.kernels.interface import CaptureError, ExchangeAborted
        from shardwell.parallel.group import GroupError
        from shardwell.workers.runner import is_out_of_memory

        cause = self._named(f"{type(error).__name__}: {error}")
        if isinstance(error, GroupError | ExchangeAborted | ConnectionError):
            return Fault("collective", cause)
        if isinstance(error, CaptureError) and error.__cause__:
            # These pass, and must not be remembered against graphs.
            fault = self._classify(cast(Exception, error.__cause__))
            if fault.kind in ("collective", "out_of_memory"):
                return fault
        if isinstance(error, CaptureError):
            return Fault("graph_capture", self._named(f"a pass could not be captured: {error}"))
        if isinstance(error, UnusableGpuError):
            return Fault("device_error", str(error))
        if isinstance(error, ShardwellError):
            return Fault("refused", self._named(str(error)))
        if is_out_of_memory(error):
            return Fault("out_of_memory", cause)
        return Fault("device_error" if is_device_error(cause) else "error", cause)

    def _named(self, message: str) -> str:
        if not (self._assignment and self._assignment.gpu_uuid):
            return message
        return name_device(message, f"{self._assignment.device} on {self._identity.host}")

    def _progress(self, stage: str, done: int, total: int) -> None:
        self._stage = (stage, done, total)
