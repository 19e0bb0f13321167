"""The GPU check on emulated cards, which also holds the engine to transformers in bfloat16."""

import json
import os

import pytest

from shardwell.cluster.gpu_check.supervisor import SECTIONS
from tests.support.emulated import machine
from tests.support.served import shardwell


def gpu_check(gpus, env, *flags):
    report = gpus.folder / "report.json"
    flags = "--tiny", "--minutes", 20, "--json", report, *flags
    done = shardwell("gpu-check", *flags, env=os.environ | env, timeout=900)
    return done, json.loads(report.read_text())["findings"]


@pytest.mark.timeout(900)
def test_it_passes_on_two_cards():
    gpus, env = machine(2)
    # The start_up section runs a worker's kernel check anyway, so the drills need not.
    done, findings = gpu_check(gpus, env | {"SHARDWELL_CHECK_KERNELS": "0"})
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {(finding["section"], finding["status"]) for finding in findings}
    assert outcomes == {(name, "skipped" if name == "shared_card" else "ok") for name in SECTIONS}
    details = {finding["name"]: finding["detail"] for finding in findings}
    models = "int4", "FP8", "LoRA", "Gemma 4", "Qwen3.5", "Nemotron-H", "DeepSeek", "gpt-oss"
    for name in "with graphs", *(f"{each} with graphs" for each in models):
        assert details[name].startswith("bfloat16, logprobs within")
    assert details["piecewise against eager"].startswith("bfloat16, logprobs within")
    assert all(details[name].endswith("accepted") for name in ("a draft model", "an MTP head"))
    assert "without graphs" in details["a mixed step"]
    assert "illegal memory access" in details["recovery from a poisoned context"]
    assert "Plain torch" not in done.stdout
    assert "% of the" in details["linear, int4: 1 rows"]


def test_two_ranks_can_share_one_card():
    done, findings = gpu_check(*machine(1), "--only", "peer_kill", "shared_card")
    assert [finding["status"] for finding in findings] == ["skipped", "ok"], (
        done.stdout + done.stderr
    )


def test_a_fault_costs_only_its_own_case():
    gpus, env = machine(1, defects={"_embed": "faults", "_silu_mul": "wrong"})
    done, findings = gpu_check(
        gpus, env, "--only", "kernels", "--case", "embed", "narrow", "silu", "route"
    )
    statuses = {finding["name"]: finding["status"] for finding in findings}
    assert statuses == {
        "embed": "failed",
        "norms, narrow": "ok",
        "silu_mul": "failed",
        "route": "ok",
    }
    assert "illegal memory access" in findings[0]["detail"] and done.returncode == 1
