"""What an engine core is built from: plain records, whichever settings they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardwell.cluster.engine.speculation import Speculation
from shardwell.workers.checkpoint.source import Adapter, Source
from shardwell.workers.config import RunnerConfig

Adapters = tuple[Adapter, ...]


@dataclass(frozen=True)
class WatchdogLimits:
    """The engine's share of the ``watchdog:`` settings, which describe each field."""

    heartbeat_timeout_s: float
    step_timeout_s: float
    rejoin_timeout_s: float
    startup_timeout_s: float
    placement_timeout_s: float
    drain_timeout_s: float
    max_restarts: int
    restart_window_s: float
    max_device_faults: int


@dataclass(frozen=True)
class EngineConfig:
    runner: RunnerConfig
    tensor_parallel_size: int  # when no device is missing
    limits: WatchdogLimits
    tokenizer: Source  # for grammars
    max_requests: int  # running and waiting
    adapters: Adapters = ()
    prefix_caching: bool = True
    speculation: Speculation | None = None
    probe: bool = True  # whether a new group must make tokens before it gets requests

    @property
    def scheduling(self) -> object:
        """What changes only with a new group."""
        return self.prefix_caching, self.speculation

    def runner_with(self, adapters: Sequence[Adapter]) -> RunnerConfig:
        """The runner's config as the memory plan needs it."""
        return replace(self.runner, adapter_ranks=tuple(adapter.ranks for adapter in adapters))
