"""A rank's model as it is after loading, kept so that its successor makes one large copy.

Its tensors lie end to end, in pieces that each have a checksum. The rest of it is a pickle, which
is written last.
"""

import bisect
import io
import logging
import pickle
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shardwell.core.memory_files import MemoryFile
from shardwell.workers.config import Progress
from shardwell.workers.host_store.files import STRIPES, Segment, read_into, spare_memory, write

T = TypeVar("T")
log = logging.getLogger(__name__)

_PIECE_BYTES = 16 << 20
_ALIGNMENT = 512  # that of torch's allocator on a GPU
_PREFIX = struct.Struct("<QQ")  # the manifest's size and checksum
# Raise it when a back end changes its packed matrices. It seeds the manifest's checksum, so that a
# worker which starts after an upgrade takes nothing that an older one saved.
_VERSION = 1


class _Placed(NamedTuple):
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Manifest(NamedTuple):
    packing: str
    nbytes: int
    checksums: list[int]
    structure: bytes


def save_weights(
    segment: Segment,
    model: object,
    packing: str,
    shared: Mapping[str, object],
    device: torch.device,
    progress: Progress,
) -> None:
    """``shared`` names what the model refers to but does not own, such as its kernels.

    Only a rank that lays its matrices out by the same ``packing`` gets them back.
    """
    names = {id(each): name for name, each in shared.items()}
    placed: dict[tuple[object, ...], _Placed] = {}
    offsets, contents = [0], list[Tensor]()

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: object) -> object:
            if not isinstance(each, Tensor) or each.device.type != device.type or not each.numel():
                return names.get(id(each))
            view = each.dtype, tuple(each.shape), each.stride()
            if (key := (each.data_ptr(), *view)) not in placed:
                contents.append(data := _span(each))
                placed[key] = _Placed(offsets[-1], len(data), *view)
                offsets.append(offsets[-1] + len(data) + -len(data) % _ALIGNMENT)
            return placed[key]

    def save(start: int, buffer: Tensor) -> int:
        if offsets[-1] - start > spare_memory():  # each time, since other ranks are at it too
            raise OSError("the host is short of memory")
        stop = start + len(buffer)
        for index in range(bisect.bisect(offsets, start) - 1, bisect.bisect_left(offsets, stop)):
            at = offsets[index]
            part = contents[index][max(start - at, 0) : stop - at]
            buffer[max(at - start, 0) :][: len(part)].copy_(part)
        write(*_place(segment, start), buffer.numpy())
        return xxh3_64_intdigest(buffer.numpy().data)

    Pickler(structure := io.BytesIO()).dump(model)
    try:
        segment.clear()
        checksums = _each_piece(save, offsets[-1], device, "keeping the weights", progress)
        manifest = pickle.dumps(_Manifest(packing, offsets[-1], checksums, structure.getvalue()))
        prefix = _PREFIX.pack(len(manifest), xxh3_64_intdigest(manifest, _VERSION))
        write(segment.headers, 0, prefix + manifest)
    except OSError as error:
        segment.clear()
        log.warning("The weights are not kept in the host store: %s", error)


def restore_weights(
    segment: Segment,
    packing: str,
    shared: Mapping[str, object],
    allocate: Callable[[int], Tensor],
    progress: Progress,
) -> Any:
    """What was saved, or None if nothing was, or it is damaged or packed in another way."""
    if (manifest := _read_manifest(segment.headers)) is None or manifest.packing != packing:
        return None
    memory, checksums = allocate(manifest.nbytes), manifest.checksums

    def restore(start: int, buffer: Tensor) -> bool:
        target = memory[start : start + len(buffer)]
        data = (buffer if target.is_cuda else target).numpy()
        whole = read_into(*_place(segment, start), data)
        if target.is_cuda:
            target.copy_(buffer)
        return whole and xxh3_64_intdigest(data.data) == checksums[start // _PIECE_BYTES]

    if not all(_each_piece(restore, manifest.nbytes, memory.device, "loading", progress)):
        log.warning("The weights in the host store are damaged, so the checkpoint is read")
        return None

    # Only now: a class lives until a collection, and would hold the room that a load needs.
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, each: str | _Placed) -> object:
            if isinstance(each, str):
                return shared[each]
            data = memory[each.offset : each.offset + each.nbytes]
            return data.view(each.dtype).as_strided(each.shape, each.strides)

    return Unpickler(io.BytesIO(manifest.structure)).load()


def _read_manifest(file: MemoryFile) -> _Manifest | None:
    prefix = np.zeros(_PREFIX.size, np.uint8)
    read_into(file, 0, prefix)
    size, checksum = _PREFIX.unpack(prefix.data)
    data = np.empty(min(size, file.size), np.uint8)
    if (
        not read_into(file, _PREFIX.size, data)
        or xxh3_64_intdigest(data.data, _VERSION) != checksum
    ):
        return None
    manifest: _Manifest = pickle.loads(data.data)
    return manifest


def _each_piece(
    work: Callable[[int, Tensor], T],
    nbytes: int,
    device: torch.device,
    stage: str,
    progress: Progress,
) -> list[T]:
    """``work`` gets a piece's offset, and a buffer of its size on the host."""
    starts, results = range(0, nbytes, _PIECE_BYTES), dict[int, T]()

    def run(stripe: int) -> None:
        buffer = torch.empty(min(_PIECE_BYTES, nbytes), dtype=torch.uint8)
        buffer = buffer.pin_memory() if device.type == "cuda" else buffer
        for start in starts[stripe::STRIPES]:
            results[start] = work(start, buffer[: nbytes - start])
            progress(stage, len(results), len(starts))

    with ThreadPoolExecutor(STRIPES) as threads:
        list(threads.map(run, range(min(STRIPES, len(starts)))))
    return [results[start] for start in starts]


def _place(segment: Segment, start: int) -> tuple[MemoryFile, int]:
    row, stripe = divmod(start // _PIECE_BYTES, STRIPES)
    return segment.stripes[stripe], row * _PIECE_BYTES


def _span(tensor: Tensor) -> Tensor:
    """The bytes from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.as_strided((count,), (1,)).view(torch.uint8)
