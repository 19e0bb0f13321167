"""The gateway as an actor, and the task that keeps one alive on the same port."""

import asyncio
import contextlib
import logging
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError

from shardwell.cluster.client.router import Router
from shardwell.cluster.config.blueprint import Blueprint
from shardwell.cluster.control.keeper import Home, post_mortem
from shardwell.cluster.driver.policy import RestartBudget
from shardwell.cluster.errors import DeploymentError
from shardwell.cluster.placement.child import Child, FrozenError, finishes, future_of, pinned_to
from shardwell.cluster.protocol import ServedModel
from shardwell.cluster.status import Incident, Process
from shardwell.workers.errors import ShardwellError
from shardwell.workers.process import Identity, large_imports, settle

log = logging.getLogger(__name__)

_PULSE_S = 1
_BIND_TRIES = 20  # a predecessor may be closing the port this moment
_BACKLOG = 4096


@dataclass(frozen=True)
class Door:
    """The settings that only a new gateway can change."""

    host: str
    port: int
    api_key: str | None = field(repr=False)

    @classmethod
    def of(cls, blueprint: Blueprint) -> "Door":
        settings = blueprint.settings
        key = settings.api_key.get_secret_value() if settings.api_key else None
        return cls(settings.host, settings.port, key)


class Gateway:
    def __init__(self, env: Mapping[str, str], controller: Any) -> None:
        self._identity = settle(env)
        self._controller = controller
        self._stop = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None

    async def identify(self) -> Identity:
        return self._identity

    async def listen(self, host: str, port: int) -> int | str:
        """The port, or why it cannot be had. Connections queue from here on."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        for _ in range(_BIND_TRIES):
            try:
                self._socket = socket.create_server((host, port), family=family, backlog=_BACKLOG)
                return int(self._socket.getsockname()[1])
            except OSError as error:
                reason = (error.strerror or str(error)).partition(" (while")[0]
                await asyncio.sleep(0.02)
        return f"Cannot listen on {host}:{port}: {reason}. Choose another `port` or `host`."

    async def start(self, api_key: str | None, drain_timeout_s: float) -> str | None:
        with large_imports():
            from shardwell.cluster.gateway.server import serve_http
            from shardwell.cluster.text.tokenizer import import_without_torch

            import_without_torch()
        router, started = Router(self._controller), asyncio.get_running_loop().create_future()
        await router.start()
        self._serving = asyncio.create_task(
            serve_http(
                router,
                self._socket,
                api_key=api_key,
                stop=self._stop,
                drain_timeout_s=drain_timeout_s,
                started=lambda: started.set_result(None),
            )
        )
        await asyncio.wait([self._serving, started], return_when=asyncio.FIRST_COMPLETED)
        return None if started.done() else str(self._serving.exception())

    async def check(self, model: ServedModel) -> str | None:
        """Why this model's tokenizer, template or defaults cannot be loaded, if they cannot."""
        from shardwell.cluster.text.frontend import load_maker

        try:
            await asyncio.to_thread(load_maker, model)
        except ShardwellError as error:
            return str(error)
        return None

    async def pulse(self) -> None:
        await asyncio.sleep(_PULSE_S)
        if self._serving and self._serving.done() and not self._stop.is_set():
            sys.exit(f"The HTTP server ended: {self._serving.exception()!r}")

    async def drain(self) -> None:
        self._stop.set()
        if self._serving:
            await self._serving


class Doorman:
    def __init__(self, home: Home, blueprint: Blueprint, port: int | None = None) -> None:
        """``port`` is the one that an earlier gateway got for ``port: 0``."""
        self.door = Door.of(blueprint)
        self.port = self.door.port or port or 0
        self.error: str | None = None
        self.open = False
        self._home = home
        self._env = blueprint.env
        self._limits = blueprint.settings.watchdog
        self._budget = RestartBudget(self._limits.max_restarts, self._limits.restart_window_s)
        self._gateway = self._spawn()
        self._task: asyncio.Task[None] | None = None

    @property
    def process(self) -> Process | None:
        identity = self._gateway.identity
        return Process(identity.pid, identity.host) if identity and self.open else None

    @property
    def url(self) -> str:
        host = self._home.me.address if self.door.host in ("0.0.0.0", "::") else self.door.host
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def _spawn(self) -> Child:
        return Child(Gateway, pinned_to(self._home.me.node_id), self._env, self._home.actor)

    async def spawned(self) -> None:
        """Wait until opening would take only a moment."""
        with contextlib.suppress(RayError, FrozenError):
            await self._gateway.identify(self._limits.placement_timeout_s)

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep())

    async def _keep(self) -> None:
        incident: Incident | None = None
        while True:
            try:
                await self._open()
                if incident:
                    incident.duration_s = round(time.time() - incident.time, 3)
                while True:
                    await self._ask("pulse")
                    self._budget.worked()
            except DeploymentError as error:
                self.error, backoff_s = str(error), None
            except (RayError, FrozenError) as error:
                self.open = False
                incident = await post_mortem(self._gateway, "gateway", None, error)
                self._home.ledger.record(incident)
                if (backoff_s := self._budget.spend(time.monotonic())) is None:
                    self.error = "\n".join(["The gateway keeps failing.", *incident.log])
            self._home.changed()
            await self._gateway.end()
            if backoff_s is None:
                return
            await asyncio.sleep(backoff_s)
            self._gateway = self._spawn()

    async def _open(self) -> None:
        identity = await self._gateway.identify(self._limits.placement_timeout_s)
        self._home.ledger.note_log(identity, "gateway")
        self.port = await self._ask("listen", self.door.host, self.port)
        await self._ask("start", self.door.api_key, self._limits.drain_timeout_s, slow=True)
        self.open = True
        self._home.changed()

    async def _ask(self, method: str, *args: Any, slow: bool = False) -> Any:
        limits, call = self._limits, getattr(self._gateway.actor, method).remote(*args)
        # Starting may wait for a tokenizer's download, with no work to show for it.
        silence_s = limits.placement_timeout_s if slow else limits.heartbeat_timeout_s
        answer = await self._gateway.answer(call, silence_s, limits.startup_timeout_s)
        if isinstance(answer, str):
            raise DeploymentError(answer)
        return answer

    async def check(self, model: ServedModel) -> None:
        """The workers' probes would not notice a model that no request could be tokenized for."""
        await self.ready()
        try:
            await self._ask("check", model, slow=True)
        except (RayError, FrozenError) as error:
            raise DeploymentError(f"The gateway could not load the new model: {error}") from None

    async def ready(self) -> None:
        while not self.open:
            if self.error:
                raise DeploymentError(self.error)
            await asyncio.sleep(0.05)

    async def stop(self, drain: bool) -> None:
        """Give up the port at once; with ``drain``, let the answers under way finish."""
        if self._task:
            self._task.cancel()
        if drain and self.open:
            call = future_of(self._gateway.actor.drain.remote())
            await finishes(call, self._limits.drain_timeout_s + 5)
        self.open = False
        await self._gateway.end()
