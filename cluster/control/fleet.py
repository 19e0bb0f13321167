"""A deployment's replicas, and replacing them one at a time."""

import asyncio
import logging

from shardwell.cluster.config.blueprint import Blueprint
from shardwell.cluster.control.keeper import Home, Keeper
from shardwell.cluster.control.routes import STOPPED
from shardwell.cluster.control.seating import Quarantine, Seating
from shardwell.cluster.errors import DeploymentError
from shardwell.cluster.placement.seats import SeatPool
from shardwell.workers.checkpoint.source import Adapter

log = logging.getLogger(__name__)

#: How long requests get to finish before a replica goes, when its successor can resume them.
_GRACE_S = 5


class Fleet:
    def __init__(self, home: Home, blueprint: Blueprint) -> None:
        self.blueprint = blueprint  # what clients are told is served
        self.keepers: dict[int, Keeper] = {}
        self.drained: set[int] = set()  # by an operator, which outlasts a restart
        self.pool = SeatPool()
        self._home = home
        self._quarantine = Quarantine()
        self._stopped = False

    def start(self) -> None:
        for index in range(self.blueprint.settings.replicas):
            self._start(index, self.blueprint)

    def _start(self, index: int, blueprint: Blueprint) -> Keeper:
        if self._stopped:  # an update was under way
            raise DeploymentError(STOPPED)
        old = self.keepers.get(index)
        seating = old.seating if old else Seating(self.pool, self._quarantine, index)
        keeper = self.keepers[index] = Keeper(self._home, blueprint, index, seating)
        keeper.accepting = index not in self.drained
        self._home.changed()
        return keeper

    def _same_seats(self, keeper: Keeper, blueprint: Blueprint) -> bool:
        same = _placement(keeper.blueprint) == _placement(blueprint)
        return same and keeper.seating.suit(blueprint)

    async def _retire(self, keeper: Keeper, successor: Blueprint) -> None:
        """Its requests move to another replica at once if they can, and else get time to finish."""
        await keeper.set_accepting(False)
        timeout_s = successor.settings.watchdog.drain_timeout_s
        old, new = keeper.blueprint.model, successor.model
        resumable = old.weights == new.weights and old.max_model_len <= new.max_model_len
        if resumable and set(old.adapters.values()) <= set(new.adapters.values()):
            timeout_s = min(timeout_s, _GRACE_S)
        await keeper.wait_idle(timeout_s)
        await keeper.stop()

    async def replace(self, indices: list[int], blueprint: Blueprint) -> None:
        old = [self.keepers[index] for index in indices if index in self.keepers]
        await asyncio.gather(*(self._retire(keeper, blueprint) for keeper in old))
        for keeper in old:
            # Holding on to the seats keeps other tenants from taking the GPUs in between.
            if not self._same_seats(keeper, blueprint):
                keeper.seating.release()
        new = [self._start(index, blueprint) for index in indices]
        for keeper in new:
            await keeper.ready()
            log.info("Replica %d is up", keeper.index)
        self.blueprint = blueprint
        self._home.changed()

    async def revive(self, keeper: Keeper) -> None:
        await keeper.stop()
        if not self._same_seats(keeper, self.blueprint):
            keeper.seating.release()
        self._start(keeper.index, self.blueprint)

    async def update(self, blueprint: Blueprint) -> None:
        """Roll all replicas over to ``blueprint``, or back again if one does not come up."""
        before = self.blueprint
        try:
            await self._roll(blueprint)
        except DeploymentError as error:
            log.warning("Rolling back: %s", error)
            try:
                await self._roll(before)
            except DeploymentError as second:
                raise DeploymentError(f"{error}\nRolling back failed too: {second}") from None
            raise DeploymentError(f"{error}\nThe update was rolled back.") from None

    async def _roll(self, blueprint: Blueprint) -> None:
        count = blueprint.settings.replicas
        for index in [index for index in self.keepers if index >= count]:
            await self._retire(self.keepers[index], blueprint)
            self.keepers.pop(index).seating.release()
            self.drained.discard(index)
            self._home.changed()
        stale = [i for i in range(count) if i not in self.keepers or self._stale(i, blueprint)]
        moved = any(_placement(k.blueprint) != _placement(blueprint) for k in self.keepers.values())
        if blueprint.settings.gpus and moved:
            # One replica's new GPUs may be another's old ones, so they must change together.
            await self.replace(stale, blueprint)
        else:
            for index in sorted(stale, key=lambda index: self._turn(index, moved)):
                await self.replace([index], blueprint)
        self.blueprint = blueprint
        for keeper in self.keepers.values():
            keeper.blueprint = blueprint
        self._home.changed()

    def _turn(self, index: int, moved: bool) -> int:
        """Those that serve nobody go first, so that capacity is at its highest for the rest."""
        if index in self.keepers:
            return int(self.keepers[index].serving)
        return 2 if moved else 0  # an added replica may need the seats that the others give up

    def _stale(self, index: int, blueprint: Blueprint) -> bool:
        keeper = self.keepers[index]
        return bool(keeper.error) or _engine(keeper.blueprint) != _engine(blueprint)

    async def set_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        """Clients see a name only while every replica has its adapter."""
        before = self.blueprint
        self.blueprint = before.with_adapters(tuple(a for a in before.adapters if a in adapters))
        self._home.changed()
        after = before.with_adapters(adapters)
        try:
            for keeper in self.keepers.values():
                if not keeper.error:
                    await keeper.call("set_adapters", adapters)
                keeper.blueprint = after
        except DeploymentError:
            after = before
            for keeper in self.keepers.values():
                if keeper.blueprint.adapters != before.adapters:
                    keeper.blueprint = before
                    await keeper.call("set_adapters", before.adapters)
            raise
        finally:
            self.blueprint = after
            self._home.changed()

    async def stop(self) -> None:
        self._stopped = True
        await asyncio.gather(*(keeper.stop() for keeper in self.keepers.values()))
        for keeper in self.keepers.values():
            keeper.seating.release()


def _placement(blueprint: Blueprint) -> object:
    return blueprint.runner.device, blueprint.tensor_parallel_size, blueprint.settings.gpus


def _engine(blueprint: Blueprint) -> object:
    """All that a running replica depends on. The rest can change without replacing it."""
    elsewhere = {"host", "port", "api_key", "served_model_name", "chat_template", "replicas"}
    settings = blueprint.settings.model_dump(exclude=elsewhere)
    model = blueprint.model.weights, blueprint.model.vocabulary, blueprint.adapters
    return settings, blueprint.runner, blueprint.env, model, _placement(blueprint)
