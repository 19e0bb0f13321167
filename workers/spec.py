"""A model's architecture as plain data, read from its ``config.json``. Free of torch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import floordiv
from pathlib import Path
from typing import Any

from shardwell.core.errors import CheckpointError, ConfigError
from shardwell.kernels.shapes import BLOCK_SIZE
from shardwell.parallel.plan import HeadShard, Shard, plan_shards
from shardwell.workers.cache import CacheLayout, FullCache, Need, StateCache, WindowCache
from shardwell.workers.checkpoint.footprint import matrix_bytes
from shardwell.workers.checkpoint.formats import read_quantization
from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.checkpoint.quantization import QuantSpec
from shardwell.workers.checkpoint.slices import HEAD, WeightSlice
from shardwell.workers.models.config_keys import unknown_keys
from shardwell.workers.models.family import Scales
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.overrides import Overrides
from shardwell.workers.models.parts import AnyAttention, LayerSpec
from shardwell.workers.models.parts.part import Projection, Vector
from shardwell.workers.models.rope_spec import RopeSpec
from shardwell.workers.pooling.detection import find_decoder, read_pooling
from shardwell.workers.pooling.spec import PoolingOptions, PoolingSpec

__all__ = ["CACHE_BYTES", "ELEMENT_BYTES", "ModelSpec", "RopeSpec", "read_spec"]

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
CACHE_BYTES = {**ELEMENT_BYTES, "fp8": 1}
#: Keys that count the layers which a checkpoint holds after its last, to draft tokens with.
_DRAFT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    tied_embeddings: bool
    checkpoint_dtype: str  # bfloat16, float16 or float32
    scales: Scales = field(default_factory=Scales)
    draft_layers: int = 0  # stored after the last layer
    mtp: Mtp | None = field(default=None, compare=False, repr=False)  # what it may ship
    overflows_float16: bool = False
    quantization: QuantSpec | None = None
    pooling: PoolingSpec | None = None  # None if it only generates
    pooling_notice: str = field(default="", compare=False, repr=False)
    unknown_keys: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def generates(self) -> bool:
        return self.pooling is None or self.pooling.generates

    @cached_property
    def attentions(self) -> tuple[AnyAttention, ...]:
        """Each kind that the layers have. All have the same number of query heads."""
        mixers = dict.fromkeys(layer.mixer for layer in self.distinct_layers)
        return tuple(mixer for mixer in mixers if isinstance(mixer, AnyAttention))

    @cached_property
    def attention(self) -> AnyAttention:
        """Of those with RoPE, if any has it, the one that sees furthest."""
        return max(self.attentions, key=lambda each: (each.rope.rotates, each.window or math.inf))

    @property
    def hidden_size(self) -> int:
        return self.attention.hidden_size

    @property
    def num_heads(self) -> int:
        return self.attention.num_heads

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def rope(self) -> RopeSpec:
        """The one that limits the context."""
        return self.attention.rope

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def mlp_width(self) -> int:
        """The most neurons that a token passes through in one layer."""
        return max((layer.ffn.width for layer in self.layers if layer.ffn), default=0)

    @cached_property
    def distinct_layers(self) -> tuple[LayerSpec, ...]:
        return tuple(dict.fromkeys(self.layers))

    def named_layers(self) -> Iterator[tuple[str, LayerSpec]]:
        return ((f"model.layers.{index}", layer) for index, layer in enumerate(self.layers))

    def shares(self, shard: Shard) -> Iterator[tuple[str, LayerSpec, Shard]]:
        """The named layers, each with this rank's shard of it.

        Equal layers take turns at which ranks get their spare columns, so that memory evens out.
        """
        for (prefix, layer), turn in zip(self.named_layers(), self._turns, strict=True):
            yield prefix, layer, shard.turned(turn)

    def distinct_shares(self, shard: Shard) -> list[tuple[LayerSpec, Shard]]:
        return list(dict.fromkeys((layer, own) for _, layer, own in self.shares(shard)))

    @cached_property
    def _turns(self) -> list[int]:
        seen: Counter[object] = Counter()
        turns = []
        for layer in self.layers:
            turns.append(seen[layer.ffn])
            seen[layer.ffn] += 1
        return turns

    def shards(self, world_size: int) -> tuple[Shard, ...]:
        parts = [part for layer in self.distinct_layers for part in layer.parts]
        most = min(self.vocab_size, *(part.max_ranks for part in parts))
        if not 1 <= world_size <= most:
            raise ConfigError(
                f"tensor_parallel_size is {world_size}, but this model, with {self.num_heads} "
                f"query heads, splits across 1 to {most} ranks. "
                "Use replicas to put more devices to work."
            )
        group_size = self.quantization.widest_group if self.quantization else 0
        return plan_shards(world_size, self.vocab_size, group_size)

    def heads(self, shard: Shard) -> HeadShard:
        return self.attention.heads(shard)

    def vocabulary(self, shard: Shard, module: str) -> WeightSlice:
        shape = self.vocab_size, self.hidden_size
        return WeightSlice(module, shape, shard.vocab, range(self.hidden_size))

    def projections(self, shard: Shard) -> Iterator[Projection]:
        for prefix, layer, own in self.shares(shard):
            yield from layer.projections(prefix, own)

    def lora_targets(self) -> dict[str, tuple[int, int]]:
        """The shape of each module that an adapter may change."""
        adaptable = (each for each in self.projections(self.shards(1)[0]) if each.adaptable)
        return {cut.module: cut.shape for projection in adaptable for cut in projection.slices}

    def cache_layout(self, world_size: int, dtype: str, length: int, budget: int) -> CacheLayout:
        """For requests of up to ``length`` tokens. It is the same on all ranks."""
        shards = self.shards(world_size)

        pages = {shard: self.page_bytes(shard, dtype) for shard in shards}

        def need(layer: LayerSpec) -> Need | None:
            if (mixer := layer.mixer) is None:
                return None
            try:
                kinds = [mixer.cache(shard, page) for shard, page in pages.items()]
            except ValueError as error:
                raise ConfigError(f"This model's heads are too narrow. {error}") from None
            kind = max(kinds, key=lambda kind: isinstance(kind, StateCache) and kind.num_blocks)
            if not isinstance(mixer, AnyAttention):
                return Need(kind)
            if isinstance(kind, WindowCache) and kind.size >= length:
                kind = FullCache()
            widths = tuple(_block_bytes(mixer, shard, dtype) for shard in shards)
            return Need(kind, min(map(floordiv, pages.values(), widths)), widths)

        needs = {layer: need(layer) for layer in self.distinct_layers}
        return CacheLayout.of([needs[layer] for layer in self.layers], budget)

    def page_bytes(self, shard: Shard, dtype: str) -> int:
        """The widest layer's part of a block. ``dtype`` is the cache's, and may be ``fp8``."""
        return max(_block_bytes(each, shard, dtype) for each in self.attentions)

    def kv_bytes_per_token(self, shard: Shard, dtype: str) -> int:
        """If every layer had full attention."""
        return self.num_layers * self.page_bytes(shard, dtype) // BLOCK_SIZE

    def weight_bytes(self, shard: Shard, dtype: str, device: str = "cpu") -> int:
        """What a rank's weights take on its device, without adapters."""
        size, quant = ELEMENT_BYTES[dtype], self.quantization
        count = len(shard.vocab) * self.hidden_size * size  # the embedding
        count += _vector_bytes(self.layers[-1].norms.vector("model.norm"), size)
        count += self.pooling.num_parameters * size if self.pooling else 0
        if not self.tied_embeddings:
            count += matrix_bytes(quant, self.vocabulary(shard, HEAD), size, device)
        for prefix, layer, own in self.shares(shard):
            declared = layer.projections(prefix, own), layer.vectors(prefix, own)
            count += self.declared_bytes(*declared, dtype, device)
        return count

    def declared_bytes(
        self, projections: Iterable[Projection], vectors: Iterable[Vector], dtype: str, device: str
    ) -> int:
        size = ELEMENT_BYTES[dtype]
        count = sum(_vector_bytes(vector, size) for vector in vectors)
        for projection in projections:
            stored = None if projection.dense else self.quantization
            one = sum(matrix_bytes(stored, cut, size, device) for cut in projection.slices)
            count += projection.copies * one
        return count


