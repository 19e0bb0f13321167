"""A small random model, and what transformers says about an engine's answers on it."""

import random
from typing import Any

import torch
import transformers

from gpu_checks.rig import Rig
from shardwell.cluster.engine.local import Completion
from shardwell.cluster.protocol import Request
from shardwell.workers.config import DType, RunnerConfig
from shardwell.workers.protocol import Sampling

VOCABULARY = 1001
FLOAT32_TOLERANCE = 0.01


def prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length}/{seed}").choices(range(VOCABULARY), k=length)


class SampleModel:
    def __init__(self, rig: Rig, family: str = "qwen3", **settings: Any) -> None:
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.for_model(
            family,
            hidden_size=256,
            intermediate_size=512,
            num_hidden_layers=2,
            num_attention_heads=8,
            num_key_value_heads=2,
            head_dim=64,
            vocab_size=VOCABULARY,
            initializer_range=0.08,  # the default is too faint for a wrong kernel to show
            **settings,
        )
        torch.manual_seed(0)
        self._rig = rig
        self._folder = rig.folder / family
        self._truth = transformers.AutoModelForCausalLM.from_config(config).eval()
        self._truth.save_pretrained(self._folder)
        # Several chunks, a padded bucket, and a batch that shrinks as requests end.
        scored = Sampling(logprobs=2, prompt_logprobs=0)
        self.requests = [
            Request(prompt(1), Sampling(), 24),
            Request(prompt(37), Sampling(), 20),
            Request(prompt(150), scored, 8),
        ]

    def config(self, dtype: DType = "float32", **fields: Any) -> RunnerConfig:
        limits = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64}
        return self._rig.config(
            self._folder, dtype=dtype, kv_cache_memory_bytes=8 << 20, **limits, **fields
        )

    @torch.no_grad()
    def verify(self, completions: list[Completion], tolerance: float = FLOAT32_TOLERANCE) -> str:
        """Raises unless these answers to ``requests`` are transformers' own."""
        errors = []
        for request, completion in zip(self.requests, completions, strict=True):
            assert len(completion.tokens) == request.max_tokens, completion.failure
            tokens = torch.tensor(request.prompt + completion.tokens)
            logprobs = self._truth(tokens[None, :-1]).logits[0].log_softmax(1)
            truth = logprobs.gather(1, tokens[1:, None])[:, 0]
            errors.append((logprobs.amax(1) - truth)[-request.max_tokens :])
            if request.sampling.logprobs is not None:
                reported = completion.prompt_logprobs + completion.logprobs
                errors.append(torch.tensor([entry.logprob for entry in reported]) - truth)
        error = float(torch.cat(errors).abs().max())
        assert error <= tolerance, f"logprobs differ by {error:.3g}, beyond {tolerance}"
        return f"logprobs within {error:.1e} of transformers"
