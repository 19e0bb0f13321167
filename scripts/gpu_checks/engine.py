"""The whole engine against transformers, and a watch for host synchronisation in its steps."""

from collections.abc import Iterator

import torch

from gpu_checks.findings import Finding
from gpu_checks.rig import Rig
from gpu_checks.sample_model import FLOAT32_TOLERANCE, VOCABULARY, SampleModel, prompt
from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.engine.lookup import Speculation
from shardwell.cluster.protocol import Request
from shardwell.workers.config import RunnerConfig
from shardwell.workers.protocol import Sampling, Step
from shardwell.workers.runner import PendingStep

# Rounding to 8 bits moves this model's logprobs by up to 0.1; a wrong kernel moves them by over 1.
BFLOAT16_TOLERANCE = 0.25


def run(rig: Rig) -> Iterator[Finding]:
    model = SampleModel(rig)
    yield rig.attempt("float32 without graphs", _parity, model, model.config(enforce_eager=True))
    yield rig.attempt("float32 with graphs", _parity, model, model.config())
    yield rig.attempt("no host sync in a step", _no_sync, model.config())
    if not rig.tiny:  # each would have the CPU compile another set of kernels
        yield rig.attempt("bfloat16 with graphs", _parity, model, model.config("bfloat16"))
        moe = SampleModel(
            rig, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128
        )
        yield rig.attempt("experts with graphs", _parity, moe, moe.config())


def _parity(model: SampleModel, config: RunnerConfig) -> str:
    tolerance = FLOAT32_TOLERANCE if config.dtype == "float32" else BFLOAT16_TOLERANCE
    with LocalEngine(config) as engine:
        return model.verify(engine.generate(model.requests), tolerance)


class _WatchedEngine(LocalEngine):
    def launch(self, step: Step) -> PendingStep:
        if self._layout.config.device == "cpu":
            return super().launch(step)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return super().launch(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _EvenIds:
    error = None

    def mask(self) -> bytes:
        return b"\x55" * (VOCABULARY // 8)

    def advance(self, token: int) -> bool:
        return False


def _no_sync(config: RunnerConfig) -> str:
    """Every feature of a step, with torch set to raise if anything waits for the device."""
    demanding = Sampling(
        temperature=0.8,
        top_k=40,
        top_p=0.9,
        repetition_penalty=1.2,
        logit_bias={4: 1.0},
        stop_token_ids=(2,),
        min_tokens=12,
        logprobs=3,
        prompt_logprobs=3,
    )
    with _WatchedEngine(config) as engine:
        engine.generate([Request(prompt(100), Sampling(), 20)])
        engine.reset(speculation=Speculation())
        guided = engine.submit(Request(prompt(90), demanding, 12), _EvenIds())
        [copied] = engine.generate([Request([7] * 9, Sampling(logit_bias={7: 100.0}), 30)])
        assert len(guided.tokens) == 12, guided.failure
        assert not any(token % 2 for token in guided.tokens), "a mask was ignored"
        assert copied.tokens == [7] * 30, "a bias was ignored"
        assert engine.scheduler.counters.accepted_draft_tokens, "no draft was tried"
    return "not watched on a CPU" if config.device == "cpu" else ""
