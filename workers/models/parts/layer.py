"""A decoder layer: a mixer of tokens and a feed-forward part, each around the residual stream."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwell.parallel.plan import Shard
from shardwell.workers.models.parts.attention import Attention, AttentionModule
from shardwell.workers.models.parts.delta_net import GatedDeltaNet
from shardwell.workers.models.parts.experts import Experts
from shardwell.workers.models.parts.latent_attention import LatentAttention, LatentAttentionModule
from shardwell.workers.models.parts.mamba import Mamba2
from shardwell.workers.models.parts.mlp import Mlp
from shardwell.workers.models.parts.mlp_beside_experts import MlpBesideExperts
from shardwell.workers.models.parts.norms import NormModule, Norms
from shardwell.workers.models.parts.part import Loader, Part, Projection, Vector

if TYPE_CHECKING:
    from torch import Tensor

    from shardwell.kernels.arguments import Batch
    from shardwell.kernels.cache import KvCache
    from shardwell.parallel.layers import AnyKernels

AnyAttention = Attention | LatentAttention


@dataclass(frozen=True)
class LayerSpec:
    """It has either part, or both."""

    mixer: AnyAttention | GatedDeltaNet | Mamba2 | None
    ffn: Mlp | Experts | MlpBesideExperts | None
    norms: Norms
    scalar: str | None = None  # a stored number by which the layer scales the residual stream

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part in (self.mixer, self.ffn) if part)

    @property
    def experts(self) -> Experts | None:
        if isinstance(self.ffn, MlpBesideExperts):
            return self.ffn.experts
        return self.ffn if isinstance(self.ffn, Experts) else None

    def projections(self, prefix: str, shard: Shard) -> Iterator[Projection]:
        for part in self.parts:
            yield from part.projections(prefix, shard).values()

    def vectors(self, prefix: str, shard: Shard) -> Iterator[Vector]:
        yield from (self.norms.vector(f"{prefix}.{name}") for name in self._norm_names if name)
        for part in self.parts:
            yield from part.vectors(prefix, shard).values()
        if self.scalar:
            yield Vector(f"{prefix}.{self.scalar}", (1,))

    def build(self, prefix: str, loader: Loader) -> DecoderLayer:
        before_mixer, after_mixer, before_ffn, after_ffn = (
            self.norms.build(f"{prefix}.{name}", loader) if name else None
            for name in self._norm_names
        )
        *_, last = self.vectors(prefix, loader.shard)
        return DecoderLayer(
            loader.kernels,
            before_mixer,
            self.mixer.build(prefix, loader) if self.mixer else None,
            after_mixer,
            before_ffn,
            self.ffn.build(prefix, loader) if self.ffn else None,
            after_ffn,
            float(loader.vector(last)) if self.scalar else 1.0,
        )

    @property
    def _norm_names(self) -> tuple[str | None, ...]:
        norms = self.norms
        around_mixer = (norms.before_mixer, norms.after_mixer) if self.mixer else (None, None)
        return *around_mixer, *((norms.before_ffn, norms.after_ffn) if self.ffn else (None, None))


@dataclass(frozen=True)
class DecoderLayer:
    kernels: AnyKernels
    before_mixer: NormModule | None
    mixer: Callable[[Tensor, Batch, KvCache], Tensor] | None
    after_mixer: NormModule | None
    before_ffn: NormModule | None
    ffn: Callable[[Tensor, Batch], Tensor] | None
    after_ffn: NormModule | None
    scalar: float

    def __call__(
        self, update: Tensor | None, residual: Tensor, batch: Batch, cache: KvCache | None
    ) -> Tensor | None:
        """Returns any update to ``residual`` for the next norm to add, which saves a kernel."""
        if self.mixer is not None and cache is not None:
            update = self.mixer(self._input(self.before_mixer, update, residual), batch, cache)
            if self.after_mixer is not None:
                update = self.after_mixer(update)
        if self.ffn is not None:
            update = self.ffn(self._input(self.before_ffn, update, residual), batch)
            if self.after_ffn is not None:
                update = self.after_ffn(update)
        if self.scalar != 1 and update is not None:
            self.kernels.scaled_add(residual, update, self.scalar, self.scalar)
            return None
        return update

    def write_cache(
        self, update: Tensor | None, residual: Tensor, batch: Batch, cache: KvCache | None
    ) -> Tensor:
        """Only what later tokens need of this layer. Returns its input."""
        x = self._input(self.before_mixer, update, residual)
        if cache is not None and isinstance(self.mixer, AttentionModule | LatentAttentionModule):
            self.mixer.write_cache(x, batch, cache)
        elif cache is not None and self.mixer is not None:
            self.mixer(x, batch, cache)
        return x

    def _input(self, norm: NormModule | None, update: Tensor | None, residual: Tensor) -> Tensor:
        if norm is not None:
            return norm.of_sum(update, residual)
        if update is not None:
            self.kernels.scaled_add(residual, update, 1.0, 1.0)
        return residual
