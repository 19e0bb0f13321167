"""Real faults in real processes. Each must cost a pause, and change no token."""

import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardwell import LLM, GenerationError, SamplingParams, StructuredOutputsParams
from shardwell.core.sse import read_events
from tests.support import sabotage
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.served import HTTP, alive, shardwell, until

WATCHDOG = {
    "heartbeat_timeout_s": 4,
    "step_timeout_s": 2,
    "rejoin_timeout_s": 2,
    "standby": 0,
    "max_restarts": 100,
    "max_device_faults": 100,
}
HI = [{"role": "user", "content": "Hi"}]
LONG = {"max_tokens": 60, "ignore_eos": True}
WORK = [
    ("greedy", SamplingParams(temperature=0, **LONG)),
    ("seeded", SamplingParams(temperature=1, top_p=0.9, seed=1, logprobs=2, **LONG)),
    ("penalised", SamplingParams(seed=2, frequency_penalty=1, repetition_penalty=1.3, **LONG)),
    (
        "grammar, with a stop string that the fault splits",
        SamplingParams(
            seed=3,
            max_tokens=90,
            stop="0123456789" * 3,
            structured_outputs=StructuredOutputsParams(regex="[A-Z]{4}(0123456789){4}"),
        ),
    ),
    ("a prompt that is still being prefilled. " * 24, SamplingParams(temperature=0, **LONG)),
]
MIDWAY = sabotage.at_step(15)


def run(llm):
    results = llm.generate(*zip(*WORK, strict=True), use_tqdm=False)
    return [(r.outputs[0].token_ids, r.outputs[0].text, r.outputs[0].stop_reason) for r in results]


def pids(llm):
    return [worker.pid for worker in llm.status().replicas[0].workers]


def ready(llm):
    return llm.status().state == "ready"


@pytest.fixture(scope="module")
def llm():
    settings = {"max_num_batched_tokens": 32, "enable_prefix_caching": False, "watchdog": WATCHDOG}
    with LLM(tiny_checkpoint(), device="cpu", tensor_parallel_size=2, port=0, **settings) as llm:
        yield llm


@pytest.fixture(scope="module")
def undisturbed(llm):
    answers = run(llm)
    assert answers[3][2] == "0123456789" * 3
    return answers


@pytest.mark.parametrize(
    ("action", "rank", "kind"),
    [
        (sabotage.kill, 0, "exited"),
        (sabotage.freeze, 1, "frozen"),
        (sabotage.hang, 1, "stuck"),
        (sabotage.raise_bug, 1, "error"),
        (sabotage.raise_cuda_error, 0, "device_error"),
    ],
)
def test_the_rank_at_fault_is_replaced_and_requests_resume(llm, undisturbed, action, rank, kind):
    before, hits = pids(llm), llm.status().counters.host_store_hits
    sabotage.arm(llm, rank, action, MIDWAY)
    assert run(llm) == undisturbed
    assert llm.status().counters.host_store_hits > hits
    after, incident = pids(llm), llm.status().incidents[-1]
    assert after[1 - rank] == before[1 - rank]
    assert after[rank] != before[rank] and not alive(before[rank])
    assert (incident.rank, incident.kind, incident.device) == (rank, kind, "CPU")
    assert incident.requests_resumed == len(WORK) and incident.duration_s > 0
    assert incident.action == f"replaced rank {rank}"
    assert ("stopped by a signal" in incident.cause) == (action is sabotage.freeze)
    assert ("last words" in incident.log) == (action is sabotage.raise_bug)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_new_holder_takes_the_host_store_over_and_nobody_notices(llm, undisturbed, fault):
    def holders():
        return llm.status().replicas[0].host_store.processes

    before, (old,) = llm.status(), holders()
    os.kill(old.pid, fault)
    assert run(llm) == undisturbed
    (new,) = until(lambda: [each for each in holders() if each != old])
    kept = before.replicas[0].host_store
    assert kept.used_bytes > kept.weight_bytes > 0 and not alive(old.pid)
    until(lambda: sabotage.store_bytes(new.pid) >= kept.used_bytes)
    assert llm.status().incident_counts == before.incident_counts


