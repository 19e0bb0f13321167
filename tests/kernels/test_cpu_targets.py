"""Other processors: the tile shapes of AVX-512 and NEON are run here, and code for them is read."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from shardwell.kernels.arguments import Rope
from shardwell.kernels.conformance import cases
from shardwell.kernels.cpu import CpuKernels, units
from shardwell.kernels.cpu.library import compile_unit, load
from shardwell.kernels.cpu.matrices import Packer
from shardwell.kernels.cpu.mixers import Mixers
from shardwell.kernels.cpu.target import Target, Unit, host_target
from shardwell.kernels.shapes import HeadLayout
from tests.support.batches import span_batch
from tests.support.integer_matmul import INTEGER_CHECKS, conform

# The panels of AVX-512 and the tile height of NEON, on the plainest instructions that this host
# has: on x86 that is SSE2, without FMA or float16.
PLAIN = replace(host_target(), cpu="generic", features="", panel=32, tile_rows=5)
AVX512 = Target("x86_64-unknown-linux-gnu", "icelake-server", "", panel=32, tile_rows=6)
AVX2 = replace(host_target(), cpu="haswell", features="+avx2,+fma,+f16c", panel=16)
ZEN4 = replace(AVX512, cpu="znver4")
NEON = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", panel=16, tile_rows=5)

CASES = {
    name: check
    for name, check in cases(tiny=True).items()
    if not re.search("int8|fp8|many rows", name)
}


@pytest.fixture(scope="module")
def plain():
    load(
        *units.common_units(PLAIN),
        *(units.matrix_unit(PLAIN, name) for name in ("bfloat16", "int4", "fp4")),
        units.attention_unit(PLAIN, "bfloat16"),
        units.routing_unit(PLAIN),
        units.recurrent_unit(PLAIN),
        units.latent_unit(PLAIN, "bfloat16"),
        Unit(("rope",), PLAIN, "float16"),
    )
    return CpuKernels(torch.bfloat16, threads=2, target=PLAIN)


@pytest.mark.parametrize("name", CASES)
def test_conforms(plain, name):
    conform(plain, name)


@pytest.mark.skipif("+avx2" not in host_target().features, reason="needs AVX2")
@pytest.mark.parametrize("name", [name for name in INTEGER_CHECKS if "int8" in name])
def test_int8_does_not_saturate_without_vnni(plain, monkeypatch, name):
    monkeypatch.setattr(plain, "_packer", Packer(AVX2, plain.dtype, plain._launcher))
    INTEGER_CHECKS[name](plain)


def use_rope_alone(kernels, monkeypatch, target, name):
    """Which compiles faster than with attention."""
    mixers = Mixers(target, kernels._launcher)
    monkeypatch.setattr(mixers, "_library", lambda *_: load(Unit(("rope",), target, name)))
    monkeypatch.setattr(kernels, "_mixers", mixers)
    monkeypatch.setattr(kernels, "_target", target)


def test_float16_is_rounded_as_torch_rounds_it_without_instructions_for_that(plain, monkeypatch):
    use_rope_alone(plain, monkeypatch, PLAIN, "float16")
    monkeypatch.setattr(plain, "dtype", torch.float16)
    edges = [0.0, -0.0, 3e-8, 1e-7, 6e-5, 1 + 2**-11, 1 + 3 * 2**-11, 65504, 65520, -1e9, torch.inf]
    values = torch.cat([torch.tensor([*edges, torch.nan]), torch.randn(500) * 100])
    heads = HeadLayout(1, 1, len(values), 1)
    cache = plain.allocate_cache(1, heads)
    still = Rope(torch.ones(1, 1), torch.zeros(1, 1))
    plain.rope_and_cache(values.repeat(1, 3), cache, span_batch(0, 1), heads, still)
    stored = cache.values[0, 0, 0]
    torch.testing.assert_close(stored, values.half(), atol=0, rtol=0, equal_nan=True)


def test_blocks_are_copied_where_keys_are_stored_in_pairs(plain, monkeypatch):
    """As bfloat16 keys are under the narrower panels of AVX2 and NEON."""
    use_rope_alone(plain, monkeypatch, replace(PLAIN, panel=16), "bfloat16")
    CASES["attention, copied blocks"](plain)


@pytest.fixture(scope="module")
def listings():
    wanted = {
        "avx512": Unit(("matmul",), AVX512, "bfloat16"),
        "zen4": Unit(("matmul",), ZEN4, "bfloat16_pairs"),
        "neon": Unit(("matmul", "collectives"), NEON, "bfloat16"),
    }
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda unit: compile_unit(unit, ["--assembly"]).decode(), wanted.values())
        return dict(zip(wanted, found, strict=True))


@pytest.mark.parametrize(
    ("name", "multiply_add", "count", "stack"),
    [
        ("avx512", r"vfmadd\w+\s.*%zmm", 48, r"\(%rsp\)"),
        ("zen4", r"vdpbf16ps\s.*%zmm", 16, r"\(%rsp\)"),
        ("neon", r"fmla\s+v\d+\.4s", 40, r"\[sp"),
    ],
)
def test_the_tallest_tile_stays_in_full_width_registers(listings, name, multiply_add, count, stack):
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t\S+\s+.*\1\n", listings[name], re.MULTILINE)
    tallest = [body for _, body in loops if len(re.findall(multiply_add, body)) == count]
    assert tallest
    assert not any(re.search(stack, body) for body in tallest)


def test_collectives_order_memory_on_arm(listings):
    assert re.search(r"\tstlr\s", listings["neon"])
    assert re.search(r"\tldar\s", listings["neon"])
