"""Each candidate that the card offers: against the reference, and timed against the usual kernel.

The shapes are Llama-3.1-8B's, and Qwen3-30B-A3B's for experts.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

import torch

from shardwell.cluster.gpu_check.findings import Finding
from shardwell.cluster.gpu_check.rig import Cases, Rig
from shardwell.kernels import conformance
from shardwell.kernels.candidates import Candidate, Method
from shardwell.kernels.conformance import contests
from shardwell.kernels.conformance.attention import Scene
from shardwell.kernels.conformance.matmul import Layout
from shardwell.kernels.conformance.model import ExpertShapes, MatrixShape, ModelShapes
from shardwell.kernels.conformance.routing import RouterShape
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.shapes import HeadLayout, Routing

_DENSE = Layout("dense")
_FP8 = {"by row": Layout("fp8"), "by block": Layout("fp8", 128, block_rows=128)}
_SLACK = 2  # experts chain two matmuls, and in a contest both sides round


def cases(rig: Rig) -> Cases:
    if rig.device == "cpu":
        return {"candidates": lambda: Finding(status="skipped", detail="They need a GPU.")}
    from shardwell.kernels.gpu import Card

    card, found = Card.of(torch.device("cuda")), Cases()
    for method in get_args(Method):
        if not card.offers(method, getattr(torch, rig.dtype)):
            continue
        for name in contests.CASES[method]:
            found[f"{method}: {name}"] = partial(_conform, rig, method, name)
        for label, layout in (_FP8 if method == "scaled_mm" else {"": _DENSE}).items():
            if contests.entrants(shapes := _shapes(rig, layout), method):
                found[f"{method}: times {label}".strip()] = partial(
                    _time, rig, method, shapes, label
                )
    return found


def _conform(rig: Rig, method: Method, name: str) -> None:
    from shardwell.kernels.gpu import Card, GpuKernels

    card = replace(Card.of(torch.device("cuda")), preferred=frozenset([Candidate(method)]))
    kernels = GpuKernels(getattr(torch, rig.dtype), card=card)
    conformance.cases(rig.tiny)[name](kernels, _SLACK if "experts" in name else 1)


def _time(rig: Rig, method: Method, shapes: ModelShapes, label: str) -> Iterator[Finding]:
    from shardwell.kernels.gpu import GpuKernels

    trial = Trial(GpuKernels(getattr(torch, rig.dtype)), _SLACK)
    for name, times in contests.hold(trial, shapes, method).items():
        detail = f"{'it wins' if times.won else 'it loses'}: {times}"
        gain = times.usual_s / times.candidate_s
        yield Finding(
            f"{name} {label}".strip(), detail=detail, value=gain, unit="x the usual speed"
        )


def _shapes(rig: Rig, layout: Layout) -> ModelShapes:
    sides = [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336)]
    heads, tokens, (count, top_k, hidden, width) = (
        HeadLayout(32, 8, 128, 4),
        8192,
        (128, 8, 2048, 768),
    )
    if rig.tiny:
        sides, heads, tokens = [(128, 256)], HeadLayout(2, 1, 16, 2), 4
        count, top_k, hidden, width = 3, 2, 32, 16
    gate_up, down = MatrixShape(_DENSE, 2 * width, hidden), MatrixShape(_DENSE, hidden, width)
    matrices = tuple(MatrixShape(layout, *each) for each in sides)
    return ModelShapes(
        hidden=hidden,
        vocabulary=matrices[0].outputs,
        max_tokens=tokens,
        max_length=4 * tokens,
        embedding_scale=1,
        head=matrices[0],
        matrices=matrices,
        attention=(Scene(heads, ()),),
        states=(),
        experts=(ExpertShapes(RouterShape(count, Routing(top_k)), gate_up, down),),
        mlps=(),
        norms=(),
        group_norms=(),
        gate_widths=(),
    )