def test_out_of_memory_shrinks_the_budget_and_keeps_the_process(llm, undisturbed):
    before = pids(llm)
    sabotage.arm(llm, 1, sabotage.run_out_of_memory, MIDWAY)
    assert run(llm) == undisturbed
    status = llm.status()
    assert pids(llm) == before and status.replicas[0].load.token_budget == 16
    assert status.incidents[-1].kind == "out_of_memory"


def test_a_slow_step_is_waited_for_when_steps_have_been_slow(llm):
    before = llm.status().incident_counts
    delays = {1: 1, 2: 4}  # the second is twice step_timeout_s
    sabotage.arm(llm, 0, lambda: None, lambda step, n: time.sleep(delays.get(n, 0)) or n > 2)
    llm.generate("slow", SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
    assert llm.status().incident_counts == before


def test_faults_when_idle_and_during_the_recovery(llm, undisturbed):
    url, (survivor, first) = llm.status().endpoint, pids(llm)
    generated = llm.status().counters.generation_tokens
    os.kill(first, signal.SIGKILL)
    (second,) = until(lambda: set(pids(llm)) - {survivor, first})
    os.kill(second, signal.SIGSTOP)
    assert llm.status().state == "recovering"
    assert [HTTP.get(url + path).status_code for path in ("/health", "/live")] == [503, 200]
    assert run(llm) == undisturbed  # these queued meanwhile
    status = llm.status()
    assert [incident.kind for incident in status.incidents[-2:]] == ["exited", "frozen"]
    assert pids(llm)[0] == survivor and not alive(second)
    assert status.counters.generation_tokens > generated
    assert HTTP.get(url + "/health").status_code == 200
    assert 'kind="frozen"' in HTTP.get(url + "/metrics").text


def test_operator_restarts_one_rank(llm):
    before = pids(llm)
    done = shardwell("restart", llm.status().name, "--rank", 1)
    assert done.returncode == 0, done.stderr
    assert pids(llm)[0] == before[0] and not alive(before[1])
    assert llm.status().incidents[-1].kind == "restart"


def test_a_request_that_keeps_killing_workers_fails_alone(llm, undisturbed):
    def poisoned(step, seen):
        return any(new_request.sampling.seed == 666 for new_request in step.new_requests)

    disarm = sabotage.arm_for_good(llm, 1, sabotage.raise_cuda_error, poisoned)
    prompts, params = zip(*WORK[:3], strict=True)
    results = llm.generate(
        ["poison", *prompts], [SamplingParams(seed=666), *params], raise_on_error=False
    )
    disarm()
    error = results[0].outputs[0].error
    assert isinstance(error, GenerationError) and "illegal memory access" in str(error)
    assert [r.outputs[0].token_ids for r in results[1:]] == [ids for ids, _, _ in undisturbed[:3]]


def test_an_adapter_whose_files_are_gone_is_dropped_and_the_rest_go_on(llm, undisturbed, tmp_path):
    folder = shutil.copytree(tiny_adapter(tiny_checkpoint()), tmp_path / "adapter")
    llm.load_adapter("tuned", folder)
    shutil.rmtree(folder)
    sabotage.arm(llm, 1, sabotage.kill, MIDWAY)
    assert run(llm) == undisturbed
    assert "dropped adapter 'tuned'" in llm.status().incidents[-1].action
    with pytest.raises(GenerationError, match=re.escape(str(folder))):
        llm.generate("Hi", model="tuned")
    llm.unload_adapter("tuned")


@pytest.mark.parametrize(
    ("path", "fields", "last"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 60}, "response.incomplete"),
        ("/v1/messages", {"messages": HI, "max_tokens": 60}, "message_stop"),
    ],
    ids=["responses", "messages"],
)
def test_agents_streams_survive_a_killed_worker(llm, path, fields, last):
    def stream():
        body = fields | {"stream": True, "seed": 4, "ignore_eos": True}
        response = HTTP.post(llm.status().endpoint + path, json=body)
        events = [json.loads(event) for event in read_events([response.content])]
        deltas = [event["delta"] for event in events if event["type"].endswith("delta")]
        text = "".join(d if isinstance(d, str) else d.get("text", "") for d in deltas)
        # Pings go by the clock, and are no part of the answer.
        return text, [e["type"] for e in events if not e["type"].endswith(("delta", "ping"))]

    text, outline = stream()
    assert len(text) > 30 and outline[-1] == last
    before = pids(llm)
    sabotage.arm(llm, 1, sabotage.kill, MIDWAY)
    assert stream() == (text, outline)
    assert not alive(before[1]) and llm.status().incidents[-1].requests_resumed == 1