def _block_bytes(attention: AnyAttention, shard: Shard, dtype: str) -> int:
    return attention.heads(shard).layout.block_elements * CACHE_BYTES[dtype]


def _vector_bytes(vector: Vector, size: int) -> int:
    rows = sum(map(len, vector.runs)) or vector.shape[0]
    return rows * math.prod(vector.shape[1:]) * (4 if vector.float32 else size)


def read_spec(
    folder: Path | str,
    *,
    rope_scaling: Mapping[str, Any] | None = None,
    quantization: str | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    pooling: PoolingOptions | None = None,
) -> ModelSpec:
    """Describe the model in ``folder``, or refuse it by name. Needs none of its weights."""
    folder = Path(folder)
    overrides = Overrides.of(hf_overrides, rope_scaling)
    whole = overrides.apply(_read_config(folder))
    family = find_decoder(whole)
    text = whole.section("text_config") if family.multimodal and whole.get("text_config") else whole
    # A multimodal checkpoint may state these outside its text model's config.
    outer = {
        k: v
        for k, v in whole.values.items()
        if k in ("tie_word_embeddings", "dtype", "torch_dtype")
    }
    defaults = {"max_position_embeddings": 2048, **family.defaults}
    config = replace(text, values={**defaults, **text.values, **outer})
    layers = tuple(family.layers(config, overrides.rope_scaling))
    if not any(isinstance(layer.mixer, AnyAttention) for layer in layers):
        raise config.error(f"{config.origin}: one layer at least must have attention.")
    dtype = config.text("dtype", config.get("torch_dtype", "")).removeprefix("torch.")
    pooled, pooling_notice = read_pooling(folder, whole, config, pooling or PoolingOptions())
    loads_no_head = pooled is not None and not pooled.generates
    return ModelSpec(
        architecture=family.architecture,
        layers=layers,
        vocab_size=config.count("vocab_size"),
        tied_embeddings=config.flag("tie_word_embeddings") or loads_no_head,
        checkpoint_dtype=dtype if dtype in ELEMENT_BYTES else "float32",
        scales=family.scales(config),
        draft_layers=max(config.count(key, 0, least=0) for key in _DRAFT_KEYS),
        mtp=family.mtp(layers) if family.mtp else None,
        overflows_float16=family.overflows_float16,
        quantization=read_quantization(folder, whole, quantization),
        pooling=pooled,
        pooling_notice=pooling_notice,
        unknown_keys=unknown_keys(text, family),
    )


def _read_config(folder: Path) -> JsonConfig:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise CheckpointError(
                f"{folder} is a LoRA adapter, not a model. Serve its base model, and name the "
                "adapter under lora_modules."
            )
        raise CheckpointError(
            f"{folder} has no config.json. Shardwell serves checkpoints in the transformers "
            "layout; GGUF and original Meta or Mistral files are not supported."
        )
    return JsonConfig.read(folder / "config.json")
