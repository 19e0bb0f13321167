"""The memory model: what one rank holds on its device. Free of torch.

``plan`` and the placement of ranks go by it. A GPU worker sets aside the same amounts, and more
only where it measures more, so the cache that it ends up with is the one that was planned.
"""

from dataclasses import dataclass

from shardwell.core.errors import ConfigError
from shardwell.kernels.candidates import CUDNN_TOKENS
from shardwell.kernels.shapes import BLOCK_SIZE, LORA_RANK_ALIGNMENT, UNPACKED_ROWS, HeadLayout
from shardwell.parallel.plan import Shard
from shardwell.workers.cache import CacheLayout, blocks_for
from shardwell.workers.checkpoint.slices import EMBEDDING, HEAD
from shardwell.workers.checkpoint.source import WHOLE_MATRICES
from shardwell.workers.config import RunnerConfig
from shardwell.workers.spec import ELEMENT_BYTES

MIB = 1 << 20
GIB = 1 << 30

#: 16 million tokens. A small model on a large card could hold more than is worth keeping track of.
MAX_BLOCKS = 1 << 20
#: Logits that exist at once, whatever the number of rows: 160 MiB on a GPU, 16 MiB on a CPU.
SLICE_LOGITS = {"cuda": 40 << 20, "cpu": 4 << 20}

#: CUDA's context and the libraries' code. An H100's is the largest of the usual cards'.
CONTEXT_BYTES = 640 * MIB
#: Tensors leave holes between them, so a step takes this much more than their sum.
FRAGMENTATION = 1.25
#: torch takes memory from CUDA in multiples of this.
SEGMENT_BYTES = 2 * MIB
#: For tensors too small for the workspace, which torch keeps in segments of their own.
SMALL_TENSOR_BYTES = 64 * MIB

#: The workspace has this much to spare, for adapters that are loaded while it serves.
SPARE_ADAPTER_BYTES = 256 * MIB

#: Cache blocks are gathered in this on their way to or from the host store.
STORE_SCRATCH_BYTES = 32 * MIB

_CUBLAS_BYTES = 80 * MIB  # a workspace for each of two streams
_GRAPH_ROWS = 512  # the most tokens in a captured pass
_GRAPH_BYTES_PER_LAYER = 64 << 10  # the driver's record of a dozen launches
_LATENT_HEADS = 16  # that one program serves from a latent cache
_SAMPLER_COPIES = 7  # of a slice of logits, at the peak of applying penalties on rank 0
_GATHER_COPIES = 3  # on the other ranks


@dataclass(frozen=True)
class RankMemory:
    """In bytes."""

    shard: Shard
    weights: int  # with RoPE tables and adapters
    workspace: int  # for the largest step
    resident: int  # whatever else torch holds: tables, the graphs' pool, rounding
    runtime: int  # outside torch: CUDA's context, NCCL's buffers, the graphs themselves
    kv_cache: int  # for one full-length request, or the fixed size if there is one
    block_bytes: int
    layout: CacheLayout

    @property
    def kv_per_token(self) -> int:
        """In one cache group."""
        return self.block_bytes // BLOCK_SIZE

    @property
    def activations(self) -> int:
        """All that is neither weights nor KV cache."""
        return self.workspace + self.resident + self.runtime

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.kv_cache


