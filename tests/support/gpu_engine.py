"""The real engine on ``GpuKernels``, with the meta device standing in for a card.

Everything takes the branches that it takes on CUDA, and no kernel runs; see ``gpu_compiler``.
"""

import json
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.engine.speculation import Speculation
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import Sampling
from shardwell.kernels.gpu import GpuKernels
from shardwell.workers.checkpoint.source import Source
from shardwell.workers.config import RunnerConfig
from shardwell.workers.runner import vocabulary
from shardwell.workers.spec import read_spec
from tests.support.gpu_compiler import CARDS, intercept

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 4001,
    "max_position_embeddings": 4096,
}
DEMANDING = Sampling(
    temperature=0.8,
    top_p=0.9,
    repetition_penalty=1.2,
    logit_bias={4: 1.0},
    stop_token_ids=(2,),
    min_tokens=3,
    logprobs=3,
    prompt_logprobs=3,
)


class Transfers(TorchDispatchMode):
    """Raises for whatever would make a card's host wait, or mixes the two devices.

    A download gives ones: token 1, and finite rows. Reading a device's value raises by itself.
    """

    may_block = True  # while it loads

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        if operator is aten._to_copy.default and "device" in kwargs:
            source, target = args[0], kwargs["device"]
            if source.device != target:
                assert self.may_block or kwargs.get("non_blocking"), f"a blocking copy to {target}"
                return torch.ones_like(source, dtype=kwargs.get("dtype"), device=target)
        elif operator is aten.copy_.default:
            blocks = args[0].device != args[1].device and args[2:] != (True,)
            assert self.may_block or not blocks, "a blocking copy"
            if args[1].is_meta and not args[0].is_meta:
                return args[0].fill_(1)
        else:
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            assert len({x.device for x in tensors if x.dim()}) < 2, f"{operator} mixes devices"
        return operator(*args, **kwargs)


@contextmanager
def _meta_as_cuda():
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: x.is_meta)),
        mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.dict(vocabulary.SLICE_LOGITS, meta=vocabulary.SLICE_LOGITS["cuda"]),
    ):
        yield


def _config(model, limits):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | model))
        spec = read_spec(Path(folder))
    # The device's name only chooses the kernels, which are given, and the group, which is solo.
    return RunnerConfig(
        Source(folder), spec, "cpu", "bfloat16", dummy_weights=True,
        kv_cache_memory_bytes=1 << 30, num_token_ids=3990, unused_token_ids=(9,), **limits,
    )  # fmt: skip


def _serve(engine, config):
    draw, most = random.Random(0), config.max_model_len - 4

    def request(length, sampling):
        return Request(draw.choices(range(3990), k=min(length, most)), sampling, 4)

    for length in 1, 2, 3, 17, 70, 100, 300, 1100, most:
        engine.generate([request(length, Sampling())])
    engine.generate(request(draw.randint(1, 90), DEMANDING) for _ in range(5))
    engine.generate(request(3, Sampling()) for _ in range(config.max_num_seqs))
    engine.reset(speculation=Speculation())
    engine.generate([Request([1] * 9, Sampling(), 12)])
    assert engine.scheduler.counters.accepted_draft_tokens


def variants_compiled_while_serving(model, limits):
    """The kernels that the runner's own warm-up missed. Raises for a host sync in any step."""
    card, config = CARDS["H100"], _config(model, limits)
    transfers = Transfers()
    with _meta_as_cuda():
        with intercept(card, build=False) as warm:
            kernels = GpuKernels(torch.bfloat16, "meta", card)
            # A dispatch mode holds only on the thread that entered it.
            engine = LocalEngine(config, kernels=kernels, thread_context=transfers)
        transfers.may_block = False
        with engine, intercept(card, build=False) as served:
            _serve(engine, config)
    assert served.variants
    return sorted(name for name, _ in served.variants - warm.variants)
