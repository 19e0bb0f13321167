"""A long prompt gives gibberish, and a longer one kills the server: neither, here."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.served import Served, until

LENGTH = 131_072
YARN = '{"rope_type": "yarn", "factor": 4.125, "original_max_position_embeddings": 32768}'
SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32768}
KV_BYTES = LENGTH * 2 * 16 * 4  # on each rank: K and V of one float32 head


@pytest.fixture(scope="module")
def served():
    flags = ["-tp", 2, "--rope-scaling", YARN, "--max-model-len", LENGTH + 64]
    flags += ["--rope-scaling-policy", "when_needed"]
    with Served(tiny_checkpoint(**SHAPE), *flags) as served:
        yield served


def complete(served, length, max_tokens=2):
    prompt = [3 + index * index % 251 for index in range(length)]
    extra = {"ignore_eos": True}
    return served.client.completions.create(
        model=served.model, prompt=prompt, max_tokens=max_tokens, extra_body=extra, timeout=500
    )


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM"))


def test_a_prompt_that_is_too_long_gets_both_numbers(served):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(served, 140_000)
    message = str(refusal.value).replace(",", "")
    assert "140000" in message and str(LENGTH + 64) in message


def test_a_128k_prompt_runs_in_bounded_memory_beside_other_streams(served):
    complete(served, 2048)
    workers = [worker["pid"] for worker in served.status()["replicas"][0]["workers"]]
    before = [peak_bytes(pid) for pid in workers]

    def prefills():
        return served.status()["replicas"][0]["load"]["prefills"]

    with ThreadPoolExecutor() as pool:
        long = pool.submit(complete, served, LENGTH)
        (first,) = until(prefills)
        assert complete(served, 10, max_tokens=20).usage.completion_tokens == 20
        (later,) = prefills()
        assert first["done"] < later["done"] < later["total"] == LENGTH
        usage = long.result().usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (LENGTH, 2)
    # One chunk's scores against the whole context would take 256 MiB.
    for pid, peak in zip(workers, before, strict=True):
        assert peak_bytes(pid) - peak < KV_BYTES + 16 * 2**20
    assert served.status()["incidents"] == []
