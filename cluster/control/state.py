"""What a controller leaves to its successor, in Ray's key-value store."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum

from ray.exceptions import RayError

from shardwell.cluster.control.gateway_supervisor import SavedGateway
from shardwell.cluster.control.operations import OperationLog
from shardwell.cluster.control.replica_set import SavedReplicaSet
from shardwell.cluster.control.stats import DeploymentStats
from shardwell.cluster.placement.connection import NAMESPACE
from shardwell.cluster.placement.members import state_key
from shardwell.core import ray_private
from shardwell.core.errors import DeploymentError
from shardwell.core.process import Identity

log = logging.getLogger(__name__)

#: Raise it when a record in ``ControllerState`` changes in a way that pickle would not notice.
VERSION = 1


class Lifecycle(Enum):
    STARTING = "starting"
    RUNNING = "running"
    DRAINED = "drained"  # by an operator, who may put it back
    STOPPING = "stopping"  # the gateway is finishing its answers, which may still submit requests
    CLOSED = "closed"  # new requests are refused, and the last ones are finishing
    ENDED = "ended"  # it has failed or been stopped


#: It has started, and is not stopping.
LIVE = (Lifecycle.RUNNING, Lifecycle.DRAINED)


@dataclass(frozen=True)
class ControllerState:
    controller: Identity
    lifecycle: Lifecycle
    error: str | None
    routes_version: int
    stats: DeploymentStats
    operations: OperationLog
    replicas: SavedReplicaSet
    gateways: tuple[SavedGateway, ...]


class StateStore:
    def __init__(self, deployment_id: str, snapshot: Callable[[], ControllerState]) -> None:
        self._key = state_key(deployment_id)
        self._snapshot = snapshot
        self._writer = ThreadPoolExecutor(1)  # one, so that the newest state is written last
        self._written = b""
        self._behind = False
        self._catching_up: asyncio.Task[None] | None = None

    def load(self) -> ControllerState | None:
        """None for a first controller. Raises ``DeploymentError`` for another release's state."""
        if not (data := ray_private.kv_get(self._key, NAMESPACE)):
            return None
        version, _, pickled = data.partition(b"\n")
        try:
            if int(version) != VERSION:
                raise ValueError(f"it has version {int(version)}, not {VERSION}")
            state: ControllerState = pickle.loads(pickled)
        except Exception as error:
            raise DeploymentError(
                f"The controller was restarted, and cannot read its stored state: {error}. "
                "Was Shardwell upgraded under the deployment? Deploy it again."
            ) from None
        return state

    async def save(self) -> None:
        """Returns once a successor would see all that has happened so far."""
        data = b"%d\n%b" % (VERSION, pickle.dumps(self._snapshot()))
        await asyncio.get_running_loop().run_in_executor(self._writer, self._write, data)

    def save_soon(self) -> None:
        async def catch_up() -> None:
            while self._behind:
                self._behind = False
                await self.save()

        self._behind = True
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = asyncio.create_task(catch_up())

    def _write(self, data: bytes) -> None:
        if data != self._written:
            try:
                ray_private.kv_put(self._key, data, NAMESPACE)
                self._written = data
            except RayError as error:  # no reason to hold up a recovery; the next save makes up
                log.warning("The controller could not store its state: %s", error)
