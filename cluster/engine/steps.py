"""The step loop, which keeps the executor supplied with steps, and the watchdog over them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from shardwell.cluster.engine.config import WatchdogLimits
from shardwell.cluster.engine.executor import Executor, GroupFailure
from shardwell.cluster.engine.policy import StepTimeEstimator
from shardwell.cluster.engine.scheduler import Output, Scheduler
from shardwell.cluster.engine.waiting import TICK_S
from shardwell.core.protocol import Step, StepResult
from shardwell.workers.actor import Fault

_WORTH_TIMING_S = 0.05
_TIME_EVERY = 16  # weighing a step is work for each row, so most quick ones are skipped


class StepLoop:
    """Takes over the executor's results, and lives for one generation at most."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor[Any],
        estimator: StepTimeEstimator,
        emit: Callable[[list[Output]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._estimator = estimator
        self._emit = emit
        self._clock = clock
        self._since = 0.0
        self._paused: asyncio.Event | None = None  # set once no step is in flight
        self.in_flight: deque[Step] = deque()
        executor.on_result = self._on_result

    @property
    def running(self) -> Step | None:
        return self.in_flight[0] if self.in_flight else None

    def pump(self) -> None:
        """Start whatever can start."""
        if self._paused:
            if not self.in_flight:
                self._paused.set()
            return
        while step := self._scheduler.schedule():
            if not self.in_flight:
                self._since = self._clock()
            self.in_flight.append(step)
            self._executor.submit(step)

    async def pause(self) -> None:
        """Start no more steps, and wait until those in flight are committed."""
        self._paused = paused = self._paused or asyncio.Event()
        self.pump()
        await paused.wait()

    def resume(self) -> None:
        self._paused = None
        self.pump()

    def _on_result(self, result: StepResult) -> None:
        step, now = self.in_flight.popleft(), self._clock()
        seconds, self._since = now - self._since, now
        outputs = self._scheduler.commit(result, seconds)
        if masks := self._scheduler.late_masks():
            self._executor.submit(masks)
        self.pump()
        self._emit(outputs)
        if seconds > _WORTH_TIMING_S or step.id % _TIME_EVERY == 0:
            self._estimator.observe(step, seconds)

    async def watch(self, current_limits: Callable[[], WatchdogLimits]) -> GroupFailure:
        """Returns when one step has run for longer than its work can explain."""
        watched, waited_s, compiling_s = None, 0.0, 0.0
        while True:
            await asyncio.sleep(TICK_S)  # counted in ticks, so a stall of this process costs one
            step, limits = self.running, current_limits()
            if step is None or step is not watched:
                watched, waited_s, compiling_s = step, 0.0, 0.0
            elif self._executor.compiling and compiling_s < limits.startup_timeout_s:
                compiling_s += TICK_S
                self._estimator.ignore(step)
            else:
                waited_s += TICK_S
                allowance_s = self._estimator.allowance(step) or limits.startup_timeout_s
                if waited_s > limits.step_timeout_s + allowance_s:
                    return GroupFailure(Fault("stuck", f"a step did not finish in {waited_s:g} s"))
