"""What a model is loaded from: a checkpoint's files, or random numbers in their place."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from shardwell.workers.checkpoint.formats import FORMATS
from shardwell.workers.checkpoint.layout import weight_files
from shardwell.workers.checkpoint.matrices import StoredMatrix, take
from shardwell.workers.checkpoint.quantization import QuantSpec
from shardwell.workers.checkpoint.read_ahead import ReadAhead
from shardwell.workers.checkpoint.reader import MatrixReader
from shardwell.workers.checkpoint.slices import ExpertStack, WeightSlice, text_name
from shardwell.workers.checkpoint.stacks import unstack
from shardwell.workers.checkpoint.store import TensorStore

#: Where quantisers put an FP8 cache's scales within an attention module; x is k or v.
_CACHE_SCALES = (
    "{x}_scale",
    "{x}_proj.{x}_scale",
    "attn.{x}_scale",
    "kv_scale",
    "{x}_proj.output_scale",
)


class Weights(ABC):
    """What these methods return may be a view of a file: copy what is to be kept."""

    @abstractmethod
    def matrix(self, cut: WeightSlice) -> StoredMatrix:
        """In the checkpoint's format, or dense if the checkpoint left this module alone."""

    @abstractmethod
    def dense(self, cut: WeightSlice) -> Tensor: ...

    @abstractmethod
    def vector(self, name: str, *shape: int) -> Tensor: ...

    @abstractmethod
    def stores(self, module: str) -> bool:
        """Whether there is a dense matrix by this name."""

    def column_order(self, cut: WeightSlice) -> Tensor | None:
        """The permutation that brings each group's columns together, if they are scattered."""
        return None

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """Of that module's keys and values in an FP8 cache."""
        return 1.0, 1.0

    def finish(self) -> None:  # noqa: B027
        """Called once the model has taken all that it needs."""


class StoredWeights(Weights):
    def __init__(
        self,
        folder: Path,
        quant: QuantSpec | None,
        own_name: Callable[[str], str | None] = text_name,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        """``own_name`` gives the name that a tensor is asked for by, or None if it never is."""
        self._store = TensorStore(weight_files(folder), read_ahead)
        self._read_ahead = read_ahead
        self._store.rename(own_name)
        self._quant = quant

    def drop(self, prefixes: Sequence[str]) -> None:
        self._store.rename(lambda name: None if name.startswith(tuple(prefixes)) else name)

    def unstack(self, stacks: Sequence[ExpertStack]) -> None:
        unstack(self._store, stacks)

    def matrix(self, cut: WeightSlice) -> StoredMatrix:
        if self._quant is None:
            return self.dense(cut)
        scheme = self._quant.scheme(cut.module)
        return FORMATS[scheme.method].read(MatrixReader(self._store, cut, scheme))

    def dense(self, cut: WeightSlice) -> Tensor:
        stored = self._store.view(f"{cut.module}.weight", cut.shape)
        return self._store.fetched(take(take(stored, cut.rows), cut.columns, 1))

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._store.view(name, shape)

    def stores(self, module: str) -> bool:
        return f"{module}.weight" in self._store

    def column_order(self, cut: WeightSlice) -> Tensor | None:
        if self._quant is None:
            return None
        groups = MatrixReader(self._store, cut, self._quant.scheme(cut.module)).groups()
        return groups.argsort(stable=True) if (groups.diff() < 0).any() else None

    def cache_scales(self, attention: str) -> tuple[float, float]:
        def scale(x: str) -> float:
            names = (f"{attention}.{pattern.format(x=x)}" for pattern in _CACHE_SCALES)
            if (name := next(filter(self._store.__contains__, names), None)) is None:
                return 1.0
            # If each head has its own, the largest clips none of them.
            if not 0 < (found := float(self._store.view(name, None).max())) < math.inf:
                raise self._store.error(name, f"is {found}, but a scale must be a positive number")
            return found

        return scale("k"), scale("v")

    def finish(self) -> None:
        self._store.check_all_used()
        if self._read_ahead:
            self._read_ahead.finish()
