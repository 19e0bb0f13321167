"""Reserving a place for each rank: one physical GPU, or a share of a host's cores."""

import asyncio
import random
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from shardwell.cluster.config import memory
from shardwell.cluster.config.deployment import DeploymentConfig
from shardwell.cluster.placement import placement_groups
from shardwell.cluster.placement.demand import Demand, Place
from shardwell.cluster.placement.hosts import on_node
from shardwell.cluster.placement.inventory import ANSWER_TIMEOUT_S, LONGEST_TIMEOUT_S, survey
from shardwell.core.errors import PlacementError
from shardwell.core.machine import read_gpus
from shardwell.core.resources import Gpu, Host, Inventory, named

__all__ = ["DeviceAllocator", "DeviceReservation", "PlacementError"]

_RETRY_S = 0.5
_NVML_TIMEOUT_S = ANSWER_TIMEOUT_S / 2


@dataclass(frozen=True)
class DeviceReservation:
    """A rank's place. It outlives the workers that sit in it, until it is released."""

    node_id: str
    host: str
    address: str
    gpu: Gpu | None  # as it was before any weights were loaded
    cores: int  # threads for a CPU rank
    host_memory_bytes: int  # available when the reservation was taken
    group: PlacementGroup = field(repr=False)
    host_gpus: int = 0  # how many its host has

    @property
    def key(self) -> str:
        return self.gpu.uuid if self.gpu else f"CPU-{self.group.id.hex()}"

    @property
    def device(self) -> str:
        return str(self.gpu or "CPU")

    def actor_options(self) -> dict[str, Any]:
        """The actor asks for nothing, so a successor can start before its forerunner has gone."""
        return {"num_cpus": 0, "scheduling_strategy": placement_groups.inside(self.group)}


class DeviceAllocator:
    """One deployment's reservations. Use it from one event loop.

    A method's first call to Ray's head is in a thread, so that the loop goes on while that is away.
    """

    def __init__(self) -> None:
        self._replica_of: dict[DeviceReservation, int] = {}
        self._turn = asyncio.Lock()
        self._settled_at = 0.0  # when Ray's count of free devices includes our last release

    async def reserve(
        self,
        deployment_config: DeploymentConfig,
        replica: int,
        count: int,
        *,
        beside: Sequence[DeviceReservation] = (),
        avoid: Collection[str] = (),
        timeout_s: float,
    ) -> list[DeviceReservation]:
        """``count`` reservations in rank order, for a group that also has ``beside``; else none at
        all.

        Tries at least once, and raises ``PlacementError`` after ``timeout_s``.
        """
        deadline = time.monotonic() + timeout_s
        on_gpu = deployment_config.runner.device == "cuda"
        patience_s = ANSWER_TIMEOUT_S
        while True:
            async with self._turn:
                await asyncio.to_thread(placement_groups.remove_orphans)
                inventory = await survey(gpus=on_gpu, timeout_s=patience_s)
                patience_s = min(2 * patience_s, LONGEST_TIMEOUT_S)  # a silent host may be busy
                if on_gpu or not inventory.embedded:
                    await asyncio.sleep(max(0, self._settled_at - time.monotonic()))
                demand = Demand(
                    deployment_config,
                    replica,
                    count,
                    own=Counter(reservation.node_id for reservation in beside),
                    others=Counter(
                        reservation.node_id
                        for reservation, owner in self._replica_of.items()
                        if owner != replica
                    ),
                    avoid=frozenset(avoid) | {reservation.key for reservation in beside},
                    held=frozenset(reservation.key for reservation in self._replica_of),
                )
                attempt = _Attempt(demand, inventory)
                try:
                    if (reservations := await attempt.run()) is not None:
                        self._replica_of |= dict.fromkeys(reservations, replica)
                        return reservations
                finally:
                    for group in attempt.unwanted:
                        self._remove(group)
            remaining = deadline - time.monotonic()
            if inventory.embedded and not demand.possible(inventory):
                raise PlacementError(demand.shortfall(inventory, attempt.free, attempt.taken))
            if remaining <= 0:
                shortfall = demand.shortfall(inventory, attempt.free, attempt.taken)
                raise PlacementError(f"{shortfall}\nWaited {timeout_s:g} s (placement_timeout_s).")
            # Uneven, so that two deployments that got in each other's way do not again.
            await asyncio.sleep(min(remaining, _RETRY_S * random.uniform(0.5, 1.5)))

    def adopt(self, replica: int, reservations: Sequence[DeviceReservation]) -> None:
        """Take over what an earlier controller reserved."""
        self._replica_of |= dict.fromkeys(reservations, replica)

    def fits(
        self, deployment_config: DeploymentConfig, reservations: Sequence[DeviceReservation]
    ) -> bool:
        """Whether the model would run on just these."""
        config = deployment_config.runner
        if len(reservations) not in memory.group_sizes(config.joint_spec):
            return False

        def usable(reservation: DeviceReservation) -> int:
            if reservation.gpu is not None:
                return memory.usable_bytes(config, reservation.gpu)
            shared = [
                each.host_memory_bytes
                for each in reservations
                if each.node_id == reservation.node_id
            ]
            return max(shared) // len(shared)

        return memory.fits(
            config, len(reservations), [usable(reservation) for reservation in reservations]
        )

    async def lost(self, reservations: Sequence[DeviceReservation]) -> list[DeviceReservation]:
        """Those that are no longer reserved, whose host does not answer, or whose GPU is gone."""
        alive = {node["NodeID"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]}
        held = [s for s in reservations if s.node_id in alive and placement_groups.is_held(s.group)]

        async def present(node_id: str) -> list[DeviceReservation]:
            here = [reservation for reservation in held if reservation.node_id == node_id]
            uuids = [reservation.gpu.uuid for reservation in here if reservation.gpu]
            try:
                gone = await on_node(node_id, _missing, uuids, timeout=ANSWER_TIMEOUT_S)
            except (TimeoutError, RayError):
                return []
            return [reservation for reservation in here if reservation.key not in gone]

        by_host = await asyncio.gather(*map(present, {reservation.node_id for reservation in held}))
        return [
            reservation
            for reservation in reservations
            if not any(reservation in found for found in by_host)
        ]

    def release(self, reservation: DeviceReservation) -> None:
        """Ray kills any actor that is still in it. Safe to repeat, and from any pool."""
        self._replica_of.pop(reservation, None)
        self._remove(reservation.group)

    def _remove(self, group: PlacementGroup) -> None:
        placement_groups.remove(group)
        self._settled_at = time.monotonic() + placement_groups.LAG_S


