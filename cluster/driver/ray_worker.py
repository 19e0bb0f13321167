"""A worker as a Ray actor."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from ray.exceptions import RayError, RayTaskError

from shardwell.cluster.engine.config import WatchdogLimits
from shardwell.cluster.engine.waiting import wait_for
from shardwell.cluster.engine.worker_handle import EXITED, WorkerHandle, WorkerMethod
from shardwell.cluster.placement.fork_server import rank_options
from shardwell.cluster.placement.hosts import on_node
from shardwell.cluster.placement.members import Members, new_name, workers_of
from shardwell.cluster.placement.supervised_actor import DiskFullError, FrozenError, SupervisedActor
from shardwell.core import ray_private
from shardwell.core.process import Identity, identity_of
from shardwell.workers.actor import Fault, Heartbeat, Worker, init_worker_process

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

#: Starts a worker of one replica, given Ray's options for it.
WorkerStarter = Callable[[dict[str, Any]], SupervisedActor[Worker]]

_PROMPT_S = 0.5
_REACH_S = 6


def start_worker(
    members: Members, replica: int, env: Mapping[str, str], options: dict[str, Any]
) -> SupervisedActor[Worker]:
    name, options = new_name(workers_of(replica)), options | rank_options()
    return members.start(name, Worker, options, partial(init_worker_process, env))


class RayWorkerHandle(WorkerHandle):
    def __init__(self, limits: WatchdogLimits, process: SupervisedActor[Worker]) -> None:
        self.process = process
        super().__init__(limits)

    def _send(self, method: WorkerMethod[*Ts, T], *args: *Ts) -> "asyncio.Future[T]":
        return self.process.call(method, *args)

    async def _identify(self) -> Identity:
        return await self.process.identify(self.limits.placement_timeout_s)

    async def _next_heartbeat(self) -> Heartbeat:
        limits, call = self.limits, self._send(Worker.heartbeat)
        return await self.process.answer(call, limits.heartbeat_timeout_s, limits.startup_timeout_s)

    def _fault_of(self, error: Exception) -> Fault:
        if isinstance(error, FrozenError):
            return Fault(
                "exited" if isinstance(error, DiskFullError) else "frozen", f"the worker {error}"
            )
        if isinstance(error, RayTaskError):
            return Fault("error", f"{type(error.cause).__name__}: {error.cause}")
        return EXITED if isinstance(error, RayError) else super()._fault_of(error)

    @property
    def reachable(self) -> bool:
        return self.process.reachable

    async def last_lines(self) -> list[str]:
        return await self.process.last_lines()

    async def _kill(self) -> bool:
        return await self.process.end()


class OrphanHandle(RayWorkerHandle):
    """A worker of an earlier driver, which gets no time to start and may be frozen."""

    async def _identify(self) -> Identity:
        process, call = self.process, self._send(Worker.identify)
        if not await wait_for(call, _PROMPT_S):
            place = await asyncio.to_thread(ray_private.process_of, process.actor)
            if place is None:
                raise FrozenError("has not started")
            process.identity = await on_node(place[1], identity_of, *place, timeout=_REACH_S)
        silence_s = self.limits.heartbeat_timeout_s
        process.identity = identity = await process.answer(call, silence_s, silence_s)
        return identity
