"""The controller actor: one for each deployment, found by name. No token passes through it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from shardwell.cluster.config.deployment import DeploymentConfig
from shardwell.cluster.control.commands import OperatorCommands
from shardwell.cluster.control.freeze_watch import Patience, keep_watched
from shardwell.cluster.control.gateway_set import GatewaySet
from shardwell.cluster.control.logs import LogLine, read_logs
from shardwell.cluster.control.operations import OperationLog
from shardwell.cluster.control.preflight import CHECKERS
from shardwell.cluster.control.replica_set import ReplicaSet
from shardwell.cluster.control.replica_supervisor import ControllerContext, ReplicaSupervisor
from shardwell.cluster.control.state import LIVE, ControllerState, Lifecycle, StateStore
from shardwell.cluster.control.stats import DeploymentStats
from shardwell.cluster.control.succession import (
    from_pieces,
    repeated,
    restart_on_error,
    succession_incident,
)
from shardwell.cluster.placement import placement_groups
from shardwell.cluster.placement.devices import DeviceReservation
from shardwell.cluster.placement.members import REPLICAS, Members
from shardwell.cluster.routing.routes import STOPPED, Route, Routes
from shardwell.cluster.status import Process, State, Status
from shardwell.core.errors import DeploymentError, ShardwellError
from shardwell.core.process import Identity, init_process

log = logging.getLogger(__name__)

_LONG_POLL_S = 30
_REVIVE_EVERY_S = 30
_UNSTORED_CHANGES = 10**9

_STOPPING = (Lifecycle.STOPPING, Lifecycle.CLOSED)


class Controller(OperatorCommands):
    """Ray restarts it with its first arguments. What has happened since is in its stored state."""

    def __init__(self, http: bool, *config_pieces: bytes) -> None:
        with restart_on_error():
            self._set_up(from_pieces(config_pieces), http)

    def _set_up(self, deployment_config: DeploymentConfig, http: bool) -> None:
        members, self._lifecycle = Members.of_this_controller(), Lifecycle.STARTING
        self._store = StateStore(members.id, self._snapshot)
        self._error: str | None = None  # why it has ended
        try:
            saved = self._store.load()
        except DeploymentError as error:
            saved, http, self._lifecycle, self._error = None, False, Lifecycle.ENDED, str(error)
        if saved:
            deployment_config = saved.replicas.deployment_config
            self._lifecycle, self._error = saved.lifecycle, saved.error
        me, stats = init_process(deployment_config.env), saved.stats if saved else DeploymentStats()
        stats.note_log(me, "controller")
        self._context = ControllerContext(me, members, stats, self._changed, self._store.save)
        self._operations = saved.operations if saved else OperationLog()
        self._operating = asyncio.Lock()
        self._change = asyncio.Event()
        self._version = time.time_ns()
        if saved:  # a forerunner may have told clients of changes that it did not live to store
            self._version = max(self._version, saved.routes_version) + _UNSTORED_CHANGES
        self._replica_set = ReplicaSet(self._context, deployment_config)
        self._gateways: GatewaySet | None = None
        self._take_over(saved, http)
        self._chores: list[asyncio.Task[None]] = []
        self._watched = asyncio.ensure_future(keep_watched(me, self._patience))
        self._main = asyncio.ensure_future(self._run(saved.controller if saved else None))

    def _take_over(self, saved: ControllerState | None, http: bool) -> None:
        """Without a wait, so that the first routes that clients get are those that they have."""
        replica_set, ended = self._replica_set, self._lifecycle is Lifecycle.ENDED
        if saved and not ended:
            replica_set.adopt(saved.replicas)
        elif not ended:
            replica_set.start()
        held = [each.group for one in self._supervisors for each in one.placement.reservations]
        placement_groups.remove_others(self._context.members.id, keep=held)
        if http and self._lifecycle is not Lifecycle.CLOSED and self._error != STOPPED:
            self._gateways = GatewaySet(
                self._context, replica_set.deployment_config, saved.gateways if saved else ()
            )

    def _snapshot(self) -> ControllerState:
        return ControllerState(
            self._context.me,
            self._lifecycle,
            self._error,
            self._version,
            self._context.stats,
            self._operations,
            self._replica_set.saved(),
            self._gateways.saved() if self._gateways else (),
        )

    def _patience(self) -> Patience:
        limits = self._replica_set.deployment_config.settings.watchdog
        return limits.heartbeat_timeout_s, limits.startup_timeout_s

    def _enter(self, lifecycle: Lifecycle) -> None:
        if self._lifecycle is not Lifecycle.ENDED:
            self._lifecycle = lifecycle
        self._changed()

    def _end(self, error: str) -> None:
        self._error = self._error or error
        self._enter(Lifecycle.ENDED)

    def _changed(self) -> None:
        self._version += 1
        self._change.set()
        self._change = asyncio.Event()
        self._store.save_soon()

    @property
    def _out_of_service(self) -> bool:
        working = {supervisor.index for supervisor in self._supervisors if not supervisor.error}
        each_drained = bool(working and working <= self._replica_set.drained)
        return self._lifecycle is Lifecycle.DRAINED or each_drained

    @property
    def _refusal(self) -> str | None:
        if self._lifecycle is Lifecycle.CLOSED:
            return "The deployment is stopping."
        return "The deployment is drained for maintenance." if self._out_of_service else None

    async def _run(self, forerunner: Identity | None) -> None:
        try:
            async with self._operating:
                if forerunner:
                    self._context.stats.record(
                        await succession_incident(forerunner, self._context.me)
                    )
                await self._start()
            await self._supervise()
        except Exception as error:
            expected = isinstance(error, ShardwellError)
            log.error("The deployment has failed: %s", error, exc_info=not expected)
            self._end(str(error) if expected else f"The controller failed: {error!r}")
            await self._replica_set.stop()  # the gateway stays, to say so

    async def _start(self) -> None:
        """Finish whatever an earlier controller was doing, or else make the first start."""
        members, gateway = self._context.members, self._gateways
        await self._store.save()
        if self._lifecycle is Lifecycle.ENDED:
            await members.end(REPLICAS if gateway else "")
            raise DeploymentError(self._error)
        if self._lifecycle in _STOPPING:
            self._chores.append(asyncio.create_task(self.stop(drain=True)))
            return
        await members.end(CHECKERS)
        # Later, a replica that cannot be placed must not fail the rest.
        replicas = self._supervisors if self._lifecycle is Lifecycle.STARTING else []
        parts: list[ReplicaSupervisor | GatewaySet] = [*replicas, *filter(None, [gateway])]
        await asyncio.gather(*(part.ready() for part in parts))
        starting = self._lifecycle is Lifecycle.STARTING  # a stop may have begun meanwhile
        self._enter(Lifecycle.RUNNING if starting else self._lifecycle)
        if interrupted := self._operations.current:
            log.warning("Resuming the command that was under way: %s", interrupted.method)
            await self._perform(interrupted)

    async def _supervise(self) -> None:
        """Give up when no replica is left. While one is, try the failed ones again now and then."""
        revive_at = 0.0
        while True:
            await self._next_change(_REVIVE_EVERY_S / 10)
            self._store.save_soon()  # counters and closed incidents are not announced as changes
            if self._operating.locked():
                continue
            if self._gateways and self._gateways.error:
                raise DeploymentError(self._gateways.error)
            failed = [supervisor for supervisor in self._supervisors if supervisor.error]
            if len(failed) == len(self._supervisors):
                raise DeploymentError(failed[0].error)
            if not failed or not revive_at:
                revive_at = time.monotonic() + _REVIVE_EVERY_S if failed else 0
            elif time.monotonic() > revive_at and self._lifecycle in LIVE:
                revive_at = 0
                async with self._operating:
                    for supervisor in failed:
                        await self._replica_set.revive(supervisor)

    async def _next_change(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):  # `wait_for` can swallow a cancellation
                await self._change.wait()

    def _state(self) -> State:
        states = {supervisor.state for supervisor in self._supervisors}
        if self._lifecycle is Lifecycle.ENDED:
            return "failed"
        if self._lifecycle in _STOPPING or self._out_of_service:
            return "draining"
        if self._lifecycle is Lifecycle.STARTING:
            return "starting"
        if states == {"ready"}:
            return "ready"
        if states & {"ready", "degraded"}:
            return "degraded"
        return "draining" if states == {"draining"} else "recovering"

    async def identify(self) -> Identity:
        return self._context.me

    async def deployment_config(self) -> tuple[DeploymentConfig, frozenset[int]]:
        """What runs now, and the pids of its workers."""
        pids = frozenset(pid for supervisor in self._supervisors for pid in supervisor.pids)
        return self._replica_set.deployment_config, pids

    async def routes(self, seen: int | None = None) -> Routes:
        """Answers when they differ from version ``seen``."""
        if seen == self._version:
            await self._next_change(_LONG_POLL_S)
        deployment_config = self._replica_set.deployment_config
        settings = deployment_config.settings
        return Routes(
            self._version,
            self._state(),
            self._error,
            self._refusal,
            deployment_config.model,
            settings.max_waiting_requests
            + deployment_config.runner.max_num_seqs * settings.replicas,
            tuple(
                Route(each.endpoint, each.deployment_config.model, each.accepting)
                for each in self._supervisors
            ),
            has_host_store=settings.host_store_bytes != 0,
        )

    async def status(self) -> Status:
        await asyncio.gather(*(supervisor.refresh() for supervisor in self._supervisors))
        deployment_config, stats = self._replica_set.deployment_config, self._context.stats
        gateway = self._gateways.main if self._gateways else None
        return Status(
            name=deployment_config.settings.name,
            state=self._state(),
            model=deployment_config.model.name,
            max_model_len=deployment_config.model.max_model_len,
            gateway=gateway.process if gateway else None,
            endpoint=gateway.url if gateway else None,
            gateways=self._gateways.status() if self._gateways else [],
            replicas=[supervisor.status() for supervisor in self._supervisors],
            incidents=stats.incidents,
            incident_counts=dict(stats.incident_counts),
            counters=stats.counters,
            error=self._error,
            waiting_for=self._replica_set.waiting_for,
            kv_cache_dtype=deployment_config.runner.kv_cache_dtype,
            controller=Process(self._context.me.pid, self._context.me.host),
        )

    async def logs(
        self, offsets: Mapping[str, int], workers: bool
    ) -> tuple[list[LogLine], dict[str, int]]:
        logs = self._context.stats.logs
        wanted = {process: tag for process, tag in logs.items() if workers or " rank " not in tag}
        return await read_logs(wanted, offsets)

    @repeated
    async def reserve_devices(
        self, index: int, driver: Identity, lost: list[str], faulty: list[str]
    ) -> list[DeviceReservation] | str:
        supervisor = self._replica_set.supervisors.get(index)
        # One that was cut off would give up the devices that its successor is using.
        if supervisor is None or supervisor.driver != driver:
            return "This driver has been replaced."
        try:
            return await supervisor.reserve_devices(lost, faulty)
        except ShardwellError as error:
            return str(error)

    async def stop(self, drain: bool) -> None:
        """Returns once every other process is gone. The caller then ends this one."""
        if drain and self._lifecycle in (*LIVE, *_STOPPING):
            # One that refuses requests already must not begin to take them again.
            running = self._lifecycle in (Lifecycle.RUNNING, Lifecycle.STOPPING)
            self._enter(Lifecycle.STOPPING if running else Lifecycle.CLOSED)
            if self._gateways:
                await self._gateways.stop(drain=True)
            self._enter(Lifecycle.CLOSED)
            await self._idle(self._supervisors)
        self._main.cancel()
        self._end(STOPPED)
        await self._store.save()  # from here on, a successor must not start anything again
        gateways = [self._gateways.stop(drain=False)] if self._gateways else []
        await asyncio.gather(self._replica_set.stop(), *gateways)
        await self._context.members.end()
        self._watched.cancel()
        await asyncio.wait([self._watched])
