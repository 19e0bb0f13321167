"""What an operator can have the controller do: update, restart, drain and change adapters."""

import asyncio
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import ParamSpec

import ray

from shardwell.cluster.config.deployment import DeploymentConfig
from shardwell.cluster.control.gateway_set import GatewaySet
from shardwell.cluster.control.operations import Operation, OperationLog
from shardwell.cluster.control.replica_set import ReplicaSet
from shardwell.cluster.control.replica_supervisor import ReplicaSupervisor
from shardwell.cluster.control.state import LIVE, Lifecycle, StateStore
from shardwell.cluster.control.succession import repeated
from shardwell.cluster.driver.actor import Driver
from shardwell.core.errors import DeploymentError, ShardwellError
from shardwell.workers.checkpoint.source import (
    Adapter,
    check_adapter,
    fetch_weights,
    locate_adapter,
)

P = ParamSpec("P")
log = logging.getLogger(__name__)

_OPERATIONS: dict[str, Callable[..., Awaitable[None]]] = {}


def _operation(method: Callable[P, Awaitable[None]]) -> Callable[P, Awaitable[str | None]]:
    """Runs one at a time, and returns its error, which Ray would wrap in a traceback.

    If the controller dies, its successor runs the method again, and the caller gets that outcome.
    """
    _OPERATIONS[method.__name__] = method

    @functools.wraps(repeated(method))
    async def run(*args: P.args, **kwargs: P.kwargs) -> str | None:
        self, call_id = args[0], str(ray.get_runtime_context().get_task_id())
        assert isinstance(self, OperatorCommands)
        async with self._operating:
            return await self._perform(Operation(call_id, method.__name__, args[1:]))

    return run


def _check_files(deployment_config: DeploymentConfig) -> None:
    """If a folder has been overwritten since the start, no replica would come back."""
    runner = deployment_config.runner
    for source in runner.source, runner.draft_model and runner.draft_model.source:
        if source and source.sample:
            fetch_weights(source, lambda *progress: None)
    for adapter in deployment_config.adapters:
        check_adapter(adapter, runner.spec)


class OperatorCommands(ABC):
    """A base of ``Controller``, since Ray calls only the methods of the actor itself."""

    _replica_set: ReplicaSet
    _gateways: GatewaySet | None
    _store: StateStore
    _operations: OperationLog
    _operating: asyncio.Lock
    _lifecycle: Lifecycle
    _error: str | None

    @abstractmethod
    def _enter(self, lifecycle: Lifecycle) -> None: ...

    @abstractmethod
    def _changed(self) -> None: ...

    @property
    def _supervisors(self) -> list[ReplicaSupervisor]:
        return [supervisor for _, supervisor in sorted(self._replica_set.supervisors.items())]

    async def _perform(self, operation: Operation) -> str | None:
        """Returns its error. The caller holds ``_operating``."""
        if self._operations.begin(operation):
            failure = None
            try:
                await self._store.save()
                if self._lifecycle is Lifecycle.ENDED:
                    raise DeploymentError(self._error)
                await _OPERATIONS[operation.method](self, *operation.args)
            except ShardwellError as error:
                failure = str(error)
            except BaseException as error:
                failure = f"The command failed: {error!r}"
                if not isinstance(error, Exception):
                    raise
                log.exception("The command %s failed", operation.method)
            finally:
                self._operations.end(failure)
                self._replica_set.waiting_for = None
                self._changed()
            await self._store.save()
        return self._operations.outcomes[operation.id]

    def _chosen(self, replica: int | None) -> list[ReplicaSupervisor]:
        if replica is None:
            return self._supervisors
        if replica not in self._replica_set.supervisors:
            last = len(self._supervisors) - 1
            raise DeploymentError(f"There is no replica {replica}: they run from 0 to {last}.")
        return [self._replica_set.supervisors[replica]]

    @_operation
    async def update(self, before: DeploymentConfig, deployment_config: DeploymentConfig) -> None:
        """``before`` is what ran when the update was planned."""
        if self._operations.resuming and not self._replica_set.all_have(before):
            await self._replica_set.settle(deployment_config)
        else:
            await self._check_update(before, deployment_config)
        await self._replica_set.update(deployment_config, before)
        if self._gateways:
            try:
                await self._gateways.update(deployment_config)
            except DeploymentError as error:
                await self._gateways.update(before)
                await self._replica_set.update(before)
                raise DeploymentError(f"{error}\nThe update was rolled back.") from None
            self._replica_set.waiting_for = "the old gateway to finish its answers"
            await self._gateways.retired()

    async def _check_update(self, before: DeploymentConfig, new: DeploymentConfig) -> None:
        if before != self._replica_set.deployment_config and not self._operations.resuming:
            raise DeploymentError("The deployment was changed meanwhile. Deploy again.")
        if self._gateways and new.model != before.model:
            await self._gateways.check(new.model)
        await self._replica_set.check_checkpoint(new)

    @_operation
    async def restart(self, replica: int | None, rank: int | None) -> None:
        if rank is not None and replica is None and len(self._supervisors) > 1:
            raise DeploymentError("There are several replicas. Name one with --replica.")
        await asyncio.to_thread(_check_files, self._replica_set.deployment_config)
        for supervisor in sorted(self._chosen(replica), key=lambda supervisor: supervisor.serving):
            if rank is None:
                await self._replica_set.replace(
                    [supervisor.index], self._replica_set.deployment_config
                )
            else:
                await supervisor.call(Driver.restart_rank, rank)

    @_operation
    async def drain(self, replica: int | None, undo: bool) -> None:
        """Take a replica, or all, out of service and wait until it is idle. Or put it back."""
        supervisors = self._chosen(replica)
        if (replica is None or undo) and self._lifecycle in LIVE:
            self._enter(Lifecycle.RUNNING if undo else Lifecycle.DRAINED)
        if replica is not None or undo:
            for supervisor in supervisors:
                drained = self._replica_set.drained
                (drained.discard if undo else drained.add)(supervisor.index)
                await supervisor.set_accepting(undo)
        self._changed()
        if not undo and not await self._idle(supervisors):
            raise DeploymentError("Requests are still running after watchdog.drain_timeout_s.")

    async def _idle(self, supervisors: list[ReplicaSupervisor]) -> bool:
        timeout_s = self._replica_set.deployment_config.settings.watchdog.drain_timeout_s
        return all(
            await asyncio.gather(*(supervisor.wait_idle(timeout_s) for supervisor in supervisors))
        )

    @_operation
    async def set_adapter(self, name: str, adapter: Adapter | str | None) -> None:
        """Load, replace or (with None) unload the adapter of that name. A string is a folder."""
        config = self._replica_set.deployment_config
        if adapter is not None and name in ("", *config.model.names):
            raise DeploymentError(f"An adapter needs a name of its own, and {name!r} is not one.")
        if isinstance(adapter, str):
            adapter = await asyncio.to_thread(locate_adapter, name, adapter, config.runner.spec)
        adapters = config.adapters
        others = tuple(other for other in adapters if other.name != name)
        resuming = self._operations.resuming
        if adapter is None and others == adapters and not resuming:
            loaded = ", ".join(other.name for other in others) or "none"
            raise DeploymentError(f"No adapter named {name!r} is loaded. Loaded: {loaded}.")
        if adapter not in adapters or resuming:
            await self._replica_set.set_adapters((*others, adapter) if adapter else others)

    @_operation
    async def reset_prefix_cache(self) -> None:
        for supervisor in self._supervisors:
            if supervisor.endpoint:  # else it has no driver, and so no cache
                await supervisor.call(Driver.reset_prefix_cache)
