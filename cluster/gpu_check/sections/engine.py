"""The whole engine against transformers, and a watch for host synchronisation in its steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch

from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.engine.speculation import Speculation
from shardwell.cluster.gpu_check.mixed_step import mixed_step
from shardwell.cluster.gpu_check.rig import Cases, Rig
from shardwell.cluster.gpu_check.sample_model import TOLERANCES, VOCABULARY, SampleModel, prompt
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import LateMasks, Sampling, Step
from shardwell.workers.config import DraftModel
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.runner import PendingStep, Runner

_STORE_BYTES = 1 << 30
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}

_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_STATES = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# In these, all experts are chosen. Rounding then cannot swap two, which would pass for a fault.
_GPT_OSS = _WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2}
_ROUTED = {
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = _ROUTED | {
    "first_k_dense_replace": 0,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 32,
}
_MAMBA = {
    "num_hidden_layers": 2,
    "hybrid_override_pattern": "M*",
    "mamba_num_heads": 2,
    "mamba_head_dim": 16,
    "n_groups": 1,
    "ssm_state_size": 32,
}
_TWO_HEAD_SIZES = _WINDOWS | {
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}


def cases(rig: Rig) -> Cases:
    found: Cases = {
        "without graphs": lambda: _parity(SampleModel(rig), enforce_eager=True),
        "with graphs": lambda: _parity(SampleModel(rig)),
        "no host sync in a step": partial(_no_sync, rig),
        "LoRA with graphs": lambda: _parity(SampleModel(rig), lora=True),
    }
    if rig.device == "cpu":  # each of the rest would have it compile another set of kernels
        return found
    if not rig.tiny:  # a tiny prompt is too short for its state to be saved
        found["states in the host store"] = partial(_stored_states, rig)
    if rig.multiplies_fp8:  # float32 rounds no activation, so a small fault in loading shows
        found["FP8 weights in float32"] = partial(_fp8_in_float32, rig)
    return found | {
        "piecewise against eager": partial(_piecewise, rig),
        "int4 with graphs": partial(_quantized, rig, "gptq"),
        "FP8 with graphs": partial(_quantized, rig, "fp8"),
        "Gemma 4 with graphs": lambda: _parity(SampleModel(rig, "gemma4_text", **_TWO_HEAD_SIZES)),
        "Qwen3.5 with graphs": lambda: _parity(SampleModel(rig, "qwen3_5_text", **_STATES)),
        "Nemotron-H with graphs": lambda: _parity(SampleModel(rig, "nemotron_h", **_MAMBA)),
        "DeepSeek with graphs": lambda: _parity(SampleModel(rig, "deepseek_v3", **_LATENT)),
        "gpt-oss with graphs": lambda: _parity(SampleModel(rig, "gpt_oss", **_GPT_OSS)),
        "a draft model": partial(_draft_model, rig),
        "an MTP head": partial(_mtp_head, rig),
        "experts in float32": lambda: _parity(
            SampleModel(rig, "qwen3_moe", **_EXPERTS), dtype="float32"
        ),
    }


def _quantized(rig: Rig, method: Literal["gptq", "fp8"]) -> str:
    model = SampleModel(rig)
    model.quantize(method)
    return _parity(model, fp8=method == "fp8" and rig.multiplies_fp8)


def _fp8_in_float32(rig: Rig) -> str:
    model = SampleModel(rig)
    model.quantize("fp8")
    return _parity(model, dtype="float32", enforce_eager=True)


def _parity(model: SampleModel, lora: bool = False, fp8: bool = False, **fields: Any) -> str:
    config = model.config(**fields)
    with LocalEngine(config) as engine:
        if lora:
            engine.set_adapters([model.add_adapter()])
        before = engine.runner.num_replays
        completions = engine.generate(model.requests)
        replays = engine.runner.num_replays - before
    assert (replays == 0) == config.enforce_eager, f"{replays} steps replayed a graph"
    precision = "fp8" if fp8 else config.dtype
    return f"{precision}, {model.verify(completions, precision)}"


def _draft_model(rig: Rig) -> str:
    model = SampleModel(rig)
    own = model.config()
    return _with_drafts(model, DraftModel(own.source, own.spec))


def _mtp_head(rig: Rig) -> str:
    model = SampleModel(rig, "qwen3_5_text", **_STATES)
    return _with_drafts(model, model.add_mtp_head())


def _with_drafts(model: SampleModel, draft: DraftModel | Mtp) -> str:
    """Greedy beside sampled, with torch set to raise if a step waits for the device."""
    config = model.config(draft=draft)
    del model.requests[1:]  # logprobs would keep the others from drafting
    with LocalEngine(config) as engine:
        _forbid_sync(engine.runner)
        engine.reset(speculation=Speculation(2, method="mtp" if config.mtp else "draft_model"))
        sampled = engine.submit(Request(prompt(3), Sampling(temperature=20), 7))
        completions = engine.generate(model.requests)
        counters = engine.scheduler.counters
    assert len(sampled.tokens) == 7, sampled.failure
    assert counters.accepted_draft_tokens, f"none of {counters.draft_tokens} drafts was accepted"
    accepted = f"{counters.accepted_draft_tokens} of {counters.draft_tokens} drafts accepted"
    return f"{config.dtype}, {model.verify(completions)}, {accepted}"


def _piecewise(rig: Rig) -> str:
    """Two mixed steps that pad to one bucket, from its pieces and then without graphs."""
    config = SampleModel(rig).config()
    budget, found = config.max_num_batched_tokens, []
    with LocalEngine(config) as engine:
        runner = engine.runner
        for replays in 1, 0:
            logprobs = []
            for decodes, chunk in (3, budget - 4), (1, budget // 2 + 1):
                step = mixed_step(runner, decodes, budget // 4, chunk, Sampling(logprobs=0))
                before, result = runner.num_replays, runner.launch(step).result()
                assert runner.num_replays - before == replays, "a step took the other path"
                assert not result.non_finite, "a step's results are not finite"
                logprobs += [result.logprobs[row].logprob for row in range(len(step.slots))]
            found.append(torch.tensor(logprobs))
            runner.fall_back({"graphs"})
    error, tolerance = float((found[0] - found[1]).abs().max()), TOLERANCES[config.dtype]
    assert error <= tolerance, f"logprobs differ by {error:.3g}, beyond {tolerance}"
    return f"{config.dtype}, logprobs within {error:.1e} of each other"


def _forbid_sync(runner: Runner) -> None:
    """Have torch raise if a launch waits for the device, except to give the driver its results."""
    launch = runner.launch

    def watched(step: Step, late_masks: Callable[[], LateMasks]) -> PendingStep:
        def unwatched() -> LateMasks:
            torch.cuda.set_sync_debug_mode("default")
            masks = late_masks()
            torch.cuda.set_sync_debug_mode("error")
            return masks

        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(step, unwatched)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    runner.launch = watched  # type: ignore[assignment, method-assign]


class _EvenIds:
    error = None

    def mask(self) -> bytes:
        return b"\x55" * (VOCABULARY // 8)

    def advance(self, token: int) -> bool:
        return False


def _through_the_store(engine: LocalEngine, length: int) -> None:
    asked = Request(prompt(length), Sampling(logprobs=0), 2)
    [computed] = engine.generate([asked])
    # So that the answer cannot be right by way of what the blocks held before.
    engine.scheduler.pool.uncache_all()
    engine.generate([Request(prompt(length, seed=1), Sampling(), 1)])
    engine.scheduler.pool.uncache_all()
    [loaded] = engine.generate([asked])
    assert loaded.cached_tokens == length - 1, "the host store lost a prompt"
    difference = abs(loaded.logprobs[0].logprob - computed.logprobs[0].logprob)
    assert difference < TOLERANCES[engine.core.config.runner.dtype], "the host store changed one"


def _stored_states(rig: Rig) -> str:
    config = SampleModel(rig, "qwen3_5_text", **_STATES).config(host_store_bytes=_STORE_BYTES)
    with LocalEngine(config) as engine:
        _forbid_sync(engine.runner)
        _through_the_store(engine, 2 * config.max_num_batched_tokens + 1)
    return ""


def _no_sync(rig: Rig) -> str:
    """Every feature of a step, with torch set to raise if anything waits for the device."""
    config = SampleModel(rig).config(host_store_bytes=_STORE_BYTES)
    budget = config.max_num_batched_tokens
    demanding = Sampling(
        temperature=0.8,
        top_k=40,
        top_p=0.9,
        repetition_penalty=1.2,
        logit_bias={4: 1.0},
        stop_token_ids=(2,),
        min_tokens=6,
        logprobs=3,
        prompt_logprobs=3,
    )
    with LocalEngine(config) as engine:
        if config.device == "cuda":
            _forbid_sync(engine.runner)
        _through_the_store(engine, 2 * budget + 1)
        engine.reset(speculation=Speculation())
        guided = engine.submit(Request(prompt(budget + 1), demanding, 6), _EvenIds())
        [copied] = engine.generate([Request([7] * 9, Sampling(logit_bias={7: 100.0}), 12)])
        assert len(guided.tokens) == 6, guided.failure
        assert not any(token % 2 for token in guided.tokens), "a mask was ignored"
        assert copied.tokens == [7] * 12, "a bias was ignored"
        assert engine.scheduler.counters.accepted_draft_tokens, "no draft was tried"
    return "not watched on a CPU" if config.device == "cpu" else ""
