"""Times each candidate on the user's card. Whatever goes wrong with one, it merely loses."""

import logging
import time
from collections.abc import Collection
from typing import get_args

import torch

from shardwell.core.isolation import IsolatedError, IsolatedProcess
from shardwell.kernels.candidates import Method
from shardwell.kernels.conformance.contests import Times, entrants
from shardwell.kernels.conformance.model import ModelShapes
from shardwell.kernels.gpu import Card
from shardwell.workers.config import Progress, RunnerConfig
from shardwell.workers.kernel_check.records import Outcome

log = logging.getLogger(__name__)

#: For one method, compiling aside. On a card it should take a few seconds.
TIMEOUT_S = 30.0
#: No method is tried after this long, compiling included.
BUDGET_S = 120.0


def memory_share(config: RunnerConfig) -> float:
    return 1.0 if config.kv_cache_memory_bytes else config.gpu_memory_utilization


def time_candidates(
    child: IsolatedProcess,
    config: RunnerConfig,
    shapes: ModelShapes,
    draft: ModelShapes | None,
    failed_kernels: Collection[str],
    progress: Progress,
) -> dict[str, Outcome]:
    """Those that the card offers and the model could use."""
    card, dtype = Card.of(torch.device("cuda", 0)), getattr(torch, config.dtype)
    methods = [each for each in get_args(Method) if card.offers(each, dtype)]
    methods = [each for each in methods if entrants(shapes, each)]
    outcomes, deadline = dict[str, Outcome](), time.monotonic() + BUDGET_S
    for done, method in enumerate(methods):
        progress("timing kernels", done, len(methods))
        names = entrants(shapes, method)
        if time.monotonic() >= deadline:
            outcomes |= dict.fromkeys(names, Outcome(False, "there was no time left to try it"))
            continue
        function = "shardwell.workers.kernel_check.trials:contest"
        arguments = shapes, method, draft, list(failed_kernels), config.dtype, memory_share(config)
        try:
            times: dict[str, Times] = child.call(function, *arguments, timeout_s=TIMEOUT_S)
            outcomes |= {name: Outcome(each.won, str(each)) for name, each in times.items()}
        except IsolatedError as error:  # at one size, which speaks against it at all of them
            why = str(error).partition("\n")[0]
            outcomes |= dict.fromkeys(names, Outcome(False, f"it failed: {why}"))
    for name, outcome in outcomes.items():
        log.info("Candidate %s %s: %s", name, "won" if outcome.won else "lost", outcome.detail)
    return outcomes