def plan_rank(config: RunnerConfig, shard: Shard, world_size: int) -> RankMemory:
    spec, budget = config.spec, config.max_num_batched_tokens
    layout = config.cache_layout(world_size)
    block_bytes = layout.depth * config.page_bytes(shard)
    one_request = layout.request_blocks(config.max_model_len) + 1  # and the padding block
    kv_cache = config.kv_cache_memory_bytes or one_request * block_bytes
    ropes = {each.rope for each in config.joint_spec.attentions}
    rows = (1 + config.rope_when_needed) * config.max_model_len
    tables = rows * 4 * sum(rope.rotary_dim + bool(rope.query_growth) for rope in ropes)
    weights = config.weight_bytes(shard) + tables + _adapter_bytes(config, shard)

    hidden = budget * spec.hidden_size * _element_bytes(config)
    step = max(_pass_bytes(config, shard, budget), 2 * hidden + _sampler_bytes(config, shard))
    slots = config.max_num_seqs + 1
    resident = 4 * slots * len(layout.groups) * blocks_for(config.max_model_len)  # block tables
    if config.device == "cpu":
        return RankMemory(shard, weights, step, resident, 0, kv_cache, block_bytes, layout)

    resident += 4 * slots * spec.vocab_size * (shard.rank == 0)  # the penalties' counts
    resident += _CUBLAS_BYTES + SMALL_TENSOR_BYTES + _rounding_bytes(config)
    resident += STORE_SCRATCH_BYTES * (config.host_store_bytes != 0)
    runtime = CONTEXT_BYTES + (256 + 64 * min(world_size, 8)) * MIB * (world_size > 1)
    if not config.enforce_eager:
        rows, tokens = min(config.max_num_seqs, _GRAPH_ROWS), min(budget, _GRAPH_ROWS)
        whole, piecewise = 5 + rows // 16, 2 + tokens // 64  # buckets
        outputs = (whole * rows + piecewise * tokens) // 2 * spec.hidden_size
        pieces = _pass_bytes(config, shard, tokens, attends=False)
        resident += 2 * max(_pass_bytes(config, shard, rows), pieces)
        resident += outputs * _element_bytes(config)
        runtime += (whole + piecewise) * config.joint_spec.num_layers * _GRAPH_BYTES_PER_LAYER
    workspace = int(step * FRAGMENTATION) + SPARE_ADAPTER_BYTES
    return RankMemory(shard, weights, workspace, resident, runtime, kv_cache, block_bytes, layout)


def adapters_fit(measured: RunnerConfig, wanted: RunnerConfig, world_size: int) -> bool:
    """Whether ranks whose cache was sized beside one set of adapters have room for another.

    While they are swapped, a rank holds both sets, and its workspace is not in use.
    """
    for shard in measured.spec.shards(world_size) if measured.device == "cuda" else ():
        before, after = (_adapter_bytes(config, shard) for config in (measured, wanted))
        workspace = plan_rank(measured, shard, world_size).workspace
        if after - before > SPARE_ADAPTER_BYTES or after > workspace - SPARE_ADAPTER_BYTES:
            return False
    return True


def _element_bytes(config: RunnerConfig) -> int:
    """Of activations, which a CPU keeps in float32."""
    return ELEMENT_BYTES[config.dtype] if config.device == "cuda" else 4


def _pass_bytes(config: RunnerConfig, shard: Shard, tokens: int, attends: bool = True) -> int:
    """The most that a forward pass holds at once: the residual stream, and one part's tensors."""
    spec, element = config.spec, _element_bytes(config)
    shares = spec.distinct_shares(shard)
    widest = max(part.activation_width(own) for layer, own in shares for part in layer.parts)
    count = tokens * (5 * spec.hidden_size + widest) * element
    if config.device == "cpu":
        return count
    if attends:
        count += tokens * max(_cudnn_width(config, shard, tokens) - widest, 0) * element
        layouts = (each.heads(shard).layout for each in spec.attentions)
        count += max(_split_bytes(config, heads, tokens) for heads in layouts)
    return count + _quantized_bytes(config, shard, tokens) if spec.quantization else count


def _cudnn_width(config: RunnerConfig, shard: Shard, tokens: int) -> int:
    """Attention's tensors beside cuDNN's copies, which are padded by up to a quarter."""
    widths = [
        each.activation_width(shard) * 3 // 2
        for each in config.spec.attentions
        if tokens >= CUDNN_TOKENS and each.heads(shard).layout.head_dim <= 128
    ]
    return max(widths, default=0)


