import subprocess
import sys
from pathlib import Path

from tests.support.checkpoints import tiny_checkpoint

SCRIPT = Path(__file__).parents[2] / "scripts" / "benchmarks" / "chaos.py"


def test_a_short_chaos_run_loses_changes_and_leaks_nothing():
    command = [sys.executable, SCRIPT, "--model", tiny_checkpoint(), "--faults", "4", "--seed", "7"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
