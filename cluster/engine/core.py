"""One replica's engine: it runs steps, and carries out what the recovery state machine says."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, assert_never

from shardwell.cluster.engine import recovery_events as ev
from shardwell.cluster.engine.config import Adapters, EngineConfig
from shardwell.cluster.engine.executor import Executor, GroupFailure
from shardwell.cluster.engine.incidents import IncidentLog
from shardwell.cluster.engine.policy import StepTimeEstimator
from shardwell.cluster.engine.probe import probe_budget, probes
from shardwell.cluster.engine.recovery import Phase, RecoveryState, transition
from shardwell.cluster.engine.recovery_policy import FaultHistory, RecoveryPolicy, Workload
from shardwell.cluster.engine.request_server import RequestServer
from shardwell.cluster.engine.scheduler import Output, Scheduler
from shardwell.cluster.engine.scheduler_config import SchedulerConfig
from shardwell.cluster.engine.sequence import Failure
from shardwell.cluster.engine.sequence import Sequence as ScheduledRequest
from shardwell.cluster.engine.steps import StepLoop
from shardwell.cluster.engine.waiting import TICK_S, wait_for
from shardwell.cluster.engine.wire import Readiness
from shardwell.cluster.status import Incident, State
from shardwell.core.errors import CheckpointError, DeploymentError
from shardwell.core.protocol import Step
from shardwell.workers.actor import Fault
from shardwell.workers.checkpoint.source import Adapter, check_adapter

log = logging.getLogger(__name__)

_QUIET_S = 1  # a spare's imports would slow the resumed requests' first steps
_POLL_S = 0.02
_RESUBMIT_S = 1  # for clients to bring a new driver their requests

#: The names under which an incident itemises its duration. The last is "tokens".
_STAGES: dict[type, str] = {
    ev.AbortGroup: "abort",
    ev.BackOff: "backoff",
    ev.ReserveDevices: "devices",
    ev.FormGroup: "workers",  # and then "group"
    ev.RunProbes: "probe",
}


class EngineCore:
    """Make it on a running event loop, and have a task await ``run``."""

    def __init__(
        self,
        config: EngineConfig,
        executor: Executor[Any],
        index: int = 0,
        has_served: bool = False,
        clock: Callable[[], float] = time.monotonic,
        open_incidents: Sequence[Incident] = (),
        history: FaultHistory | None = None,
    ) -> None:
        """``has_served`` under an earlier driver: a fault in this start is no bad setting.

        ``open_incidents`` are those of that driver, which this one sees to their end.
        ``history`` is its memory of faults, on ``clock``.
        """
        self.config = config
        self.executor = executor
        self.state: State = "starting"
        self.error: str | None = None
        self.notices: list[str] = []
        self.incident_log = IncidentLog(clock, open_incidents)
        self.changed = asyncio.Event()
        self.recovery = RecoveryState(
            index, RecoveryPolicy(config.limits, history), config.adapters, has_served
        )
        self._scheduler_fields: dict[str, Any] = {}
        self.scheduler = Scheduler(self._scheduler_config())
        self.request_server = RequestServer(
            self.scheduler, config.max_requests, config.tokenizer, config.runner.spec.vocab_size
        )
        self.request_server.wake = self._wake
        self.request_server.on_resumed = self._on_resumed
        self.request_server.adapters = {adapter.digest for adapter in config.adapters}
        self.steps: StepLoop | None = None  # while there is a group
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._estimator = StepTimeEstimator(config.runner.spec)
        self._watchdog: asyncio.Task[None] | None = None
        self._failure: asyncio.Future[GroupFailure] = self._loop.create_future()
        self._wanted: asyncio.Future[Adapters] = self._loop.create_future()
        self._stopped = False
        self._awaits_clients = bool(open_incidents)
        self._capture_s = 0.0  # how long the last graph took
        # What was in flight when the last group failed.
        self._suspects: list[ScheduledRequest] = []
        self._failed_step: Step | None = None
        executor.on_failure, executor.on_change = self.fail_group, self.changed.set

    @property
    def serving(self) -> bool:
        return self.state in ("ready", "degraded") and not self._failure.done()

    def fail_group(self, failure: GroupFailure) -> None:
        """End this generation. Only its first failure counts."""
        if not self._failure.done():
            self._failure.set_result(failure)

    def regroup(self) -> None:
        """Form a new group, though nothing is wrong with this one."""
        self.fail_group(GroupFailure(ev.PLANNED))

    async def settled(self) -> str | None:
        """Wait until it serves, with no change under way, or has given up. Returns its error."""
        while not self._stopped:
            if self.serving and self.recovery.phase is Phase.SERVING and not self._wanted.done():
                break
            await asyncio.sleep(_POLL_S)
        return self.error

    async def restart_rank(self, rank: int) -> str | None:
        """Like ``set_adapters``, returns once the replica serves again; with the error, if any."""
        if error := await self.settled():
            return error
        size, index = len(self.executor.devices), self.recovery.replica
        if not 0 <= rank < size:
            return f"There is no rank {rank}: replica {index} has ranks 0 to {size - 1}."
        self.executor.mark_failed(rank, Fault("restart", "an operator asked for a restart"))
        return await self.settled()

    async def set_adapters(self, adapters: Sequence[Adapter]) -> str | None:
        """Requests on an adapter that is going get the drain timeout to finish."""
        server, digests = self.request_server, {adapter.digest for adapter in adapters}
        server.adapters = digests & server.adapters
        deadline = self._clock() + self.config.limits.drain_timeout_s
        while (orphans := server.orphans(digests)) and self._clock() < deadline:
            await asyncio.sleep(_POLL_S)
        for id in orphans:
            server.fail(id, "The request's adapter was unloaded before it finished.")
        if (error := await self.settled()) or self._stopped:
            return error
        self._wanted.set_result(tuple(adapters))
        error = await self.settled()
        server.adapters = {adapter.digest for adapter in self.recovery.adapters}
        return error or self.recovery.adapter_error

    async def reconfigure(self, config: EngineConfig) -> str | None:
        """Take a config whose runner and ranks are the same. Its adapters are left alone."""
        old, self.config = self.config, config
        self.request_server.max_requests = config.max_requests
        policy = self.recovery.policy.under(config.limits)
        self.recovery = dataclasses.replace(self.recovery, policy=policy)
        if old.scheduling != config.scheduling:
            self.regroup()
        return await self.settled()

    async def reset_scheduler(self, **fields: Any) -> None:
        """Drop all requests and cached blocks, and change these fields of ``SchedulerConfig``."""
        assert self.steps and self.serving
        await self.steps.pause()
        self._scheduler_fields = fields
        self.scheduler = Scheduler(self._scheduler_config())
        if store := self.executor.store_contents:
            self.scheduler.restart(store=store.emptied())
        self.request_server.reset(self.scheduler)
        self._start_steps(self.scheduler, self.request_server.deliver)

    async def run(self) -> None:
        """Returns only when it has given up. The caller ends the workers."""
        event: ev.Event | None = ev.BackoffOver()
        try:
            while event:
                if isinstance(event, ev.AdaptersWanted):
                    # With the transition, so that ``settled`` never sees neither of the two.
                    self._wanted = self._loop.create_future()
                self.recovery, activity, effects = transition(self.recovery, event, self._clock())
                for effect in effects:
                    self._apply(effect)
                event = await self._perform(activity)
        finally:
            self._stopped = True
            self._stop_steps()

    async def _perform(self, activity: ev.Activity) -> ev.Event | None:
        if stage := _STAGES.get(type(activity)):
            self.incident_log.enter(stage)
        match activity:
            case ev.ReserveDevices():
                return await self._unless_failed(self._reserve_devices(activity))
            case ev.FormGroup():
                return await self._unless_failed(self._form_group(activity))
            case ev.RunProbes(thorough):
                return await self._unless_failed(self._probe(thorough))
            case ev.Serve():
                return await self._unless_failed(self._serve())
            case ev.SwapAdapters():
                return await self._unless_failed(self._swap_adapters(activity))
            case ev.AbortGroup():
                return await self._abort_group(activity)
            case ev.CheckAdapters(adapters):
                return await self._check_adapters(adapters)
            case ev.BackOff(seconds, stop_workers):
                if stop_workers:
                    await self.executor.stop_workers()
                await asyncio.sleep(seconds)
                return ev.BackoffOver()
            case ev.GiveUp(error):
                self.error = error
                log.error("Giving up: %s", error)
                self.incident_log.gave_up()
                self._set_state("failed")
                return None
        assert_never(activity)

    def _apply(self, effect: ev.Effect) -> None:
        match effect:
            case ev.ResumeRequests():
                self._resume_requests()
            case ev.SetTokenBudget(tokens):
                self.scheduler.token_budget = tokens
            case ev.AllowLongerSteps():
                if step := self._failed_step:
                    allowed_s = self.config.limits.step_timeout_s + self._allowance_s(step)
                    self._estimator.overran(step, allowed_s)
            case ev.DropAdapter(adapter, reason):
                self.request_server.withdraw_adapter(adapter.digest, reason)
            case ev.RecordIncident(incident):
                self.incident_log.record(incident)
                self.changed.set()
            case ev.RequeueRequests(fault_count, failed):
                self.scheduler.blame(seq for seq in self._suspects if seq.id in fault_count)
                for id in failed.keys() & self.scheduler.sequences.keys():
                    self.request_server.fail(id, failed[id])
                self.request_server.deliver(self.scheduler.restart())
                self.request_server.announce(Readiness(False, 0, fault_count))
            case _:
                assert_never(effect)

    async def _unless_failed(self, work: Coroutine[Any, Any, ev.Event]) -> ev.Event:
        task = asyncio.create_task(work)
        either: list[asyncio.Future[Any]] = [task, self._failure]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        except GroupFailure as failure:
            self.fail_group(failure)
        finally:
            task.cancel()
        return ev.GroupFailed(self._failure.result().fault, time.time())

    async def _reserve_devices(self, activity: ev.ReserveDevices) -> ev.Event:
        try:
            devices = await self.executor.reserve_devices(activity.lost, activity.faulty)
        except DeploymentError as error:
            return ev.NoDevices(str(error))
        return ev.DevicesReserved(devices)

    async def _form_group(self, activity: ev.FormGroup) -> ev.Event:
        adopted = self.executor.num_adopted
        await self.executor.start_workers(activity.devices)
        if kept := self.executor.num_adopted - adopted:
            self.incident_log.note(f"kept {kept} of {len(activity.devices)} workers")
        self.incident_log.enter("group")
        new_shards = self.executor.num_blocks is None
        await self.executor.init_group(activity.adapters)
        max_len = self._scheduler_config().max_len
        return ev.GroupFormed(new_shards, max_len, self.scheduler.config.max_len, time.time())

    async def _probe(self, thorough: bool) -> ev.Event:
        runner = self.config.runner
        config = dataclasses.replace(
            self._scheduler_config(),
            max_num_batched_tokens=probe_budget(self.scheduler.token_budget, runner.device),
            prefix_caching=False,
            speculation=None,
        )
        scheduler, failures, idle = Scheduler(config), list[Failure](), asyncio.Event()

        def collect(outputs: list[Output]) -> None:
            failures.extend(output for _, output in outputs if isinstance(output, Failure))
            if not scheduler.sequences and not scheduler.in_flight:
                idle.set()

        steps = self._start_steps(scheduler, collect)
        requests = probes(config, runner.num_token_ids or runner.spec.vocab_size, thorough)
        for id, request in enumerate(requests if self.config.probe else ()):
            idle.clear()
            scheduler.add(id, request)
            steps.pump()
            await idle.wait()
            if failures:
                cause = f"A probe of {len(request.prompt)} tokens failed. {failures[0].message}"
                for rank in range(len(self.executor.devices)):
                    self.executor.mark_failed(rank, Fault("refused", cause))
                raise GroupFailure(Fault("refused", cause))
        return ev.ProbesPassed()

    def _resume_requests(self) -> None:
        config, store = self._scheduler_config(), self.executor.store_contents
        self.request_server.deliver(self.scheduler.restart(config, store))
        self._start_steps(self.scheduler, self.request_server.deliver)
        devices, tokens = self.executor.devices, self.scheduler.config.cache_tokens
        self.incident_log.serving_on(devices, len(self.scheduler.sequences))
        before, self.notices = self.notices, self.executor.notices(self.recovery.adapters, tokens)
        for notice in self.notices:
            if notice not in before:
                log.warning("%s", notice)
        self._set_state("ready" if len(devices) == self.config.tensor_parallel_size else "degraded")
        log.info("Serving on %d ranks, with a KV cache of %d tokens", len(devices), tokens)
        self.incident_log.enter("tokens")
        if self._awaits_clients:
            self._loop.call_later(_RESUBMIT_S, self._stop_awaiting_clients)
        self._close_incidents()
        self._wake()

    def _on_resumed(self) -> None:
        if self.serving:
            self.incident_log.enter("tokens")
            self._close_incidents()

    def _stop_awaiting_clients(self) -> None:
        self._awaits_clients = False
        self._close_incidents()

    def _close_incidents(self) -> None:
        waiting = self._awaits_clients or self.request_server.interrupted
        if self.incident_log.open and self.serving and not waiting:
            self.incident_log.close()
            self.changed.set()

    async def _serve(self) -> ev.Event:
        """Steps run by callbacks. This does what can wait until resumed requests have tokens."""
        pause_s: float = _QUIET_S
        if self.executor.missing_graphs:  # steps get at least half of the time
            pause_s = max(self._capture_s, _POLL_S)
        if await wait_for(self._wanted, pause_s):
            adapters = self._wanted.result()
            can_swap = self.executor.can_swap(self.recovery.adapters, adapters)
            return ev.AdaptersWanted(adapters, can_swap, time.time())
        if not self.incident_log.open:
            await (
                self._capture() if self.executor.missing_graphs else self.executor.refill_standby()
            )
        return ev.Quiet(Workload.of(self.scheduler))

    async def _capture(self) -> None:
        steps, rows = self.steps, self.executor.missing_graphs[0]
        assert steps
        await steps.pause()
        # The pass is run once, and then recorded.
        alike = Step(-1, [0] * rows, [0] * rows, [1] * rows, [0] * rows)
        patience_s = 2 * (self.config.limits.step_timeout_s + self._allowance_s(alike))
        started = self._clock()
        await self.executor.capture_graph(patience_s)
        self._capture_s = self._clock() - started
        steps.resume()

    async def _swap_adapters(self, activity: ev.SwapAdapters) -> ev.Event:
        steps = self.steps
        assert steps
        await steps.pause()
        refusal = await self.executor.set_adapters(activity.loaded, activity.wanted)
        steps.resume()
        return ev.AdaptersSwapped(refusal)

    async def _abort_group(self, activity: ev.AbortGroup) -> ev.Event:
        self._failed_step = step = self.steps.running if self.steps else None
        self._stop_steps()
        if self.state in ("ready", "degraded"):
            self.state = "recovering"
            self.changed.set()
        # Taken now, because a client may move its request away while the ranks are asked.
        workload, self._suspects = Workload.of(self.scheduler), self.scheduler.in_steps()
        running = (id for id, seq in self.scheduler.sequences.items() if seq.slot >= 0)
        self.request_server.interrupted.update(running)
        if not activity.has_suspects:
            workload = dataclasses.replace(workload, suspects={})
        # If asking takes a while, clients may move their requests without waiting for it.
        early = Readiness(False, 0, {id: count + 1 for id, count in workload.suspects.items()})
        announcement = self._loop.call_later(TICK_S, self.request_server.announce, early)
        patience_s = self.config.limits.rejoin_timeout_s + self._allowance_s(step)
        faults = await self.executor.abort_group(patience_s, activity.forgive)
        announcement.cancel()
        if any(each.fault.kind == "device_error" for each in faults):
            self.scheduler.distrust_recent_saves()
        self._failure = self._loop.create_future()
        return ev.GroupAborted(faults, workload)

    async def _check_adapters(self, adapters: Adapters) -> ev.Event:
        spoilt = {}
        for adapter in adapters:
            try:
                await asyncio.to_thread(check_adapter, adapter, self.config.runner.spec)
            except CheckpointError as error:
                spoilt[adapter] = str(error)
        return ev.AdaptersChecked(spoilt)

    def _start_steps(self, scheduler: Scheduler, emit: Callable[[list[Output]], None]) -> StepLoop:
        async def watch() -> None:
            self.fail_group(await steps.watch(lambda: self.config.limits))

        self._stop_steps()
        self.steps = steps = StepLoop(scheduler, self.executor, self._estimator, emit, self._clock)
        self._watchdog = asyncio.create_task(watch())
        return steps

    def _stop_steps(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        self.steps = self._watchdog = None

    def _wake(self) -> None:
        # Not at once: requests that arrived together should share their first step.
        self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        if self.serving and self.steps:
            self.steps.pump()

    def _allowance_s(self, step: Step | None) -> float:
        return (step and self._estimator.allowance(step)) or 0

    def _set_state(self, state: State) -> None:
        self.state = state
        self.request_server.announce(Readiness(self.serving, self.scheduler.config.max_len))
        self.changed.set()

    def _scheduler_config(self) -> SchedulerConfig:
        config, executor = self.config, self.executor
        default = SchedulerConfig.of(
            config.runner,
            len(executor.devices) or config.tensor_parallel_size,
            executor.num_blocks,
            prefix_caching=config.prefix_caching,
            speculation=config.speculation,
        )
        return dataclasses.replace(default, **self._scheduler_fields)
