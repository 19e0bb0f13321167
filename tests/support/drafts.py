"""Checkpoints that draft, and what transformers says that their drafts' logits should be."""

import functools
import itertools
import shutil
from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from shardwell.cluster.engine.speculation import DraftLength, Speculation
from shardwell.workers.checkpoint.source import Source
from shardwell.workers.config import DraftModel
from shardwell.workers.runner.drafters import Drafter
from shardwell.workers.runner.sampler import Sampler
from shardwell.workers.spec import read_spec
from tests.support.checkpoints import _randomize, reference_model, scratch_folder, tiny_checkpoint
from tests.support.engines import TOLERANCE, hf_logits

#: From the names in transformers' ``MtpLayer`` to those in published checkpoints.
_DEEPSEEK_NAMES = {"mtp_block.": "{}", "post_norm": "{}shared_head.norm", "": "{}"}
_QWEN_NAMES = {
    "mtp_block": "mtp.layers.0",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
}


class SmallModel:
    """A draft model, which is narrower than the tiny ones and has a window and fewer ids."""

    def __init__(self, folder=None):
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 1, "vocab_size": 296}
        folder = folder or tiny_checkpoint("mistral", seed=5, sliding_window=12, **sizes)
        self.draft, self._folder = DraftModel(Source(str(folder)), read_spec(folder)), folder

    @functools.cached_property
    def _model(self):
        return reference_model(self._folder)

    def logits(self, tokens, drafts):
        return hf_logits(self._model, tokens + drafts)[-1]


class Head:
    """A family's tiny checkpoint with an MTP head added, in ``folder``."""

    def __init__(self, family, **config):
        from transformers.modeling_layers import MtpLayer

        qwen = family.startswith("qwen")
        plain = tiny_checkpoint(
            family, **config, **({} if qwen else {"num_nextn_predict_layers": 1})
        )
        self._model = model = reference_model(plain)
        layers = model.model.layers
        index = max(at for at, layer in enumerate(layers) if hasattr(layer, "self_attn"))
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(1)
            self._head = MtpLayer(model.config, type(layers[0]), type(model.model.norm), index)
            _randomize(self._head.eval())
        names, prefix = _QWEN_NAMES if qwen else _DEEPSEEK_NAMES, f"model.layers.{len(layers)}."
        self.folder = shutil.copytree(plain, scratch_folder("mtp") / "model")
        tensors = load_file(plain / "model.safetensors")
        for name, tensor in self._head.state_dict().items():
            start = next(filter(name.startswith, names))
            tensors[names[start].format(prefix) + name.removeprefix(start)] = tensor.contiguous()
        if not qwen:
            for copy in "embed_tokens", "shared_head.head":
                tensors[f"{prefix}{copy}.weight"] = model.lm_head.weight.detach().clone()
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        self.draft = read_spec(self.folder).mtp

    @torch.no_grad()
    def logits(self, tokens, drafts):
        base = self._model.model
        hidden = base(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(drafts) + 1):
            embedded = base.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
            positions = torch.arange(embedded.shape[1])[None]
            mask = torch.full((1, 1, positions.numel(), positions.numel()), -torch.inf).triu(1)
            by_axis = (
                positions.expand(3, 1, -1)
                if hasattr(base.rotary_emb, "mrope_section")
                else positions
            )
            out = self._head(
                embedded, hidden, base.rotary_emb(embedded, by_axis), mask, positions, None
            )
            hidden = torch.cat([hidden, out[:, -1:]], 1)
        return self._model.lm_head(hidden[0, -1])


def speculation(engine, most=3):
    return Speculation.of(engine.core.config.runner, most, 2, 3)


@contextmanager
def drafting(*lengths):
    """Whatever it gains: steps draft these many tokens, in turn."""
    with (
        mock.patch.object(DraftLength, "choose", side_effect=itertools.cycle(lengths)),
        mock.patch("shardwell.cluster.engine.drafting._SAVED_PER_TOKEN", 1e9),
    ):
        yield


@contextmanager
def recorded_drafts():
    """Of a lone rank: (seed, position, logits, token) for each draft that it makes."""
    records, guess = [], Sampler.guess

    def record(sampler, vocabulary, hidden, draws):
        tokens = guess(sampler, vocabulary, hidden, draws)
        positions = draws.positions - (0 if draws.lags is None else draws.lags.cpu().numpy())
        seeds = sampler.parameters._seeds[draws.slots].tolist()
        logits = vocabulary.logits(hidden, draws.slots).cpu().clone()
        records.append([*zip(seeds, positions.tolist(), logits, tokens.tolist(), strict=True)])
        return tokens

    def new_step(drafter, rows):
        records.append(None)
        return propose(drafter, rows)

    propose = Drafter.propose
    with (
        mock.patch.object(Sampler, "guess", record),
        mock.patch.object(Drafter, "propose", new_step),
    ):
        yield records


def assert_drafts_match(oracle, records, texts):
    """``texts`` has each request's prompt and output, by its seed."""
    checked = 0
    for each in records:
        if each is None:
            drafts = {}
            continue
        for seed, position, logits, token in each:
            before = drafts.setdefault(seed, [])
            if (known := position - len(before)) <= len(texts[seed]):
                expected = oracle.logits(texts[seed][:known], before)
                torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
                checked += 1
            before.append(token)
    assert checked