def _quantized_bytes(config: RunnerConfig, shard: Shard, tokens: int) -> int:
    """A matrix that is unpacked for cuBLAS, or on other cards an input that is rounded to FP8."""
    unpacked = inputs = 0
    for layer, own in config.spec.distinct_shares(shard):
        for each in layer.projections("", own):
            inputs = max(inputs, each.inputs)
            if tokens >= UNPACKED_ROWS and each.copies == 1:
                unpacked = max(unpacked, each.outputs * each.inputs)
        if experts := layer.experts:
            inputs = max(inputs, experts.top_k * experts.projections("", own)["down"].inputs)
    rounded = tokens * inputs * 9 // 8  # with a scale for every 32 codes
    return max(unpacked * _element_bytes(config), rounded)


def _split_bytes(config: RunnerConfig, heads: HeadLayout, tokens: int) -> int:
    """Split attention keeps a tile of partial results for each of its programs."""
    groups, group = heads.num_kv_heads, min(heads.group_size, heads.num_heads)
    if heads.latent:
        groups, group = -(-heads.num_heads // _LATENT_HEADS), _LATENT_HEADS
    drafts = tokens > config.max_num_seqs and heads.value_dim <= 256  # wider heads tile them
    tile_rows = max(group, 64 if drafts else 16)
    programs = min(config.max_num_seqs, 512) * groups + 1024
    return programs * tile_rows * heads.value_dim * 4


def _sampler_bytes(config: RunnerConfig, shard: Shard) -> int:
    vocab_size = config.spec.vocab_size
    most = max(1, SLICE_LOGITS[config.device] // vocab_size)
    drawn = min(config.max_num_seqs, most)
    scored = min(config.max_num_batched_tokens, most)  # positions of prompts, and drafts
    copies = _SAMPLER_COPIES if shard.rank == 0 else _GATHER_COPIES
    return max(copies * drawn, (_GATHER_COPIES + 1) * scored) * vocab_size * 4


def _rounding_bytes(config: RunnerConfig) -> int:
    """What is lost at the ends of segments: of each layer's cache, and around its matrices."""
    return config.joint_spec.num_layers * 2 * SEGMENT_BYTES


def _adapter_bytes(config: RunnerConfig, shard: Shard) -> int:
    """Each layer pads all adapters to the largest rank that any of them has there."""
    spec, count = config.spec, 0
    adapters = [dict(ranks) for ranks in config.adapter_ranks]
    for projection in spec.projections(shard) if adapters else ():
        names = {cut.module for cut in projection.slices}
        rank = max(sum(ranks.get(name, 0) for name in names) for ranks in adapters)
        count += _padded(rank) * (projection.inputs + projection.outputs)
    ids, hidden = len(shard.vocab), spec.hidden_size
    embedding, head = (
        _padded(max((ranks.get(name, 0) for ranks in adapters), default=0))
        for name in (EMBEDDING, HEAD)
    )
    count += embedding * (embedding + hidden) + head * (hidden + ids)
    # A whole matrix counts even if it turns out to be the model's own, which only a rank can tell.
    columns = sum(
        r.get(WHOLE_MATRICES, 0) * hidden + embedding * (EMBEDDING in r) for r in adapters
    )
    packed = ids * columns * ELEMENT_BYTES[config.dtype]
    return len(adapters) * count * _element_bytes(config) + packed


def _padded(rank: int) -> int:
    return -(-rank // LORA_RANK_ALIGNMENT) * LORA_RANK_ALIGNMENT


def requested_blocks(cache_bytes: int, planned: RankMemory) -> int:
    smallest = (planned.layout.request_blocks(1) + 1) * planned.block_bytes
    if cache_bytes < smallest:
        raise ConfigError(
            f"kv_cache_memory_bytes is {cache_bytes:,}, but the smallest KV cache for this model "
            f"takes {smallest:,} bytes on each rank. Raise it, or leave it unset."
        )
    return min(cache_bytes // planned.block_bytes, MAX_BLOCKS)