def _missing(uuids: list[str]) -> set[str]:
    """A driver that is busy with a fault is slow to answer, and that says nothing about a card."""
    missing: set[str] = set()

    def ask() -> None:
        missing.update(set(uuids) - {gpu.uuid for gpu in read_gpus()})

    if uuids:
        asking = threading.Thread(target=ask, daemon=True)
        asking.start()
        asking.join(_NVML_TIMEOUT_S)
    return missing.copy()


class _Attempt:
    """One try at all of a demand's reservations.

    Ray cannot be asked for a particular GPU. So this reserves a host's GPUs one by one, asking each
    time which it got, until it holds those that it wants; the rest go back.
    """

    def __init__(self, demand: Demand, inventory: Inventory) -> None:
        self._demand = demand
        self._inventory = inventory
        self._got: dict[str, PlacementGroup] = {}  # by the GPU's UUID
        resource = "GPU" if demand.on_gpu else "CPU"
        self.free = Counter(
            {node: int(has.get(resource, 0)) for node, has in placement_groups.unreserved().items()}
        )
        self.taken: set[str] = set()  # GPUs that Ray has given to others
        self.unwanted: list[PlacementGroup] = []  # for the caller to remove, however this ends

    async def run(self) -> list[DeviceReservation] | None:
        while (places := self._demand.choose(self._inventory, self.free, self.taken)) is not None:
            groups = await (self._gpus(places) if self._demand.on_gpu else self._cpus(places))
            if groups is not None:
                self.unwanted = [group for group in self.unwanted if group not in groups]
                return [
                    self._reservation(place, group, places)
                    for place, group in zip(places, groups, strict=True)
                ]
        return None

    def _create(self, host: Host, resource: str) -> PlacementGroup:
        self.unwanted.append(placement_groups.create(host.node_id, resource))
        return self.unwanted[-1]

    async def _cpus(self, places: list[Place]) -> list[PlacementGroup] | None:
        groups = [self._create(host, "CPU") for host, _ in places]
        for (host, _), group in zip(places, groups, strict=True):
            if not await placement_groups.granted(group):
                self.free[host.node_id] = 0  # another job was quicker
                while self.unwanted:
                    placement_groups.remove(self.unwanted.pop())
                return None
        return groups

    async def _gpus(self, places: list[Place]) -> list[PlacementGroup] | None:
        wanted = [(host, gpu.uuid) for host, gpu in places if gpu is not None]
        for host, uuid in wanted:
            while uuid not in self._got:
                if not await self._one_more_gpu(host):
                    self.taken |= {gpu.uuid for gpu in host.gpus} - self._got.keys()
                    return None
        return [self._got[uuid] for _, uuid in wanted]

    async def _one_more_gpu(self, host: Host) -> bool:
        group = self._create(host, "GPU")
        name = (
            await placement_groups.gpu_in(group) if await placement_groups.granted(group) else None
        )
        if name is not None:
            self._got |= {gpu.uuid: group for gpu in named(host.gpus, name)}
        return name is not None

    def _reservation(
        self, place: Place, group: PlacementGroup, places: list[Place]
    ) -> DeviceReservation:
        host, gpu = place
        cores = self._demand.cores(host, places, self._inventory, self.free)
        return DeviceReservation(
            host.node_id,
            host.name,
            host.address,
            gpu,
            cores,
            host.memory_bytes,
            group,
            len(host.gpus),
        )
