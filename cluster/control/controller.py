"""The controller actor: one for each deployment, found by name. No token passes through it."""

import asyncio
import contextlib
import functools
import logging
import pickle
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import ParamSpec

import ray
from ray.experimental import internal_kv

from shardwell.cluster.config.blueprint import Blueprint
from shardwell.cluster.control.doorman import Door, Doorman
from shardwell.cluster.control.fleet import Fleet
from shardwell.cluster.control.keeper import Home, Keeper
from shardwell.cluster.control.ledger import Ledger
from shardwell.cluster.control.logs import LogLine, read_logs
from shardwell.cluster.control.routes import STOPPED, Route, Routes
from shardwell.cluster.errors import DeploymentError
from shardwell.cluster.placement.connection import NAMESPACE
from shardwell.cluster.placement.seats import Seat
from shardwell.cluster.status import State, Status
from shardwell.workers.checkpoint.source import Adapter, check_adapter, fetch_weights
from shardwell.workers.errors import ShardwellError
from shardwell.workers.process import Identity, settle

P = ParamSpec("P")
log = logging.getLogger(__name__)

_LONG_POLL_S = 30
_REVIVE_EVERY_S = 30


def _operation(method: Callable[P, Awaitable[None]]) -> Callable[P, Awaitable[str | None]]:
    """Runs one at a time, and returns its error, which Ray would wrap in a traceback."""

    @functools.wraps(method)
    async def run(*args: P.args, **kwargs: P.kwargs) -> str | None:
        self = args[0]
        assert isinstance(self, Controller)
        try:
            async with self._operating:
                if self._error:
                    raise DeploymentError(self._error)
                await method(*args, **kwargs)
        except ShardwellError as error:
            return str(error)
        finally:
            self._changed()
        return None

    return run


def _check_files(blueprint: Blueprint) -> None:
    """If a folder has been overwritten since the start, no replica would come back."""
    if blueprint.runner.source.sample:
        fetch_weights(blueprint.runner.source, lambda *progress: None)
    for adapter in blueprint.adapters:
        check_adapter(adapter, blueprint.runner.spec)


