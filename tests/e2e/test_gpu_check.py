"""The GPU check, in the modes that need no GPU. ``tests/emulated`` runs the rest."""

import json
import os
import re
import subprocess
import sys

from shardwell.cluster.gpu_check import supervisor
from tests.support.served import shardwell
from tests.support.tools import CHECKOUT


def gpu_check(tmp_path, *flags, **env):
    script, report = CHECKOUT / "scripts/gpu_check.py", tmp_path / "report.json"
    command = [sys.executable, script, "--json", report, *flags]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **env}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    return done, json.loads(report.read_text())


def test_the_tiny_mode_passes_every_section(tmp_path):
    done, report = gpu_check(tmp_path, "--tiny", "--minutes", "20")
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {finding["section"]: finding["status"] for finding in report["findings"]}
    assert outcomes == dict.fromkeys(supervisor.SECTIONS, "ok") | dict.fromkeys(
        ["start_up", "candidates", "shared_card"], "skipped"
    )
    assert "one stream, int4" in done.stdout
    assert re.search("poison: .*Segmentation fault; replaced rank 0", done.stdout)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done, report = gpu_check(tmp_path)
    assert done.returncode == 1
    [finding] = report["findings"]
    assert "--tiny" in finding["detail"]


def test_a_missing_package_costs_only_the_sections_that_need_it(tmp_path):
    absent = "msgspec", "ray", "psutil", "pydantic", "typer", "rich", "pynvml"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({absent})"
    )
    sections = "--only", "kernels", "engine", "kernel_speed"
    done, report = gpu_check(tmp_path, "--tiny", *sections, PYTHONPATH=str(tmp_path))
    [failure] = [finding for finding in report["findings"] if finding["status"] != "ok"]
    assert failure["section"] == "engine" and "ModuleNotFoundError" in failure["detail"]
    assert len(report["findings"]) > 50 and done.returncode == 1


def test_cases_can_be_listed_and_chosen():
    done = shardwell(
        "gpu-check", "--tiny", "--list", "--only", "kernels", "--case", "sample,", "route"
    )
    names = "sample, one row", "sample, fewer filters", "sample, ties", "sample, NaN", "route"
    assert done.stdout.splitlines() == [f"kernels: {name}" for name in names]


def test_a_section_that_runs_out_of_time_does_not_stop_the_next(monkeypatch):
    monkeypatch.setitem(supervisor.SECTIONS, "kernels", supervisor.SectionLimits(1e-9, 60))
    with supervisor.Supervisor(True, ["embed", "device"]) as running:
        found = [(f.section, f.status) for f in running.run(["kernels", "machine"], 600)]
        assert found == [("machine", "ok"), ("kernels", "ok")]
        assert [f.status for f in running.run(["kernels"], 0)] == ["out of time"]
