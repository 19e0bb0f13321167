"""The GPU check, in the modes that need no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.tools import succeeds

SCRIPTS = Path(__file__).parents[2] / "scripts"


def gpu_check(tmp_path, *flags):
    command = [sys.executable, SCRIPTS / "gpu_check.py", "--json", tmp_path / "report.json", *flags]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    return done, json.loads((tmp_path / "report.json").read_text())


def test_the_tiny_mode_passes_every_section(tmp_path):
    done, report = gpu_check(tmp_path, "--tiny")
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {(finding["section"], finding["status"]) for finding in report["findings"]}
    sections = ["machine", "collectives", "engine", "tensor_parallel", "speed", "kernels"]
    assert outcomes == {("poison", "skipped"), *((section, "ok") for section in sections)}
    assert "one stream, int4" in done.stdout


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done, report = gpu_check(tmp_path)
    assert done.returncode == 1
    [finding] = report["findings"]
    assert "--tiny" in finding["detail"]


def test_a_section_that_runs_out_of_time_does_not_stop_the_next(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from gpu_checks import supervisor

    monkeypatch.setitem(supervisor.SECTIONS, "engine", 0)
    findings = supervisor.run_sections(["engine", "poison"], tiny=True)
    assert [(f.section, f.status) for f in findings] == [
        ("engine", "failed"),
        ("poison", "skipped"),
    ]


def test_the_poison_drill_recovers_from_a_wild_write_on_a_cpu(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from gpu_checks import poison

    said = succeeds(sys.executable, poison.DRILL, "cpu")
    assert "replaced rank 0" in said and "the same tokens" in said
