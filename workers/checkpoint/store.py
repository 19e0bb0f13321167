"""A checkpoint's tensors by name, of which only the parts that are touched get read."""

import mmap
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardwell.core.errors import CheckpointError
from shardwell.workers.checkpoint.headers import Entry, check_not_pointer, read_header
from shardwell.workers.checkpoint.read_ahead import ADVICE_BYTES, ReadAhead

_FLOATS = ("bfloat16", "float16", "float32", "float64")

#: Tensors that checkpoints carry and that cannot change the answer: RoPE tables, which we compute,
#: and scales for activations, which are never quantised, or for a cache that is not FP8.
_LEFTOVER = re.compile(
    r".*\.(inv_freq|original_inv_freq|cos_cached|sin_cached|weight_shape"
    r"|(input|output|q|k|v|kv|prob)_(scale|zero_point))"
)


class _Piece(NamedTuple):
    """Rows of one expert's tensor in a stack."""

    stack: Entry | Tensor
    expert: int
    transposed: bool
    first_row: int
    shape: tuple[int, ...]

    @property
    def dtype(self) -> object:
        return self.stack.dtype


class TensorStore:
    def __init__(self, files: Iterable[Path], read_ahead: ReadAhead | None = None) -> None:
        self._read_ahead = read_ahead
        self._opened_bytes = 0
        self._tensors: dict[str, Entry | Tensor | _Piece] = {}
        self._used: set[str] = set()
        for path in files:
            self.folder = path.parent
            found = read_header(path) if path.suffix == ".safetensors" else _unpickle(path)
            self._tensors.update(found)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(stored.shape) for name, stored in self._tensors.items()}

    def shape(self, name: str) -> tuple[int, ...] | None:
        stored = self._tensors.get(name)
        return None if stored is None else tuple(stored.shape)

    def dtype(self, name: str) -> str | None:
        stored = self._tensors.get(name)
        return None if stored is None else str(stored.dtype).removeprefix("torch.")

    def view(self, name: str, shape: tuple[int, ...] | None, dtype: str | None = None) -> Tensor:
        """A window onto the file that closes with its last reference, so copy what is to be kept.

        A ``shape`` of None accepts any, and a ``dtype`` of None any plain float.
        """
        if (stored := self._tensors.get(name)) is None:
            raise self.error(name, "is missing. The files are incomplete or not this config's")
        if shape is not None and tuple(stored.shape) != shape:
            problem = f"has shape {list(stored.shape)}, but the config implies {list(shape)}"
            raise self.error(name, problem)
        if self.dtype(name) not in ((dtype,) if dtype else _FLOATS):
            problem = f"is {self.dtype(name)}, but the config implies {dtype or 'a plain float'}"
            raise self.error(name, problem)
        whole = _open(stored)
        if name not in self._used:
            self._opened_bytes += whole.nbytes
        self._used.add(name)
        return self.fetched(whole) if whole.nbytes <= ADVICE_BYTES else whole

    def fetched(self, part: Tensor) -> Tensor:
        """The same part of a view. All of it is about to be read, so the disk may begin."""
        if self._read_ahead:
            self._read_ahead.fetch(part, self._opened_bytes)
        return part

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Tensors for which it gives None are dropped."""
        named = ((new_name(name), each) for name, each in self._tensors.items())
        self._tensors = {name: each for name, each in named if name}

    def share(self, name: str, names: Sequence[str]) -> None:
        """Have a tensor go by all of ``names`` in place of its own."""
        self._tensors |= dict.fromkeys(names, self._tensors.pop(name))

    def split(self, name: str, names: Sequence[Sequence[str]], transposed: bool) -> None:
        """Replace a stack with ``names[expert][part]``: equal runs of each expert's rows."""
        stack, parts = self._tensors.pop(name), len(names[0])
        assert not isinstance(stack, _Piece)
        shape = tuple(stack.shape[:0:-1] if transposed else stack.shape[1:])
        if tuple(stack.shape[:1]) != (len(names),) or (shape and shape[0] % parts):
            raise self.error(name, f"has shape {list(stack.shape)}, not {len(names)} experts'")
        shape = (shape[0] // parts, *shape[1:]) if shape else ()
        for expert, own in enumerate(names):
            for part, each in enumerate(own):
                first_row = part * shape[0] if shape else 0
                self._tensors[each] = _Piece(stack, expert, transposed, first_row, shape)

    def skip(self, name: str) -> None:
        self._used.add(name)

    def check_all_used(self) -> None:
        """Refuse tensors that were never asked for: ignoring one would change the answer."""
        unused = [name for name in self._tensors if name not in self._used]
        if unexpected := sorted(name for name in unused if not self._is_harmless(name)):
            others = f" (as are {len(unexpected) - 1} more)" if len(unexpected) > 1 else ""
            problem = (
                f"is unexpected{others}: the model that the config describes has no use for it"
            )
            raise self.error(unexpected[0], problem)

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: the tensor {name} {problem}.")

    def _is_harmless(self, name: str) -> bool:
        if name.endswith(".bias"):  # AutoGPTQ gives every layer one
            return not self.view(name, None).any()
        return _LEFTOVER.fullmatch(name) is not None


def _open(stored: Entry | Tensor | _Piece) -> Tensor:
    if isinstance(stored, _Piece):
        own = _open(stored.stack)[stored.expert]
        own = own.T if stored.transposed else own
        return own.narrow(0, stored.first_row, stored.shape[0]) if stored.shape else own
    return stored if isinstance(stored, Tensor) else _map(stored)


def _map(entry: Entry) -> Tensor:
    dtype = getattr(torch, entry.dtype)
    if entry.start == entry.stop:
        return torch.empty(entry.shape, dtype=dtype)
    lead = entry.start % mmap.ALLOCATIONGRANULARITY
    with entry.path.open("rb") as file:
        pages = mmap.mmap(
            file.fileno(),
            lead + entry.stop - entry.start,
            offset=entry.start - lead,
            access=mmap.ACCESS_COPY,
        )
    data = torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
    # Early writers did not pad the header, which leaves their tensors unaligned.
    return (data.clone() if lead % dtype.itemsize else data).view(dtype).view(entry.shape)


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        check_not_pointer(path)
        # Files from before torch 1.6 are not zip archives, and cannot be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except CheckpointError:
        raise
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} is damaged or holds more than tensors, and loading it could run code. "
            "Convert it to safetensors if you trust it."
        ) from None
    except Exception as error:
        raise CheckpointError(
            f"{path} is truncated or not a torch file: {error}. Copy or download it again."
        ) from None
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise CheckpointError(f"{path} must map names to tensors, as a state dict does.")
    return {name: tensor.detach() for name, tensor in state.items()}
