"""Which part of a model each rank holds. Pure, and free of torch.

Nothing else divides by the world size: the loader, the layers, the adapters and the memory
planner all read these ranges.
"""

from dataclasses import dataclass
from itertools import pairwise

from shardwell.kernels.shapes import HeadLayout

#: Widths that are multiples of this fill vector registers and tensor-core tiles.
ALIGNMENT = 16


@dataclass(frozen=True)
class Dimensions:
    """The sizes that are split across ranks."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int  # 0 if every layer has experts
    vocab_size: int
    expert_width: int = 0
    quant_group: int = 0  # input columns that share a quantisation scale

    @property
    def max_ranks(self) -> int:
        """The largest group in which every rank still has a part of every matrix."""
        sizes = (self.num_heads, self.mlp_width, self.expert_width, self.vocab_size)
        return min(size for size in sizes if size)


@dataclass(frozen=True)
class Shard:
    rank: int
    heads: range
    kv_heads: range  # overlaps a neighbour's where their query heads share one
    mlp: range
    vocab: range
    layout: HeadLayout
    expert: range = range(0)  # this rank's columns of every expert

    @property
    def query_features(self) -> range:
        size = self.layout.head_dim
        return range(self.heads.start * size, self.heads.stop * size)

    @property
    def kv_features(self) -> range:
        size = self.layout.head_dim
        return range(self.kv_heads.start * size, self.kv_heads.stop * size)


def plan_shards(dimensions: Dimensions, world_size: int) -> tuple[Shard, ...]:
    """Split every dimension into ``world_size`` consecutive ranges, as evenly as it allows."""
    if not 1 <= world_size <= dimensions.max_ranks:
        raise ValueError(f"cannot split {dimensions} across {world_size} ranks")
    mlp = _split(dimensions.mlp_width, world_size, dimensions.quant_group)
    expert = _split(dimensions.expert_width, world_size, dimensions.quant_group)
    vocab = _split(dimensions.vocab_size, world_size)
    group = dimensions.num_heads // dimensions.num_kv_heads
    # Rounding up here and down in _split gives the spare heads and the spare columns to different
    # ranks. Either way a cut falls between two KV heads wherever the exact share does.
    cuts = [-(-rank * dimensions.num_heads // world_size) for rank in range(world_size + 1)]
    shards = []
    for rank, (start, stop) in enumerate(pairwise(cuts)):
        heads = range(start, stop)
        kv_heads = range(start // group, (stop - 1) // group + 1)
        layout = HeadLayout(len(heads), len(kv_heads), dimensions.head_dim, group, start % group)
        shards.append(Shard(rank, heads, kv_heads, mlp[rank], vocab[rank], layout, expert[rank]))
    return tuple(shards)


def _split(size: int, parts: int, group: int = 0) -> list[range]:
    """Cut at multiples of ``group``, or of a finer unit if some part would be left empty."""
    unit = next((unit for unit in (group, ALIGNMENT) if unit and -(-size // unit) >= parts), 1)
    units = -(-size // unit)
    cuts = [min(size, part * units // parts * unit) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts)]
