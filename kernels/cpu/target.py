"""What the compiled code and the Python that calls it agree on. Free of torch and of Numba."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import llvmlite.binding as llvm

#: Keys that attention scores between two updates of its running softmax.
KEY_CHUNK = 256

#: Floats between two rows of a chunk's scores, which then fall in different sets of a cache.
SCORE_STRIDE = KEY_CHUNK + 16

#: A row's chunks are dealt in turn to this many softmaxes, which are merged at the end. Threads can
#: then share a long context and still get the very sums that one thread would.
KEY_PARTS = 8

#: Weights, keys or values that are widened to float32 at a time, to stay in the L1 cache.
STRIP_FLOATS = 6144

#: Rows that a wide target multiplies by one panel in a single tile, as it streams in from memory.
STREAMED_ROWS = 8

#: Keys between two updates of the running softmax over a latent cache.
LATENT_CHUNK = 32

#: Bins of the histogram with which sampling finds a threshold.
HISTOGRAM_BINS = 2048

#: Bytes between words that different cores write. Cores fetch cache lines in pairs.
LINE_BYTES = 128

#: Lines of a team's shared state, besides the one that each thread has.
TEAM_LINES = 6

#: Bytes that a rank hands to its peers in one round of a collective.
SLOT_BYTES = 128 * 1024

#: Activations that are rounded to int8 share a scale in spans of this many, or of half as many if
#: that does not divide the weights' groups.
SPAN = 32

ByteDot = Literal["vnni", "avx2", "sdot", "neon"]


@dataclass(frozen=True)
class Target:
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str
    panel: int  # outputs of a matrix that are packed, and computed, side by side
    tile_rows: int  # of activations that meet a panel at once: 5 or 6, as many as registers hold

    @property
    def wide(self) -> bool:
        """Whether it has the registers for a tile across two panels, as AVX-512 has."""
        return self.panel == 32

    @property
    def strip(self) -> int:
        """Columns of a float32 tile."""
        return 2 * self.panel if self.wide else self.panel

    @property
    def byte_dot(self) -> ByteDot | None:
        """How it multiplies bytes. None where that would be no faster than floats."""
        features = self.features.split(",")
        if self.triple.startswith(("aarch64", "arm64")):
            return "sdot" if "+dotprod" in features or self.cpu.startswith("apple") else "neon"
        if "+avx512vnni" in features or "+avxvnni" in features:
            return "vnni"
        return "avx2" if "+avx2" in features and "+avx512f" not in features else None

    @property
    def zen(self) -> bool:
        return self.cpu.startswith("znver")

    @property
    def bfloat16_dot(self) -> bool:
        """Whether it multiplies bfloat16 faster than floats. Intel's vector units do not."""
        return "+avx512bf16" in self.features.split(",") and self.zen

    def arithmetic(self, format: str) -> str:
        """The format of the kernels that multiply by dense weights or cached values of this one."""
        return "bfloat16_pairs" if format == "bfloat16" and self.bfloat16_dot else format

    def pairs(self, element: str, width: int) -> bool:
        """Whether a run is read as 32-bit pairs, giving its even elements and then its odd ones.

        A shift and a mask then widen two registers of bfloat16, in half the usual instructions.
        """
        return element == "bfloat16" and width >= self.panel

    def machine(self) -> llvm.TargetMachine:
        reloc = "static" if self.triple.startswith("x86") else "default"
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True
        )


@cache
def host_target() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on every system; the processor's name then implies them
        features = ""
    panel = 32 if "+avx512f" in features.split(",") else 16
    triple = llvm.get_process_triple()
    tile_rows = 6 if triple.startswith("x86") else 5
    return Target(triple, llvm.get_host_cpu_name(), features, panel, tile_rows)


@dataclass(frozen=True)
class PanelFormat:
    """How a matrix is stored.

    A matrix is a run of panels. A panel holds, input by input, the weights of ``Target.panel``
    outputs, so that a matmul reads memory once and in order. In a quantised panel each group of
    inputs is preceded by its outputs' scales, float32 or for FP4 e4m3, and then their zero points.
    """

    bits: int
    quantized: bool = False
    zero_bytes: int = 0
    scale_bytes: int = 4
    integer: bool = False  # activations are rounded to int8, and multiplied as integers
    paired: bool = False  # activations are rounded to bfloat16, and two inputs share each word

    def header_bytes(self, panel: int) -> int:
        return panel * (self.scale_bytes + self.zero_bytes) if self.quantized else 0

    def panel_bytes(self, panel: int, columns: int, group_size: int) -> int:
        if self.paired:
            columns += columns % 2
        return columns // group_size * self.header_bytes(panel) + columns * panel * self.bits // 8


FORMATS = {
    "float32": PanelFormat(32),
    "bfloat16": PanelFormat(16),
    "float16": PanelFormat(16),
    "bfloat16_pairs": PanelFormat(16, paired=True),
    "int4": PanelFormat(4, quantized=True, zero_bytes=1),
    "int8": PanelFormat(8, quantized=True, zero_bytes=2),
    "w4a8": PanelFormat(4, quantized=True, zero_bytes=1, integer=True),
    "w8a8": PanelFormat(8, quantized=True, zero_bytes=2, integer=True),
    "fp8": PanelFormat(8, quantized=True),
    "fp4": PanelFormat(4, quantized=True, scale_bytes=1),
    "e4m3": PanelFormat(8),  # of a KV cache only
}


def rounded_words(columns: int, group_size: int) -> int:
    """The 32-bit words of a row of activations, as ``native.integer`` rounds it."""
    span = SPAN // 2 if group_size % SPAN else SPAN
    return columns // group_size + columns // span + columns // 4


def paired_words(columns: int) -> int:
    """The same, for ``native.paired``. An odd number of lines spreads rows over a cache."""
    return ((columns + 31) // 32 | 1) * 16


@dataclass(frozen=True)
class Unit:
    """Kernels that are compiled, cached and loaded together."""

    modules: tuple[str, ...]  # in ``native``
    target: Target
    format: str = "float32"  # of the matrices or the KV cache
