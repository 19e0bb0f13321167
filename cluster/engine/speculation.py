"""How many tokens to draft: as many as give the most tokens for a step's time. Pure."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Literal, NamedTuple

from shardwell.workers.cache import StateCache
from shardwell.workers.config import RunnerConfig
from shardwell.workers.models.parts import LayerSpec
from shardwell.workers.spec import ELEMENT_BYTES, ModelSpec

#: Tokens whose arithmetic takes as long as reading 16-bit weights, on usual hardware.
_BALANCE_TOKENS = {"cpu": 8, "cuda": 160}
#: A recurrent layer keeps its inputs until the drafts are verified. So many layers' inputs take
#: as much memory as a token of a prompt does.
_LAYERS_PER_TOKEN = 4
_LEAST_STEP_TOKENS = 64
_LEAST_GAIN = 1.03  # for which drafting is worth starting
_OVERHEAD = 0.02  # of a step, for having drafts at all

#: What is assumed of a request before its own drafts tell, and how many drafts that weighs.
_PRIOR_RATE, _PRIOR_WEIGHT = 0.7, 2
_MEMORY = 0.97  # of its record, from step to step

#: Steps between two comparisons with and without drafts: before the first, and after it.
_FIRST_INTERVAL, _INTERVAL = 4, 96
_SAMPLES = 5
_LEAST_CORRECTION = 0.5


@dataclass(frozen=True)
class Speculation:
    max_drafts: int = 8
    min_match: int = 3  # of prompt lookup
    max_match: int = 6
    method: Literal["ngram", "draft_model", "mtp"] = "ngram"
    #: How many tokens' arithmetic takes as long as reading the weights.
    balance_tokens: float = math.inf
    draft_share: float = 0.0  # the weights that drafting a token reads, over those of a step
    recurrent_layers: int = 0

    @classmethod
    def of(
        cls, runner: RunnerConfig, max_drafts: int, min_match: int, max_match: int
    ) -> "Speculation":
        """With the method that the runner has weights for."""
        spec, balance = runner.spec, _BALANCE_TOKENS[runner.device]
        if spec.quantization and runner.device == "cuda":
            balance = balance * spec.quantization.packed_bits // 16
        layout, read = runner.cache_layout(1), 0
        if runner.draft:
            own = runner.draft_model.spec if runner.draft_model else spec
            read = _bits_read(own, runner.draft.layers, runner.dtype)
        states = sum(isinstance(layout.groups[at.group], StateCache) for at in layout.homes if at)
        return cls(
            max_drafts,
            min_match,
            max_match,
            method="mtp" if runner.mtp else "draft_model" if runner.draft else "ngram",
            balance_tokens=balance,
            draft_share=read / _bits_read(spec, spec.layers, runner.dtype),
            recurrent_layers=states,
        )

    def step_tokens(self, budget: int) -> int:
        """The most in a step with drafts."""
        fitting = budget * _LAYERS_PER_TOKEN // max(self.recurrent_layers, 1)
        return min(budget, max(fitting, _LEAST_STEP_TOKENS))


def _bits_read(spec: ModelSpec, layers: Sequence[LayerSpec], dtype: str) -> int:
    """By one token, in these layers of a model and in its output head."""
    (whole,), bits, count = spec.shards(1), 8 * ELEMENT_BYTES[dtype], 0
    for layer in layers:
        chosen = layer.experts.router.routing.top_k if layer.experts else 1
        count += sum(
            p.outputs * p.inputs * min(p.copies, chosen) for p in layer.projections("", whole)
        )
    packed = spec.quantization.packed_bits if spec.quantization else bits
    return count * packed + spec.vocab_size * spec.hidden_size * bits


class Acceptance:
    """One request's chance that a draft is right, given that those before it were."""

    def __init__(self) -> None:
        self._right = self._judged = 0.0

    @property
    def rate(self) -> float:
        return (self._right + _PRIOR_RATE * _PRIOR_WEIGHT) / (self._judged + _PRIOR_WEIGHT)

    def record(self, proposed: int, accepted: int) -> None:
        self._right += accepted
        self._judged += min(accepted + 1, proposed)

    def fade(self) -> None:
        """Once a step, so that a request that has stopped drafting tries again."""
        self._right *= _MEMORY
        self._judged *= _MEMORY


class _Timed(NamedTuple):
    rows: int
    extra: float  # by the roofline; 0 without drafts
    seconds: float


class DraftLength:
    """A roofline says what drafts add to a step, and timings correct it for each load.

    The roofline knows nothing of experts, long contexts, all-reduces or launches. So now and then
    a step does the opposite of the one before, and the two are compared.
    """

    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._corrections = defaultdict[int, deque[float]](lambda: deque([1.0], _SAMPLES))
        self._last = _Timed(0, 0, 0)
        self._uncompared = 0  # steps

    def choose(self, rows: int, drafting: int, rate: float) -> int:
        """For a step of ``rows`` decodes, of which ``drafting`` can draft and have this rate."""
        samples = self._corrections[rows.bit_length()]
        correction = median_low(samples)
        interval = _INTERVAL if len(samples) > 1 else _FIRST_INTERVAL
        if self._uncompared >= interval and self._last.rows == rows:
            if self._last.extra:
                return 0
            correction = min(correction, 1)
        best, best_gain, tokens = 0, _LEAST_GAIN, float(rows)
        for length in range(1, self._speculation.max_drafts + 1):
            tokens += drafting * rate**length
            gain = tokens / rows / (1 + correction * self._extra(rows, drafting * length, length))
            if gain > best_gain:
                best, best_gain = length, gain
        return best

    def observe(self, rows: int, drafts: list[int], seconds: float) -> None:
        """A step of decodes alone. ``drafts`` has the length of each row's that had any."""
        extra = self._extra(rows, sum(drafts), max(drafts)) if drafts else 0
        last, self._last = self._last, _Timed(rows, extra, seconds)
        self._uncompared += 1
        plain, drafted = sorted([last, self._last])
        if last.rows == rows and drafted.extra and not plain.extra and plain.seconds:
            measured = (drafted.seconds / plain.seconds - 1) / drafted.extra
            self._corrections[rows.bit_length()].append(max(measured, _LEAST_CORRECTION))
            self._uncompared = 0

    def _extra(self, rows: int, drafts: int, longest: int) -> float:
        """In plain steps."""
        balance, share = self._speculation.balance_tokens, self._speculation.draft_share
        verifying = math.hypot(1, (rows + drafts) / balance) / math.hypot(1, rows / balance)
        return verifying - 1 + longest * share + _OVERHEAD
