"""A multi-token-prediction head: one more layer, which drafts the token after the next.

At each position it takes the model's final activations and the token that follows. It shares the
model's embedding and output head.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwell.parallel.plan import Shard
from shardwell.workers.checkpoint.slices import WeightSlice, text_name
from shardwell.workers.models.parts import AnyAttention, LayerSpec
from shardwell.workers.models.parts.part import Loader, Projection, Vector

if TYPE_CHECKING:
    from torch import Tensor

    from shardwell.kernels.arguments import Batch
    from shardwell.parallel.layers import Linear, VocabParallel
    from shardwell.workers.models.decoder import Caches
    from shardwell.workers.models.parts.layer import DecoderLayer
    from shardwell.workers.models.parts.norms import NormModule


@dataclass(frozen=True)
class Mtp:
    """The names are those of modules in the checkpoint."""

    layer: LayerSpec
    prefix: str  # of the layer
    token_norm: str
    hidden_norm: str
    merge: str  # takes the token's embedding and then the activations, side by side
    final_norm: str

    @classmethod
    def after_the_layers(cls, layers: Sequence[LayerSpec]) -> Mtp:
        """As DeepSeek and GLM store it."""
        prefix = f"model.layers.{len(layers)}"
        names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
        return cls(layers[-1], prefix, *(f"{prefix}.{name}" for name in names))

    @classmethod
    def apart(cls, layers: Sequence[LayerSpec]) -> Mtp:
        """As Qwen stores it."""
        layer = next(each for each in reversed(layers) if isinstance(each.mixer, AnyAttention))
        names = "layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        return cls(layer, *(f"mtp.{name}" for name in names))

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return (self.layer,)

    def reads(self, name: str) -> bool:
        """Not its own copies of the embedding and the output head, which equal the model's."""
        name = text_name(name)
        own = self.prefix, self.merge, *self._norms
        copies = f"{self.prefix}.embed_tokens.", f"{self.prefix}.shared_head.head."
        return name.startswith(tuple(f"{each}." for each in own)) and not name.startswith(copies)

    def projections(self, shard: Shard) -> Iterator[Projection]:
        yield from self._halves
        yield from self.layer.projections(self.prefix, shard)

    def vectors(self, shard: Shard) -> Iterator[Vector]:
        yield from map(self.layer.norms.vector, self._norms)
        yield from self.layer.vectors(self.prefix, shard)

    def build(
        self, loader: Loader, embedding: VocabParallel, index: int, cache_group: int
    ) -> MtpModule:
        """``index`` is its place among all layers that have a cache."""
        token_norm, hidden_norm, final_norm = (
            self.layer.norms.build(name, loader) for name in self._norms
        )
        of_token, of_hidden = map(loader.linear, self._halves)
        layer = self.layer.build(self.prefix, loader)
        merging = token_norm, of_token, hidden_norm, of_hidden
        return MtpModule(embedding, *merging, layer, final_norm, index, cache_group)

    @property
    def _norms(self) -> tuple[str, str, str]:
        return self.token_norm, self.hidden_norm, self.final_norm

    @property
    def _halves(self) -> list[Projection]:
        """Of ``merge``, so that no kernel has to join its two inputs. Each rank has both.

        Quantisers leave it in 16 bits without saying so.
        """
        size = self.layer.norms.size
        columns = range(size), range(size, 2 * size)
        cuts = (WeightSlice(self.merge, (size, 2 * size), range(size), each) for each in columns)
        return [Projection((cut,), adaptable=False, dense=True) for cut in cuts]


@dataclass(frozen=True)
class MtpModule:
    """In its batches, each position has the id of the token that follows it."""

    embedding: VocabParallel
    token_norm: NormModule
    of_token: Linear
    hidden_norm: NormModule
    of_hidden: Linear
    layer: DecoderLayer
    final_norm: NormModule
    index: int
    cache_group: int

    def forward(self, batch: Batch, caches: Caches, hidden: Tensor) -> Tensor:
        """``[tokens, hidden]``, for the output head and as ``hidden`` of the next draft."""
        residual = self._merged(batch, hidden)
        update = self.layer(None, residual, batch, caches.layers[self.index])
        return self.final_norm.of_sum(update, residual)

    def write_cache(self, batch: Batch, caches: Caches, hidden: Tensor) -> None:
        """All that later drafts need of these tokens. It spares the attention and the experts."""
        self.layer.write_cache(None, self._merged(batch, hidden), batch, caches.layers[self.index])

    def _merged(self, batch: Batch, hidden: Tensor) -> Tensor:
        merged = self.of_token(self.token_norm(self.embedding.embed(batch, 1.0)), batch)
        rest = self.of_hidden(self.hidden_norm(hidden), batch)
        self.layer.kernels.scaled_add(merged, rest, 1.0, 1.0)
        return merged
