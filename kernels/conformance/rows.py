"""Checks of the kernels that treat each row by itself, sampling among them."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor

from shardwell.kernels.arguments import NormGroups, SamplingRows
from shardwell.kernels.conformance.trial import Check, Trial
from shardwell.kernels.shapes import Activation
from shardwell.kernels.weights import DenseWeight

Setting = tuple[float, int, float, float]  # temperature, top-k, top-p, min-p
Span = tuple[int, int, int, int]  # a row of ``NormGroups.spans``

# Hot rows spread their mass widely, so that a wrong threshold changes the draw.
_SETTINGS: list[Setting] = [
    (5.0, 40, 0.3, 0.0),
    (0.0, 5, 0.5, 0.1),
    (1.0, 0, 1.0, 0.0),
    (9.0, 3, 1.0, 0.0),
    (4.0, 0, 0.02, 0.0),
    (2.0, 0, 1.0, 0.4),
    (0.7, 10**7, 0.9, 0.01),
    (1e-6, 1, 1e-9, 1.0),
]


def embed(trial: Trial, width: int, scales: Sequence[float]) -> None:
    table = DenseWeight(trial.normal(37, width))
    ids = trial.indices([100, 136, 99, 137, 0, 118])
    for scale in scales:
        back_ends = trial.kernels, trial.reference
        actual, expected = (k.embed(ids, k.pack(table), 100, scale) for k in back_ends)
        trial.equal(actual, expected)


def norms(trial: Trial, rows: int, width: int, float32: bool = False) -> None:
    x, weight = trial.activations(rows, width), trial.gains(width, float32)
    x[0, 1] = 14_000  # its square is far beyond float16
    x[1] *= 1e-3  # so that eps matters
    trial.close(trial.kernels.rms_norm(x, weight, 1e-5), trial.reference.rms_norm(x, weight, 1e-5))
    residual = trial.activations(rows, width)
    summed = residual.clone()
    expected = trial.reference.add_rms_norm(x, summed, weight, 1e-5)
    trial.close(trial.kernels.add_rms_norm(x, residual, weight, 1e-5), expected)
    trial.equal(residual, summed)


def group_norm(
    trial: Trial, rows: int, width: int, spans: Sequence[Span], float32: bool = False
) -> None:
    gain = trial.gains(max(end for _, _, end, _ in spans), float32)
    groups = NormGroups(trial.indices(torch.tensor(spans)), gain, 1e-5)
    x = trial.activations(rows, width)
    x[0, 0] = 14_000  # its square is far beyond float16
    x[1] *= 1e-3  # so that eps matters
    squares = trial.reference.sum_squares(x, groups)
    trial.close(trial.kernels.sum_squares(x, groups)[..., None], squares[..., None])
    squares += x[:, -1:].float().square()  # other ranks' shares
    actual, expected = x.clone(), x.clone()
    trial.kernels.normalize_groups(actual, squares, groups)
    trial.reference.normalize_groups(expected, squares, groups)
    trial.close(actual, expected)
    trial.equal(actual[:, len(gain) :], x[:, len(gain) :])


def scaled_add(trial: Trial, rows: int, width: int) -> None:
    total, x = trial.activations(rows, width), trial.activations(rows, width)
    expected = (0.6 * total.float() - 1.5 * x.float()).to(x.dtype)
    trial.kernels.scaled_add(total, x, 0.6, -1.5)
    trial.close(total, expected)


def copy_rows(trial: Trial, rows: int, width: int) -> None:
    ids = trial.indices(torch.arange(rows) % 3 - 1)
    for dtype in dict.fromkeys([trial.kernels.activation_dtype, torch.float32]):
        y, x = (trial.activations(rows, width).to(dtype) for _ in "yx")
        expected = y.clone()
        expected[1::3], x[0] = x[1::3], torch.nan
        trial.kernels.copy_rows(y, x, ids, 0)
        trial.equal(y, expected)


def act_and_mul(trial: Trial, rows: int, width: int, activation: Activation) -> None:
    x = trial.activations(rows, width if activation == "relu2" else 2 * width, scale=3)
    x[0, 0], x[0, 1] = -500, 200 if activation == "relu2" else 500
    x[1] /= 3  # where the activations differ most
    expected = trial.reference.act_and_mul(x, activation)
    trial.close(trial.kernels.act_and_mul(x, activation), expected)
    x[0, 0] = x[1, -1] = torch.nan  # which a clamp must not hide
    trial.equal(trial.kernels.act_and_mul(x[:2], activation).isnan().any(1), x[:2].isnan().any(1))


def sigmoid_gate(trial: Trial, rows: int, width: int, gate_width: int) -> None:
    x, gate = trial.activations(rows, width), trial.activations(rows, gate_width, scale=3)
    gate[0, 0], gate[1, -1] = -500, 500
    trial.close(trial.kernels.sigmoid_gate(x, gate), trial.reference.sigmoid_gate(x, gate))
    into = trial.activations(rows, width)
    expected = trial.reference.sigmoid_gate(x, gate, into.clone())
    trial.close(trial.kernels.sigmoid_gate(x, gate, into), expected)
    trial.close(into, expected)


def finite_rows(trial: Trial, width: int) -> None:
    for x in trial.activations(5, width), trial.normal(5, width).to(trial.kernels.device):
        x[0, 0], x[2, -1], x[3, width // 2] = torch.nan, torch.inf, -torch.inf
        x[4] = torch.finfo(x.dtype).max
        trial.equal(trial.kernels.finite_rows(x), trial.indices([0, 1, 0, 0, 1]))


def best_tokens(trial: Trial, width: int) -> None:
    logits = trial.normal(7, width + 3).to(trial.kernels.device)
    logits[0, width:] = torch.nan  # beyond the width
    logits[1, [7, min(519, width - 2), width - 1]] = 50
    logits[2, width - 1], logits[3, 0], logits[4, 9] = torch.nan, torch.inf, -torch.inf
    logits[5] -= 100
    logits[6, width - 1 :] = 60
    for columns in width, 1:
        expected = trial.reference.best_tokens(logits, columns, 70_001)
        trial.equal(trial.kernels.best_tokens(logits, columns, 70_001), expected)


def _sampling_rows(trial: Trial, settings: list[Setting]) -> SamplingRows:
    device = trial.kernels.device
    temperature, top_k, top_p, min_p = torch.tensor(settings, device=device).T.contiguous()
    keys = trial.integers(2**62, len(settings), dtype=torch.int64) * 4 + 1  # negative ones too
    in_use = any(t and k for t, k, _, _ in settings), any(t and p < 1 for t, _, p, _ in settings)
    return SamplingRows(temperature, top_k.int(), top_p, min_p, keys.to(device), *in_use)


def _same_draws(trial: Trial, logits: Tensor, settings: list[Setting]) -> None:
    logits, rows = logits.to(trial.kernels.device), _sampling_rows(trial, settings)
    trial.equal(trial.kernels.sample(logits, rows), trial.reference.sample(logits, rows))


def sample(trial: Trial, rows: int, width: int) -> None:
    logits = trial.normal(rows, width) * 3
    logits[:, ::7] = -torch.inf
    _same_draws(trial, logits, list(islice(cycle(_SETTINGS), rows)))


def _sample_fewer_filters(trial: Trial, width: int) -> None:
    """Batches that need one search or none. A greedy row's filters do not count."""
    for setting in (0.9, 0, 1.0, 0.0), (5.0, 3, 1.0, 0.0), (5.0, 0, 0.05, 0.0):
        _same_draws(trial, trial.normal(2, width) * 3, [setting, (0.0, 5, 0.5, 0.0)])