def test_a_dead_gateway_comes_back_on_its_port(llm):
    before = llm.status()
    os.kill(before.gateway.pid, signal.SIGKILL)
    after = until(lambda: (s := llm.status()).gateway not in (None, before.gateway) and s)
    assert after.endpoint == before.endpoint and after.incidents[-1].kind == "gateway_exited"
    until(lambda: HTTP.get(before.endpoint + "/health").status_code == 200)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_handle_and_gateway_survive_their_driver(llm, undisturbed, fault):
    before, workers = llm.status(), pids(llm)
    driver = before.replicas[0].driver.pid
    body = {"model": before.model, "prompt": "greedy", "temperature": 0, **LONG}
    # The new driver keeps the workers, but for one that has been stopped along with the old.
    victims = [driver] if fault == signal.SIGKILL else [driver, workers[1]]
    sabotage.arm(llm, 0, lambda: [os.kill(pid, fault) for pid in victims], sabotage.at_step(25))
    sabotage.slow_down(llm, 0.02)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(HTTP.post, before.endpoint + "/v1/completions", json=body, timeout=200)
        until(lambda: llm.status().replicas[0].load.running)
        assert run(llm) == undisturbed
    assert answer.result().json()["choices"][0]["text"] == undisturbed[0][1]
    after = until(lambda: (status := llm.status()).incidents[-1].duration_s and status)
    incident, kept = after.incidents[-1], set(workers) - set(victims)
    assert incident.kind.startswith("driver_") and {"driver", "tokens"} <= incident.stages.keys()
    assert incident.action == f"restarted the driver; kept {len(kept)} of 2 workers"
    assert kept <= set(pids(llm)) and not any(map(alive, victims))
    assert after.counters.generation_tokens > before.counters.generation_tokens


def processes(status):
    (replica,) = status.replicas
    return [each.pid for each in (status.gateway, replica.driver, *replica.workers)]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(signal.SIGKILL, "controller_exited"), (signal.SIGSTOP, "controller_frozen")],
)
def test_a_new_controller_adopts_all_and_no_stream_notices(llm, undisturbed, fault, kind):
    before = llm.status()
    controller = before.controller.pid
    sabotage.arm(llm, 0, lambda: os.kill(controller, fault), MIDWAY)
    assert run(llm) == undisturbed
    after = until(lambda: kind in (status := llm.status()).incident_counts and status)
    assert not alive(controller) and processes(after) == processes(before)
    assert (after.state, after.endpoint) == ("ready", before.endpoint)
    assert after.incident_counts == before.incident_counts | {kind: 1}
    assert after.incidents[:-1] == before.incidents
    made = after.counters.generation_tokens - before.counters.generation_tokens
    assert 0 <= made - sum(len(ids) for ids, _, _ in undisturbed) < 10  # a stop string is seen late


def test_a_worker_and_the_driver_are_replaced_though_the_controller_dies_with_them(
    llm, undisturbed
):
    for victim in lambda replica: replica.workers[1], lambda replica: replica.driver:
        before = llm.status()
        doomed = before.controller.pid, victim(before.replicas[0]).pid
        sabotage.arm(llm, 0, lambda pids=doomed: [os.kill(pid, 9) for pid in pids], MIDWAY)
        assert run(llm) == undisturbed
        counts = llm.status().incident_counts
        assert sum(counts.values()) == sum(before.incident_counts.values()) + 2
