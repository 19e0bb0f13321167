"""One rank's view of a generation's store, while the group forms."""

import threading
import time
from dataclasses import dataclass

from torch.distributed import Store

from shardwell.parallel.group import GroupError

_POLL_S = 0.002


@dataclass(frozen=True)
class Meeting:
    store: Store
    rank: int
    size: int
    deadline: float  # on the monotonic clock
    cancelled: threading.Event

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), _POLL_S)

    def share(self, topic: str, value: str = "") -> list[str]:
        """Every rank's ``value``, once all have given one. Polls, as a store's wait cannot end."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], value)
        while not self.store.check(keys):
            if self.cancelled.wait(_POLL_S):
                raise GroupError("Forming the group was cancelled.")
            if time.monotonic() > self.deadline:
                late = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
                raise GroupError(f"Ranks {late} did not join the group in time.")
        return [self.store.get(key).decode() for key in keys]
