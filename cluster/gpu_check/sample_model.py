"""A small random model, and what transformers says about an engine's answers on it."""

import json
import random
from collections.abc import Sequence
from typing import Any, Literal

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from shardwell.cluster.engine.local import Completion
from shardwell.cluster.gpu_check.rig import Rig
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import Sampling
from shardwell.workers.checkpoint.slices import EMBEDDING, HEAD
from shardwell.workers.checkpoint.source import Adapter, Source, locate_adapter
from shardwell.workers.config import RunnerConfig
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.spec import read_spec

VOCABULARY = 301
#: Rounding to 16 bits moves this model's logprobs by up to 0.1, and a wrong kernel by over 1.
TOLERANCES = {"float32": 0.01, "float16": 0.25, "bfloat16": 0.25}
#: Rounding its activations to FP8 moves them by up to 0.55. A truth that rounds them too is no
#: nearer: 16-bit noise sends some across a tie, and within a layer the two round independently.
TOLERANCES["fp8"] = 0.8

_GROUP = 32
_RANK = 8


def prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length}/{seed}").choices(range(VOCABULARY), k=length)


class SampleModel:
    def __init__(self, rig: Rig, family: str = "qwen3", **settings: Any) -> None:
        transformers.logging.disable_progress_bar()
        width = 64 if rig.tiny else 256
        sizes = {
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": len(settings.get("layer_types", ())) or (1 if rig.tiny else 2),
            "num_attention_heads": 4 if rig.tiny else 8,
            "num_key_value_heads": 2,
            "head_dim": width // 4,
            "vocab_size": VOCABULARY,
            "initializer_range": 1.3 * width**-0.5,  # the default is too faint for a fault to show
        }
        config = transformers.AutoConfig.for_model(family, **sizes | settings)
        torch.manual_seed(0)
        self._rig = rig
        self.folder = rig.folder / family
        self._truth = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, weight in self._truth.requires_grad_(False).named_parameters():
            if name.endswith("A_log"):  # by default a state would forget all but the last token
                weight.fill_(-4)
        self._truth.save_pretrained(self.folder)
        words = tokenizers.models.WordLevel({f"w{id}": id for id in range(VOCABULARY)}, "w0")
        tokenizer = tokenizers.Tokenizer(words)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
            self.folder
        )
        self._merged: dict[str, Tensor] = {}  # the weights with the adapter in them

        budget, longest = (8, 4) if rig.tiny else (64, 24)
        self.limits: dict[str, Any] = {
            "max_model_len": 4 * budget,
            "max_num_seqs": 4,
            "max_num_batched_tokens": budget,
        }
        # Several chunks, a padded bucket, and a batch that shrinks as requests end.
        scored = Sampling(logprobs=2, prompt_logprobs=0)
        self.requests = [
            Request(prompt(1), Sampling(), longest + 3),
            Request(prompt(budget // 2), Sampling(logprobs=0), longest + 2),
            Request(prompt(2 * budget + 1), scored, longest),
        ]

    def config(self, **fields: Any) -> RunnerConfig:
        fields = {"dtype": self._rig.dtype, "kv_cache_memory_bytes": 8 << 20, **fields}
        source, spec = Source(str(self.folder)), read_spec(self.folder)
        return RunnerConfig(source, spec, self._rig.device, **self.limits, **fields)

    def _projections(self) -> dict[str, Tensor]:
        weights = self._truth.state_dict().items()
        return {name.removesuffix(".weight"): w for name, w in weights if "_proj." in name}

    def quantize(self, method: Literal["gptq", "fp8"]) -> None:
        """Store the projections as 4-bit GPTQ or as FP8, and round transformers' copy alike."""
        tensors = load_file(self.folder / "model.safetensors")
        for module, weight in self._projections().items():
            del tensors[f"{module}.weight"]
            stored = _to_gptq(weight) if method == "gptq" else _to_fp8(weight)
            tensors |= {f"{module}.{name}": value.contiguous() for name, value in stored.items()}
        save_file(tensors, self.folder / "model.safetensors")
        gptq = {"bits": 4, "group_size": _GROUP, "sym": True}
        details = gptq if method == "gptq" else {"weight_block_size": [_GROUP, _GROUP]}
        path = self.folder / "config.json"
        quantization = {"quantization_config": {"quant_method": method, **details}}
        path.write_text(json.dumps(json.loads(path.read_text()) | quantization))

    def add_adapter(self) -> Adapter:
        """All requests but the first then use it."""
        folder, tensors = self._rig.folder / "adapter", dict[str, Tensor]()
        for module, weight in self._projections().items():
            a = torch.randn(_RANK, weight.shape[1]) * weight.shape[1] ** -0.5
            b = torch.randn(len(weight), _RANK) * 0.2
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            self._merged[f"{module}.weight"] = weight + b @ a
        for module, layer in (
            (EMBEDDING, self._truth.get_input_embeddings()),
            (HEAD, self._truth.get_output_embeddings()),
        ):
            own = layer.weight.flip(0)  # in place of the model's, and then with LoRA
            a = torch.randn(_RANK, own.shape[1]) * own.shape[1] ** -0.5
            b = torch.randn(len(own), _RANK) * 0.1
            pair = {"lora_A.weight": a, "lora_B.weight": b}
            if module == EMBEDDING:
                pair = {"lora_embedding_A": b.T.contiguous(), "lora_embedding_B": a.T.contiguous()}
            tensors |= {f"{module}.{k}": v for k, v in {"base_layer.weight": own, **pair}.items()}
            self._merged[f"{module}.weight"] = own + b @ a
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        adapter = locate_adapter("sample", str(folder), read_spec(self.folder))
        self.requests[1:] = [
            Request(each.prompt, each.sampling, each.max_tokens, adapter.digest)
            for each in self.requests[1:]
        ]
        return adapter

    def add_mtp_head(self) -> Mtp:
        """A random one, of a family without experts."""
        spec = read_spec(self.folder)
        assert spec.mtp
        tensors, (whole,) = load_file(self.folder / "model.safetensors"), spec.shards(1)
        for cut in (cut for each in spec.mtp.projections(whole) for cut in each.slices):
            tensors[f"{cut.module}.weight"] = torch.randn(cut.shape) * cut.shape[1] ** -0.5
        tensors |= {each.name: torch.ones(each.shape) for each in spec.mtp.vectors(whole)}
        save_file(tensors, self.folder / "model.safetensors")
        return spec.mtp

    def verify(self, completions: Sequence[Completion], dtype: str | None = None) -> str:
        """Raises unless these answers to ``requests`` are transformers' own."""
        errors = []
        for request, completion in zip(self.requests, completions, strict=True):
            assert len(completion.tokens) == request.max_tokens, completion.failure
            tokens = torch.tensor(request.prompt + completion.tokens)
            weights = self._merged if request.adapter else {}
            output = torch.func.functional_call(self._truth, weights, (tokens[None, :-1],))
            logprobs = output.logits[0].log_softmax(1)
            truth = logprobs.gather(1, tokens[1:, None])[:, 0]
            errors.append((logprobs.amax(1) - truth)[-request.max_tokens :])
            if reported := completion.prompt_logprobs + completion.logprobs:
                values = torch.tensor([entry.logprob for entry in reported])
                errors.append(values - truth[-len(values) :])
        error, tolerance = (
            float(torch.cat(errors).abs().max()),
            TOLERANCES[dtype or self._rig.dtype],
        )
        assert error <= tolerance, f"logprobs differ by {error:.3g}, beyond {tolerance}"
        return f"logprobs within {error:.1e} of transformers"


def _to_gptq(weight: Tensor) -> dict[str, Tensor]:
    """Rounds ``weight`` in place."""

    def words(codes: Tensor) -> Tensor:
        return torch.sum(codes.long().unflatten(1, (-1, 8)) << 4 * torch.arange(8), 2).int()

    groups = weight.unflatten(1, (-1, _GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    steps = (groups / scales).round()
    groups.copy_(steps * scales)
    zeros = torch.full(scales.shape[1::-1], 7)  # stored less one
    codes = steps.flatten(1) + 8
    return {"qweight": words(codes).T, "qzeros": words(zeros), "scales": scales[:, :, 0].T}


def _to_fp8(weight: Tensor) -> dict[str, Tensor]:
    """Rounds ``weight`` in place."""
    blocks = weight.view(-1, _GROUP, weight.shape[1] // _GROUP, _GROUP)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    blocks.copy_(codes.float() * scales)
    return {"weight": codes.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
