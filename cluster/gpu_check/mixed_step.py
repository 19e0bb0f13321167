"""A step of decodes and a prompt chunk, given straight to a runner so that it can be repeated."""

import random

from shardwell.core.protocol import NewRequest, Sampling, Step
from shardwell.workers.cache import blocks_for
from shardwell.workers.runner import Runner

_IDS = range(256)


def mixed_step(runner: Runner, decodes: int, context: int, chunk: int, sampling: Sampling) -> Step:
    """Caches ``context`` tokens for each decode, in the first slots and blocks, whoever has them.

    The model must have full attention in every layer. With ``chunk`` 0 there are only decodes.
    """
    draw = random.Random(0)
    slots = list(range(decodes + bool(chunk)))
    starts = [context if slot < decodes else 0 for slot in slots]
    counts = [1 if slot < decodes else chunk for slot in slots]
    first = 1  # after the padding block
    for slot, start, count in zip(slots, starts, counts, strict=True):
        blocks = list(range(first, first + blocks_for(start + count)))
        first += len(blocks)
        step = Step(0, [slot], [0], [start], draw.choices(_IDS, k=start))
        step = step if start else Step(0, [], [], [], [])
        step.new_requests = [NewRequest(slot, sampling, 0, [])]
        step.new_blocks = [(slot, 0, blocks)]
        runner.launch(step).result()
    return Step(0, slots, starts, counts, draw.choices(_IDS, k=sum(counts)))
