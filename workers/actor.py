"""The worker actor: a thin shell that runs a runner on one thread and answers for it on another.

Methods report trouble by returning a ``Fault``. Those that involve the group name its generation,
so that a call which arrives after ``leave`` does nothing.
"""

import asyncio
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

from shardwell.workers.channel import Hello, StepChannel
from shardwell.workers.checkpoint.source import Adapter
from shardwell.workers.config import RunnerConfig
from shardwell.workers.device import UnusableGpuError, name_device, pin_gpu
from shardwell.workers.errors import ShardwellError
from shardwell.workers.process import Identity, large_imports, settle

if TYPE_CHECKING:  # torch takes seconds to import, and the driver imports this module too
    from shardwell.parallel.group import Group
    from shardwell.parallel.rendezvous import StoreHost
    from shardwell.workers.runner import Runner

T = TypeVar("T")
log = logging.getLogger(__name__)

PULSE_S = 0.5

_COMPILERS = ("shardwell.kernels.cpu.library", "triton.compiler.", "triton.runtime.build")

FaultKind = Literal[
    "exited",
    "frozen",
    "stuck",  # alive, but it did not come back from a kernel or a collective
    "error",
    "device_error",
    "out_of_memory",
    "refused",  # the checkpoint or the settings are at fault
    "restart",  # asked for by an operator
    "collective",  # the group broke, and this rank only noticed
]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    cause: str


@dataclass(frozen=True)
class Assignment:
    rank: int
    world_size: int
    gpu_uuid: str | None
    device: str  # for messages
    threads: int


@dataclass(frozen=True)
class Pulse:
    stage: tuple[str, int, int] | None
    compiling: bool
    memory_bytes: int


class Worker:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._identity = settle(env)
        # Our kernels bring their own threads; these pools would only compete with them.
        for pool in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(pool, "1")
        self._thread = ThreadPoolExecutor(1, "runner")
        self._thread_id = self._thread.submit(threading.get_ident).result()
        self._assignment: Assignment | None = None
        self._runner: Runner | None = None
        self._stage: tuple[str, int, int] | None = None
        self._fault: Fault | None = None
        self._left = -1  # the last generation that it was told to leave
        self._cancelled = threading.Event()
        self._store: StoreHost | None = None
        self._group: Group | None = None
        self._channel: StepChannel | None = None

    async def identify(self) -> Identity:
        return self._identity

    async def pulse(self) -> Pulse:
        """Answers after a pause, so that a call is always open for a death to break."""
        await asyncio.sleep(PULSE_S)
        memory = self._runner.memory_bytes() if self._runner else 0
        return Pulse(self._stage, self._is_compiling(), memory)

    async def preload(self, config: RunnerConfig) -> Fault | None:
        def run() -> None:
            with large_imports():
                from shardwell.workers.runner import preload

            preload(config)

        return await self._run(run)

    async def load(self, config: RunnerConfig, assignment: Assignment) -> Fault | None:
        def run() -> None:
            if self._assignment is not None:
                return
            self._assignment = assignment
            self._progress("starting", 0, 1)
            with large_imports():
                if assignment.gpu_uuid:
                    pin_gpu(assignment.gpu_uuid)
                from shardwell.workers.runner import Runner

            rank, size = assignment.rank, assignment.world_size
            self._runner = Runner(config, rank, size, self._progress, assignment.threads)
            log.info("Loaded shard %d of %d on %s", rank, size, assignment.device)

        return await self._run(run) or self._fault

    async def open_store(self, generation: int) -> int | Fault:
        def run() -> int:
            from shardwell.parallel.rendezvous import StoreHost

            self._store = StoreHost(self._identity.address)
            return self._store.port

        return await self._run(run, generation)

    async def join(
        self, generation: int, store: tuple[str, int], device: str, timeout_s: float
    ) -> Fault | None:
        cancelled = self._cancelled

        def run() -> None:
            from shardwell.parallel.rendezvous import form_group

            assert self._runner and self._assignment
            self._group = form_group(
                *store,
                self._assignment.rank,
                self._assignment.world_size,
                address=self._identity.address,
                device=device,
                timeout_s=timeout_s,
                cancelled=cancelled,
            )
            if cancelled.is_set():
                self._group.abort()
            self._runner.join(self._group)
            log.info("Joined generation %d", generation)

        return await self._run(run, generation)

    async def measure(self, generation: int, adapters: Sequence[Adapter]) -> int | Fault:
        def run() -> int:
            assert self._runner
            self._runner.set_adapters(adapters)
            return self._runner.measure_kv_blocks()

        return await self._run(run, generation)

    async def prepare(
        self, generation: int, num_blocks: int, adapters: Sequence[Adapter]
    ) -> Fault | None:
        def run() -> None:
            assert self._runner
            self._runner.set_adapters(adapters)
            self._runner.allocate_kv(num_blocks)
            self._runner.warm_up()

        return await self._run(run, generation)

    async def serve(self, generation: int, address: str, port: int, hello: Hello) -> Fault:
        """Run the driver's steps until something ends that."""
        cancelled = self._cancelled

        def run() -> Fault:
            assert self._runner
            self._channel = StepChannel(address, port, hello)
            if cancelled.is_set():
                self._channel.interrupt()
            self._channel.serve(self._runner)
            return Fault("collective", "the connection to the driver ended")

        return await self._run(run, generation)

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
        if self._group:
            await asyncio.to_thread(self._group.abort)

        def run() -> None:
            assert self._runner
            self._group = self._channel = None
            self._runner.leave()
            if self._store:
                self._store.close()
                self._store = None

        await self._run(run)
        fault, self._fault = self._fault, None
        return fault

    async def _run(self, work: Callable[[], T], generation: int | None = None) -> T | Fault:
        def guarded() -> T | Fault:
            if generation is not None and generation <= self._left:
                return Fault("collective", f"generation {generation} is over")
            try:
                return work()
            except Exception as error:
                fault = self._classify(error)
                if fault.kind != "collective":
                    log.error("%s", self._named(traceback.format_exc().rstrip()))
                    self._fault = self._fault or fault
                return fault
            finally:
                self._stage = None

        return await asyncio.wrap_future(self._thread.submit(guarded))

    def _classify(self, error: Exception) -> Fault:
        from shardwell.kernels.cpu.exchange import ExchangeAborted
        from shardwell.parallel.group import GroupError
        from shardwell.workers.runner import is_out_of_memory

        cause = self._named(f"{type(error).__name__}: {error}")
        if isinstance(error, GroupError | ExchangeAborted | ConnectionError):
            return Fault("collective", cause)
        if isinstance(error, UnusableGpuError):
            return Fault("device_error", str(error))
        if isinstance(error, ShardwellError):
            return Fault("refused", self._named(str(error)))
        if is_out_of_memory(error):
            return Fault("out_of_memory", cause)
        on_device = any(word in cause for word in ("CUDA", "NCCL", "CUBLAS"))
        return Fault("device_error" if on_device else "error", cause)

    def _named(self, message: str) -> str:
        if not (self._assignment and self._assignment.gpu_uuid):
            return message
        return name_device(message, f"{self._assignment.device} on {self._identity.host}")

    def _progress(self, stage: str, done: int, total: int) -> None:
        self._stage = (stage, done, total)

    def _is_compiling(self) -> bool:
        """A kernel's first use can take a minute, which must not pass for a hang."""
        frame = sys._current_frames().get(self._thread_id)
        while frame is not None:
            if frame.f_globals.get("__name__", "").startswith(_COMPILERS):
                return True
            frame = frame.f_back
        return False
