"""`shardwell serve` from start to end."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.served import PATIENT, Served, alive, shardwell, until

ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}


def test_openai_client_gets_a_streamed_answer_from_two_workers(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    stream = smol.client.chat.completions.create(
        model=smol.model, messages=question, temperature=0, max_tokens=20, stream=True
    )
    pieces = [chunk.choices[0].delta.content for chunk in stream]
    assert len(pieces) > 2 and "Paris" in "".join(filter(None, pieces))
    assert "rank 1 (CPU): loading" in smol.log()
    assert [worker["rank"] for worker in smol.status()["replicas"][0]["workers"]] == [0, 1]


def test_status_finds_an_embedded_instance(smol):
    printed = json.loads(shardwell("status", smol.name, "--json").stdout)
    assert printed.keys() == smol.status().keys()
    assert (printed["state"], printed["gateway"]) == ("ready", smol.status()["gateway"])


def test_only_workers_and_their_fork_server_import_torch(smol):
    status = smol.status()
    (replica,) = status["replicas"]
    users = {
        process.pid
        for process in [psutil.Process(smol.process.pid), *smol.descendants()]
        if any("libtorch" in region.path for region in process.memory_maps())
    }
    forkers = {each.pid for each in smol.descendants() if "for ranks" in " ".join(each.cmdline())}
    assert len(forkers) <= 1 and users == forkers | {worker["pid"] for worker in replica["workers"]}


def test_every_socket_is_on_loopback_and_sigkill_leaves_no_process_even_a_frozen_one():
    with Served(tiny_checkpoint(), "-tp", 2) as served:  # a folder, so no hub is asked
        processes = [psutil.Process(served.process.pid), *served.descendants()]
        sockets = [each for process in processes for each in process.net_connections()]
        addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
        assert len(sockets) > 10 and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

        pids = [process.pid for process in served.descendants()]
        workers = [worker["pid"] for worker in served.status()["replicas"][0]["workers"]]
        assert set(workers) < set(pids)
        os.kill(workers[0], signal.SIGSTOP)
        served.process.kill()
        until(lambda: not any(map(alive, pids)), 30)


def test_sigterm_finishes_the_answers_under_way():
    with Served(tiny_checkpoint(), watchdog=PATIENT) as served:
        pids = [process.pid for process in served.descendants()]
        (worker,) = served.status()["replicas"][0]["workers"]
        stream = served.client.completions.create(model=served.model, stream=True, **ENDLESS)
        next(stream)
        os.kill(worker["pid"], signal.SIGSTOP)
        served.process.terminate()
        until(lambda: "Finishing" in served.log())
        os.kill(worker["pid"], signal.SIGCONT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert served.process.wait(60) == 0 and "Traceback" not in served.log()
        assert not any(map(alive, pids))


def test_a_spent_restart_budget_fails_the_waiting_and_exits_non_zero():
    with Served(tiny_checkpoint(), watchdog=PATIENT | {"max_restarts": 0}) as served:
        (worker,) = served.status()["replicas"][0]["workers"]
        os.kill(worker["pid"], signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(served.client.completions.create, model=served.model, **ENDLESS)
            until(lambda: served.status()["replicas"][0]["load"]["running"])
            served.process.send_signal(signal.SIGSTOP)  # or it exits before /live can be asked
            os.kill(worker["pid"], signal.SIGKILL)
            with pytest.raises(openai.InternalServerError, match="max_restarts"):
                answer.result()
        assert served.get("/live").status_code == 503
        served.process.send_signal(signal.SIGCONT)
        assert served.process.wait(60) == 1
        assert "rank 0" in served.log() and "Traceback" not in served.log()
        assert "raylet" not in served.process.stdout.read() + served.log()


def test_a_taken_port_is_a_short_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = shardwell("serve", tiny_checkpoint(), "--device", "cpu", "--port", port)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"127.0.0.1:{port}: Address already in use" in done.stderr
