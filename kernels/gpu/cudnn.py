# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""A prompt's later chunks by cuDNN, which takes K and V only as plain tensors.

The chunk attends to its own keys, and then to its context a span at a time, so the copies do not
grow with the context. Results are merged by their log-sum-exps. cuDNN builds a plan for each pair
of lengths that it meets, so queries are padded and spans are powers of two.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shardwell.core.torch_private import cudnn_attention, flash_attention
from shardwell.kernels.cache import KvCache
from shardwell.kernels.gpu.card import ceil_div, power_of_two
from shardwell.kernels.shapes import BLOCK_SIZE

#: Fewer keys go to FlashAttention, which needs no plan. Padding them would take a mask.
SHORTEST_SPAN = 2048
_BLOCK = 2048


@triton.jit(do_not_specialize=["tokens"])
def _blend(out, part, shares, tokens, width, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Move each head of ``out`` towards ``part``, by its entry in ``shares[heads, tokens]``."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = token * width + columns, columns < width
    share = tl.load(shares + columns // DIM * tokens + token, inside)
    old = tl.load(out + at, inside).to(tl.float32)
    new = tl.load(part + at, inside).to(tl.float32)
    tl.store(out + at, old + (new - old) * share, inside)


def padded(x: Tensor) -> Tensor:
    """To one of four lengths in each octave, with zeros that no real token sees."""
    padding = -len(x) % max(power_of_two(len(x)) // 8, 1)
    return F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x


def gather(pages: Tensor, blocks: Tensor, begin: int, end: int) -> Tensor:
    """A copy of a sequence's keys or values at these positions: ``[tokens, heads, features]``."""
    own = pages.index_select(0, blocks[begin // BLOCK_SIZE : ceil_div(end, BLOCK_SIZE)])
    return own.flatten(0, 1)[begin % BLOCK_SIZE :][: end - begin]


def by_head(x: Tensor) -> Tensor:
    """A view with the dimensions of torch's attention."""
    return x[None].transpose(1, 2)


def _spans(context: int, longest: int) -> Iterator[tuple[int, int]]:
    begin = 0
    while rest := context - begin:
        size = rest if rest < SHORTEST_SPAN else min(power_of_two(rest + 1) // 2, longest)
        yield begin, begin + size
        begin += size


def attend(
    out: Tensor, query: Tensor, cache: KvCache, blocks: Tensor, length: int, scale: float
) -> None:
    """For ``[tokens, heads, features]`` queries, the last of a sequence of ``length``."""
    (tokens, heads, dim), queries = query.shape, by_head(padded(query))

    def over(begin: int, end: int) -> tuple[Tensor, Tensor]:
        """The result, and each head's and token's log-sum-exp."""
        k, v = (gather(pages, blocks, begin, end) for pages in (cache.keys, cache.values))
        if causal := end == length:
            k, v = padded(k), padded(v)
        if causal or end - begin >= SHORTEST_SPAN:
            result, sums = cudnn_attention(queries, by_head(k), by_head(v), causal, scale)
        else:
            result, sums = flash_attention(queries, by_head(k), by_head(v), scale)
        return result[0, :, :tokens].transpose(0, 1).flatten(1), sums[0, :, :tokens]

    part, sums = over(length - tokens, length)
    out.copy_(part)
    # A span's copies then take no more room than the chunk's own did with their padding.
    for begin, end in _spans(length - tokens, max(power_of_two(tokens), SHORTEST_SPAN)):
        del part  # or the next would lie beside it
        part, more = over(begin, end)
        shares = (more - sums).sigmoid_().contiguous()
        grid = tokens, ceil_div(heads * dim, _BLOCK)
        _blend[grid](out, part.contiguous(), shares, tokens, heads * dim, dim, _BLOCK)
        sums = torch.logaddexp(sums, more)