def _sample_ties(trial: Trial, repeats: int) -> None:
    """Four tokens tie at the boundary, and a fifth falls short by one unit in the last place."""
    logits = torch.full((2 * repeats, 100), -torch.inf)
    logits[:, 3], logits[:, 10:90:20], logits[:, 40:48] = 0, -1, -1 - 2**-23
    _same_draws(trial, logits, [(50.0, 2, 1.0, 0.0), (50.0, 0, 0.2, 0.0)] * repeats)


def _sample_broken(trial: Trial, width: int) -> None:
    logits = trial.normal(4, width).to(trial.kernels.device)
    logits[0], logits[1], logits[2, 5] = torch.nan, torch.nan, torch.inf
    rows = _sampling_rows(trial, _SETTINGS[:3] + _SETTINGS[2:3])
    tokens = trial.kernels.sample(logits, rows)
    trial.equal(tokens, tokens.clamp(0, width - 1))
    trial.equal(tokens[3:], trial.reference.sample(logits, rows)[3:])


def checks(tiny: bool) -> dict[str, Check]:
    rows, hidden, vocabulary = (3, 1100, 4201) if tiny else (300, 5120, 151_665)
    # A whole group, one that other ranks have alone, and one that began on an earlier rank.
    spans = [(0, 0, 1030, 1030), (1030, 1030, 1030, 7), (1030, 1041, hidden - 9, hidden)]
    activate = partial(act_and_mul, rows=rows, width=hidden + 3)
    return {
        "embed": partial(embed, width=hidden, scales=(1.0, hidden**0.5)),
        "norms": partial(norms, rows=rows, width=hidden),
        "norms, narrow": partial(norms, rows=rows, width=24),
        "norms, float32 weights": partial(norms, rows=rows, width=hidden, float32=True),
        "group_norm": partial(group_norm, rows=rows, width=hidden, spans=spans),
        "scaled_add": partial(scaled_add, rows=rows, width=hidden),
        "copy_rows": partial(copy_rows, rows=rows, width=hidden),
        "silu_mul": partial(activate, activation="silu"),
        "gelu_mul": partial(activate, activation="gelu_tanh"),
        "relu2": partial(activate, activation="relu2"),
        "clamped_swiglu": partial(activate, activation="clamped_swiglu"),
        "sigmoid_gate": partial(sigmoid_gate, rows=rows, width=hidden, gate_width=hidden),
        "sigmoid_gate, one column": partial(sigmoid_gate, rows=rows, width=hidden, gate_width=1),
        "finite_rows": partial(finite_rows, width=vocabulary),
        "best_tokens": partial(best_tokens, width=vocabulary),
        "sample": partial(sample, rows=8 if tiny else 64, width=301 if tiny else vocabulary),
        "sample, one row": partial(sample, rows=1, width=vocabulary),
        "sample, fewer filters": partial(_sample_fewer_filters, width=301 if tiny else vocabulary),
        "sample, ties": partial(_sample_ties, repeats=3 if tiny else 100),
        "sample, NaN": partial(_sample_broken, width=301 if tiny else vocabulary),
    }
