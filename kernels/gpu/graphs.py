"""CUDA graphs over batch buckets.

A pass of decodes is one graph. With prompt chunks, a mixer's launches depend on how the tokens
divide into sequences, so that pass is captured in pieces, and the mixers are launched between them.
"""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Concatenate, Generic

import torch
from torch import Tensor

from shardwell.core.torch_private import unowned
from shardwell.kernels.arguments import Batch
from shardwell.kernels.gpu.card import ceil_div, power_of_two
from shardwell.kernels.interface import CaptureError, Forward, Output

#: Beyond this many rows, a pass keeps the device busy for longer than its launches take.
LARGEST_BUCKET = 512

#: Launches attention or a recurrence, given the batch, the tensor to fill, and then its inputs.
Mixer = Callable[Concatenate[Batch, Tensor, ...], object]


def bucket(rows: int) -> int | None:
    """1, 2, 4, 8, then steps of 8 up to 32, of 16 up to 256, and of 32 beyond."""
    if rows > LARGEST_BUCKET:
        return None
    if rows <= 8:
        return power_of_two(rows)
    step = 8 if rows <= 32 else 16 if rows <= 256 else 32
    return ceil_div(rows, step) * step


def piecewise_bucket(tokens: int) -> int | None:
    """16, 32, then steps of 64. Few, as each has a graph for every layer, and whole tiles."""
    if tokens > LARGEST_BUCKET:
        return None
    return max(power_of_two(tokens), 16) if tokens <= 64 else ceil_div(tokens, 64) * 64


class Replay(Generic[Output]):
    """A captured pass. Dropping the last reference destroys its graph.

    NCCL waits for the graphs that use a communicator, so drop them before closing it.
    """

    def __init__(self, graph: torch.cuda.CUDAGraph, output: Output, run: object) -> None:
        self.graph = graph
        self._output = output
        self._run = run  # keeps alive the tensors whose addresses the graph holds

    def __call__(self) -> Output:
        self.graph.replay()
        return self._output


@dataclass(frozen=True)
class _Cut:
    """A mixer between two pieces."""

    mixer: Mixer
    group: int  # which of the pass's batches it takes
    # Its result and its inputs. They lie in the graphs' pool, where later layers reuse the memory.
    tensors: list[Tensor]


class PiecewiseReplay:
    """A pass that is captured around its mixers. It is dropped as a ``Replay`` is."""

    def __init__(
        self, graphs: list[torch.cuda.CUDAGraph], cuts: list[_Cut], output: Tensor, run: object
    ) -> None:
        self._graphs = graphs
        self._cuts = cuts
        self._output = output
        self._run = run

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        tokens = batches[0].num_decodes + sum(new for new, _ in batches[0].chunks)
        for graph, cut in zip(self._graphs, self._cuts, strict=False):
            graph.replay()
            cut.mixer(batches[cut.group], *(x[:tokens] for x in cut.tensors))
        self._graphs[-1].replay()
        return self._output


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Destroying an old graph in the middle of a capture would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _blaming_the_capture() -> Iterator[None]:
    """Blames errors on the capture, as the pass has just run, unless memory or the GPU failed."""
    torch.cuda.synchronize()
    try:
        yield
    except RuntimeError as error:
        # Ending a spoilt capture raises too, and says only that it is spoilt.
        first: BaseException = error
        while isinstance(first.__context__, RuntimeError):
            first = first.__context__
        if isinstance(first, torch.OutOfMemoryError):
            raise first from None
        torch.cuda.synchronize()
        raise CaptureError(str(first).strip().partition("\n")[0]) from error


class Recorder:
    """Captures passes into one memory pool. Capture the largest first: the rest then fit in it."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._live: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # of the capture in progress
        self._recording = False
        self._batches: Sequence[Batch] = ()  # only while a pass is captured in pieces
        self._cuts: list[_Cut] = []

    def capture(self, run: Callable[[], Output]) -> Replay[Output]:
        [graph], output = self._record(run)
        return Replay(graph, output, run)

    def capture_piecewise(self, forward: Forward, batches: Sequence[Batch]) -> PiecewiseReplay:
        self._batches = batches
        try:
            graphs, output = self._record(lambda: forward(batches))
            return PiecewiseReplay(graphs, self._cuts, output, (forward, batches))
        finally:
            self._batches, self._cuts = (), []

    def mix(self, mixer: Mixer, batch: Batch, out: Tensor, *inputs: Tensor) -> None:
        """Launch a mixer now, or in a piecewise capture leave it to the replays."""
        if not self._batches:
            mixer(batch, out, *inputs)
        elif self._recording:
            self._end_graph()
            group = [id(each) for each in self._batches].index(id(batch))
            self._cuts.append(_Cut(mixer, group, [unowned(x) for x in (out, *inputs)]))
            self._begin_graph()

    def _record(self, run: Callable[[], Output]) -> tuple[list[torch.cuda.CUDAGraph], Output]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # Compiling, loading modules, NCCL's connections and cuBLAS's workspace for this
            # stream all come with the first use, and none of them may happen in a capture.
            run()
            try:
                with _collector_paused(), _blaming_the_capture():
                    torch.cuda.empty_cache()  # the pool cannot take what torch has cached
                    self._begin_graph()
                    try:
                        output = run()
                    finally:
                        if self._recording:
                            self._end_graph()
                return self._graphs, output
            finally:
                self._graphs = []

    def _begin_graph(self) -> None:
        # A pool dies with its last graph, and torch asserts if its handle is used again. So the
        # pool is borrowed from a living graph, and the first capture after a recovery starts anew.
        sibling = next(iter(self._live), None)
        pool = None if sibling is None else sibling.pool()
        self._graphs.append(torch.cuda.CUDAGraph())
        # In the default mode, a CUDA call from any other thread (NCCL's watchdog polls events)
        # would break the capture.
        self._graphs[-1].capture_begin(pool, capture_error_mode="thread_local")
        self._recording = True

    def _end_graph(self) -> None:
        self._recording = False
        self._graphs[-1].capture_end()
        self._live.add(self._graphs[-1])
