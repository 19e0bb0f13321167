"""Requests that prove that a fresh group can make tokens, before any user's request does."""

from shardwell.cluster.engine.scheduler_config import SchedulerConfig
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import Sampling
from shardwell.kernels.shapes import BLOCK_SIZE

_SHORT = 8
_OUTPUT = 2
_CPU_STEP = 128


def probe_budget(token_budget: int, device: str) -> int:
    """The most tokens in a probe's step.

    A CPU's kernels do not depend on a step's size, and a full one takes it seconds or minutes.
    """
    return min(token_budget, _CPU_STEP) if device == "cpu" else token_budget


def probes(config: SchedulerConfig, num_token_ids: int, thorough: bool) -> list[Request]:
    """A short prompt, and if ``thorough`` one of more than a step: they run different kernels."""
    lengths = [_SHORT, config.max_num_batched_tokens + BLOCK_SIZE, _SHORT] if thorough else [_SHORT]
    # Ordinary tokens: both ends of a vocabulary tend to hold special or untrained ones.
    first = num_token_ids // 3
    ids = range(first, min(first + 24, num_token_ids))
    requests, output = [], 0 if config.pooling and not config.pooling.generates else _OUTPUT
    for length in lengths:
        length = max(1, min(length, config.max_len - output))
        prompt = [ids[index % len(ids)] for index in range(length)]
        requests.append(Request(prompt, Sampling(), min(output, config.max_len - length)))
    return requests
