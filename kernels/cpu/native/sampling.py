"""Draws tokens as ``kernels.reference.sampling`` defines it, in time linear in the vocabulary."""

import math
from typing import Any

from numba import float32

from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.pointers import (
    Floats,
    Ints,
    Longs,
    address,
    as_doubles,
    as_floats,
    as_ints,
)
from shardwell.kernels.cpu.native.rows import argmax, is_finite
from shardwell.kernels.cpu.native.tiles import LANES, LOG2_E, exp2, load_some, store
from shardwell.kernels.cpu.target import HISTOGRAM_BINS

_DIGIT_BITS = HISTOGRAM_BINS.bit_length() - 1
_GAMMA, _MIX_1, _MIX_2 = (
    value - (1 << 64) for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@kernel
def best_tokens(
    row: int, thread: int, out: Floats, logits: Floats, stride: int, width: int, first_id: int
) -> None:
    logits += row * stride
    finite = is_finite(logits, width)
    column = argmax(logits, width) if finite else 0
    out[2 * row] = logits[column] if finite else math.nan
    out[2 * row + 1] = first_id + column


@inline
def _uniform(key: int, token: int) -> float:
    z = key + (token + 1) * _GAMMA
    z = (z ^ (z >> 30 & (1 << 34) - 1)) * _MIX_1
    z = (z ^ (z >> 27 & (1 << 37) - 1)) * _MIX_2
    return ((z >> 41 & (1 << 23) - 1) + 0.5) / (1 << 23)


@native
def _threshold(
    scores: Floats, masses: Floats, count: int, goal: float, spare: Ints, histogram: Any
) -> Any:
    """The score at which a sum of ``masses`` (or of ones), from the best down, reaches ``goal``.

    A radix select. No score is positive, so their bits, less the sign, rise as they fall.
    """
    bits = as_ints(scores)
    for i in range(count):
        spare[i] = i
    for shift in range(2 * _DIGIT_BITS, -1, -_DIGIT_BITS):
        for digit in range(HISTOGRAM_BINS):
            histogram[digit] = 0.0
        last = 0  # where to stop if rounding leaves the sum just short
        for i in range(count):
            digit = (bits[spare[i]] & 0x7FFFFFFF) >> shift & HISTOGRAM_BINS - 1
            histogram[digit] += masses[spare[i]] if address(masses) else 1.0
            last = max(last, digit)
        digit = 0
        while digit < last and (histogram[digit] < goal or histogram[digit] == 0.0):
            goal -= histogram[digit]
            digit += 1
        kept = 0
        for i in range(count):
            index = spare[i]
            spare[kept] = index
            kept += (bits[index] & 0x7FFFFFFF) >> shift & HISTOGRAM_BINS - 1 == digit
        count = kept
    return scores[spare[0]]


@native
def _keep(tokens: Ints, scores: Floats, masses: Floats, count: int, floor: Any) -> int:
    kept = 0
    for i in range(count):
        score = scores[i]
        tokens[kept], scores[kept], masses[kept] = tokens[i], score, masses[i]
        kept += score >= floor
    return kept


@native
def _draw(tokens: Ints, scores: Floats, masses: Floats, count: int, key: int) -> int:
    best, winner, bar = -math.inf, tokens[0], 0.0
    for i in range(count):
        uniform = _uniform(key, tokens[i])
        # The noise is below -log(1 - uniform), which rules out nearly all without a logarithm.
        if masses[i] >= (1.0 - uniform) * bar:
            noisy = scores[i] - math.log(-math.log(float32(uniform)))
            if noisy > best:
                best, winner, bar = noisy, tokens[i], 0.999 * math.exp(noisy)
    return int(winner)


@kernel
def sample(
    row: int,
    thread: int,
    out: Ints,
    logits: Floats,
    stride: int,
    width: int,
    temperature: Floats,
    top_k: Ints,
    top_p: Floats,
    min_p: Floats,
    keys: Longs,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    logits += row * stride
    out[row] = argmax(logits, width)
    largest = logits[out[row]]
    if not (temperature[row] > 0.0 and -math.inf < largest < math.inf):
        return
    histogram = as_doubles(scratch + thread * scratch_stride)
    scores = as_floats(histogram + HISTOGRAM_BINS)
    masses = scores + width
    tokens = as_ints(masses + width)
    spare = tokens + width
    for i in range(0, width, LANES):
        score = (load_some(logits + i, width - i, 0.0) - largest) / temperature[row]
        store(scores + i, 0, score, width - i)
        store(masses + i, 0, exp2(score * LOG2_E), width - i)
    for i in range(width):
        tokens[i] = i

    count = _keep(tokens, scores, masses, width, float32(-math.inf))  # drops NaN
    if 0 < top_k[row] < count:
        floor = _threshold(scores, as_floats(0), count, float(top_k[row]), spare, histogram)
        count = _keep(tokens, scores, masses, count, floor)
    if top_p[row] < 1.0:
        total = 0.0
        for i in range(count):
            total += masses[i]
        floor = _threshold(scores, masses, count, top_p[row] * total, spare, histogram)
        count = _keep(tokens, scores, masses, count, floor)
    if 0.0 < min_p[row] <= 1.0:
        count = _keep(tokens, scores, masses, count, math.log(min_p[row]))
    out[row] = _draw(tokens, scores, masses, count, keys[row])
