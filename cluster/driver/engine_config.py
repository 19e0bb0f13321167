"""From a deployment's settings to the plain records that an engine core takes."""

from dataclasses import fields

from shardwell.cluster.config.deployment import DeploymentConfig
from shardwell.cluster.config.watchdog import WatchdogSettings
from shardwell.cluster.engine.config import EngineConfig, WatchdogLimits
from shardwell.cluster.engine.speculation import Speculation

_CLIENTS_AT_THEIR_BOUND = 4  # each client bounds its own queue; this bounds their sum


def watchdog_limits(settings: WatchdogSettings) -> WatchdogLimits:
    return WatchdogLimits(*(getattr(settings, each.name) for each in fields(WatchdogLimits)))


def engine_config(deployment: DeploymentConfig) -> EngineConfig:
    settings, runner = deployment.settings, deployment.runner
    drafting, speculation = settings.speculative_config, None
    if drafting:
        lengths = (
            drafting.num_speculative_tokens,
            drafting.prompt_lookup_min,
            drafting.prompt_lookup_max,
        )
        speculation = Speculation.of(runner, *lengths)
    bound = settings.max_waiting_requests + runner.max_num_seqs * settings.replicas
    return EngineConfig(
        runner,
        deployment.tensor_parallel_size,
        watchdog_limits(settings.watchdog),
        deployment.model.tokenizer,
        _CLIENTS_AT_THEIR_BOUND * bound,
        deployment.adapters,
        settings.enable_prefix_caching,
        speculation,
    )
