"""The GPU kernels as compiled, against the reference in bfloat16, with bounds and race checks.

Programs that store the same value to one address do not race.
"""

from importlib.util import find_spec

import pytest

from shardwell.kernels.conformance import cases
from tests.support.gpu_process import triton_process
from tests.support.tools import CHECKOUT

pytest.importorskip("triton", minversion="3.7")
pytestmark = pytest.mark.skipif(not find_spec("ttsem"), reason="scripts/test.sh installs ttsem")


@pytest.fixture(scope="module")
def call():
    with triton_process("tests.support.gpu_ir", interpret=False) as call:
        yield call


@pytest.mark.parametrize("name", cases(tiny=True))
def test_bfloat16_matches_the_reference_with_no_race_or_stray_access(call, name):
    call("conform", name)


@pytest.mark.parametrize(
    ("method", "name"), [("grouped_mm", "experts, GELU"), ("dependent_launch", "experts, fp8")]
)
def test_so_do_the_kernels_of_candidates(call, method, name):
    call("conform_with", method, name)


@pytest.mark.parametrize("kind", ["race", "oob_read"])
def test_a_planted_fault_fails_at_its_line(call, kind):
    lines = (CHECKOUT / "tests/support/gpu_ir.py").read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# planted: {kind}")]
    with pytest.raises(AssertionError, match=rf"^{kind} in \w+, line {number}\n"):
        call("launch_planted", kind)


def test_a_launch_that_was_not_checked_for_races_fails(call):
    with pytest.raises(AssertionError, match="too large to be checked for races"):
        call("launch_race_beyond_the_access_log")