class Controller:
    def __init__(self, blueprint: Blueprint, http: bool) -> None:
        context, me = ray.get_runtime_context(), settle(blueprint.env)
        self._home = Home(me, context.current_actor, Ledger(), self._changed)
        self._home.ledger.note_log(me, "controller")
        self._fleet = Fleet(self._home, blueprint)
        self._http = http
        self._doorman: Doorman | None = None
        self._operating = asyncio.Lock()
        self._change = asyncio.Event()
        self._version = time.time_ns()
        self._started = False
        self._drained = False
        self._stopping = False
        self._closed = False
        self._error: str | None = None
        self._memo_key = f"controller/{context.get_actor_id()}".encode()
        self._memo = b""
        self._port: int | None = None
        self._recall()
        self._main = asyncio.ensure_future(self._run())

    def _recall(self) -> None:
        """If Ray has restarted this actor, go on with the latest settings, not the first."""
        if memo := internal_kv._internal_kv_get(self._memo_key, namespace=NAMESPACE):
            self._fleet.blueprint, self._port = pickle.loads(memo)
            self._started = True  # so a replica that cannot be placed now does not fail the rest

    def _remember(self) -> None:
        port = self._doorman.port if self._doorman else self._port
        memo = pickle.dumps((self._fleet.blueprint, port))
        if memo != self._memo and self._started and not self._error:
            self._memo = memo
            internal_kv._internal_kv_put(self._memo_key, memo, namespace=NAMESPACE)

    def _changed(self) -> None:
        self._version += 1
        self._change.set()
        self._change = asyncio.Event()
        self._remember()

    @property
    def _keepers(self) -> list[Keeper]:
        return [keeper for _, keeper in sorted(self._fleet.keepers.items())]

    @property
    def _out_of_service(self) -> bool:
        working = {keeper.index for keeper in self._keepers if not keeper.error}
        return self._drained or bool(working and working <= self._fleet.drained)

    @property
    def _refusal(self) -> str | None:
        if self._closed:
            return "The deployment is stopping."
        return "The deployment is drained for maintenance." if self._out_of_service else None

    async def _run(self) -> None:
        try:
            await self._start()
            await self._supervise()
        except Exception as error:
            expected = isinstance(error, ShardwellError)
            log.error("The deployment has failed: %s", error, exc_info=not expected)
            self._error = str(error) if expected else f"The controller failed: {error!r}"
            self._changed()
            await self._fleet.stop()  # the gateway stays, to say so

    async def _start(self) -> None:
        async with self._operating:
            self._fleet.start()
            parts: list[Keeper | Doorman] = [] if self._started else [*self._keepers]
            if self._http:
                self._doorman = Doorman(self._home, self._fleet.blueprint, self._port)
                self._doorman.start()
                parts.append(self._doorman)
            await asyncio.gather(*(part.ready() for part in parts))
            self._started = True
            self._changed()

    async def _supervise(self) -> None:
        """Give up when no replica is left. While one is, try the failed ones again now and then."""
        revive_at = 0.0
        while True:
            await self._next_change(_REVIVE_EVERY_S / 10)
            if self._operating.locked():
                continue
            if self._doorman and self._doorman.error:
                raise DeploymentError(self._doorman.error)
            failed = [keeper for keeper in self._keepers if keeper.error]
            if len(failed) == len(self._keepers):
                raise DeploymentError(failed[0].error)
            if not failed or not revive_at:
                revive_at = time.monotonic() + _REVIVE_EVERY_S if failed else 0
            elif time.monotonic() > revive_at and not self._stopping:
                revive_at = 0
                async with self._operating:
                    for keeper in failed:
                        await self._fleet.revive(keeper)

    async def _next_change(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._change.wait(), timeout_s)

    def _state(self) -> State:
        states = {keeper.state for keeper in self._keepers}
        if self._error:
            return "failed"
        if self._stopping or self._out_of_service:
            return "draining"
        if not self._started:
            return "starting"
        if states == {"ready"}:
            return "ready"
        if states & {"ready", "degraded"}:
            return "degraded"
        return "draining" if states == {"draining"} else "recovering"

    async def identify(self) -> Identity:
        return self._home.me

    async def blueprint(self) -> tuple[Blueprint, frozenset[int]]:
        """What runs now, and the pids of its workers."""
        pids = frozenset(pid for keeper in self._keepers for pid in keeper.pids)
        return self._fleet.blueprint, pids

    async def routes(self, seen: int | None = None) -> Routes:
        """Answers when they differ from version ``seen``."""
        if seen == self._version:
            await self._next_change(_LONG_POLL_S)
        blueprint = self._fleet.blueprint
        settings = blueprint.settings
        return Routes(
            self._version,
            self._state(),
            self._error,
            self._refusal,
            blueprint.model,
            settings.max_waiting_requests + blueprint.runner.max_num_seqs * settings.replicas,
            tuple(Route(k.endpoint, k.blueprint.model, k.accepting) for k in self._keepers),
        )

    async def status(self) -> Status:
        await asyncio.gather(*(keeper.refresh() for keeper in self._keepers))
        blueprint, ledger, doorman = self._fleet.blueprint, self._home.ledger, self._doorman
        return Status(
            name=blueprint.settings.name,
            state=self._state(),
            model=blueprint.model.name,
            max_model_len=blueprint.model.max_model_len,
            gateway=doorman.process if doorman else None,
            endpoint=doorman.url if doorman and doorman.port else None,
            replicas=[keeper.status() for keeper in self._keepers],
            incidents=ledger.incidents,
            incident_counts=dict(ledger.incident_counts),
            counters=ledger.counters,
            error=self._error,
        )

    async def logs(
        self, offsets: Mapping[str, int], workers: bool
    ) -> tuple[list[LogLine], dict[str, int]]:
        logs = self._home.ledger.logs
        wanted = {process: tag for process, tag in logs.items() if workers or " rank " not in tag}
        return await read_logs(wanted, offsets)

    async def reseat(self, index: int, lost: list[str], faulty: list[str]) -> list[Seat] | str:
        try:
            return await self._fleet.keepers[index].reseat(lost, faulty)
        except ShardwellError as error:
            return str(error)

    def _chosen(self, replica: int | None) -> list[Keeper]:
        if replica is None:
            return self._keepers
        if replica not in self._fleet.keepers:
            last = len(self._keepers) - 1
            raise DeploymentError(f"There is no replica {replica}: they run from 0 to {last}.")
        return [self._fleet.keepers[replica]]

    @_operation
    async def update(self, blueprint: Blueprint) -> None:
        before = self._fleet.blueprint
        if self._doorman and blueprint.model != before.model:
            await self._doorman.check(blueprint.model)
        await self._fleet.update(blueprint)
        if self._doorman and self._doorman.door != Door.of(blueprint):
            try:
                await self._change_door(self._doorman, blueprint)
            except DeploymentError as error:
                await self._change_door(self._doorman, before)
                await self._fleet.update(before)
                raise DeploymentError(f"{error}\nThe update was rolled back.") from None

    async def _change_door(self, old: Doorman, blueprint: Blueprint) -> None:
        if old.door == Door.of(blueprint):
            return
        new = Doorman(self._home, blueprint, old.port)
        await new.spawned()
        new.start()
        if new.port != old.port:
            await new.ready()  # the old one can stay until the new one is proven
        self._doorman = new
        await asyncio.gather(old.stop(drain=True), new.ready())

    @_operation
    async def restart(self, replica: int | None, rank: int | None) -> None:
        if rank is not None and replica is None and len(self._keepers) > 1:
            raise DeploymentError("There are several replicas. Name one with --replica.")
        await asyncio.to_thread(_check_files, self._fleet.blueprint)
        for keeper in sorted(self._chosen(replica), key=lambda keeper: keeper.serving):
            if rank is None:
                await self._fleet.replace([keeper.index], self._fleet.blueprint)
            else:
                await keeper.call("restart_rank", rank)

    @_operation
    async def drain(self, replica: int | None, undo: bool) -> None:
        """Take a replica, or all, out of service and wait until it is idle. Or put it back."""
        keepers = self._chosen(replica)
        if replica is None or undo:
            self._drained = not undo
        if replica is not None or undo:
            for keeper in keepers:
                (self._fleet.drained.discard if undo else self._fleet.drained.add)(keeper.index)
                await keeper.set_accepting(undo)
        self._changed()
        if not undo and not await self._idle(keepers):
            raise DeploymentError("Requests are still running after watchdog.drain_timeout_s.")

    async def _idle(self, keepers: list[Keeper]) -> bool:
        timeout_s = self._fleet.blueprint.settings.watchdog.drain_timeout_s
        return all(await asyncio.gather(*(keeper.wait_idle(timeout_s) for keeper in keepers)))

    @_operation
    async def set_adapter(self, name: str, adapter: Adapter | None) -> None:
        """Load, replace or (with None) unload the adapter of that name."""
        adapters = self._fleet.blueprint.adapters
        others = tuple(other for other in adapters if other.name != name)
        if adapter is None and others == adapters:
            loaded = ", ".join(other.name for other in others) or "none"
            raise DeploymentError(f"No adapter named {name!r} is loaded. Loaded: {loaded}.")
        if adapter not in adapters:
            await self._fleet.set_adapters((*others, adapter) if adapter else others)

    async def stop(self, drain: bool) -> None:
        """Returns once every other process is gone. The caller then ends this one."""
        if drain and self._started and not self._error:
            self._stopping = True
            self._changed()
            if self._doorman:
                await self._doorman.stop(drain=True)
            self._closed = True
            self._changed()
            await self._idle(self._keepers)
        self._main.cancel()
        self._error = self._error or STOPPED
        self._changed()
        doors = [self._doorman.stop(drain=False)] if self._doorman else []
        await asyncio.gather(self._fleet.stop(), *doors)
        internal_kv._internal_kv_del(self._memo_key, namespace=NAMESPACE)
