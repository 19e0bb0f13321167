"""Where the embedded Ray's workers come from, and what they have imported by then."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ray

from shardwell.cluster.placement import fork_server, head
from shardwell.cluster.placement.connection import lease
from tests.support.served import until

HEAVY = {"torch", "triton", "numba", "transformers", "huggingface_hub", "fastapi"}
PLAIN, RANK = "shardwell::fork-server", "shardwell::fork-server for ranks"


def describe(**options):
    """A new worker's account of itself."""

    @ray.remote(num_cpus=0, max_calls=1, max_retries=0)
    def account():
        return {
            "parent": " ".join(psutil.Process().parent().cmdline()).strip(),
            "parent_pid": os.getppid(),
            "modules": set(sys.modules),
            "env": dict(os.environ),
            "leads_group": os.getpgid(0) == os.getpid(),
            "oom_score": Path("/proc/self/oom_score_adj").read_text(),
            "child_status": subprocess.call(["false"]),
            "rank_options": fork_server.rank_options(),
        }

    return ray.get(account.options(**options).remote(), timeout=120)


def forked_by(server, **options):
    """On a busy machine, the first may not wait for the server's imports."""
    return until(lambda: (found := describe(**options))["parent"] == server and found)


class TestOnOneRay:
    @pytest.fixture(scope="class")
    @classmethod
    def plain(cls):
        held = lease("local")
        yield forked_by(PLAIN)
        held.release()

    def test_each_kind_of_worker_has_its_own_imports_done_and_no_others(self, plain):
        ours = ["cluster.driver.actor", "cluster.gateway.actor", "workers.actor"]
        assert plain["modules"] >= {f"shardwell.{name}" for name in ours}
        assert plain["modules"] & HEAVY == set()
        assert forked_by(RANK, **plain["rank_options"])["modules"] & HEAVY == {"torch"}

    def test_without_a_server_a_worker_starts_by_itself_and_is_no_different(self, plain):
        # By pid: another Ray under this process has servers of the same names.
        server = psutil.Process(plain["parent_pid"])
        for_ranks = psutil.Process(forked_by(RANK, **plain["rank_options"])["parent_pid"])
        server.suspend()
        started = describe()
        server.kill()
        until(lambda: not for_ranks.is_running())
        assert "raylet" in started["parent"]
        assert "raylet" in describe(**plain["rank_options"])["parent"]
        for fact in ("env", "leads_group", "oom_score", "child_status"):
            assert plain[fact] == started[fact], fact


def test_a_server_retires_when_what_it_imported_changes_or_a_thread_runs(tmp_path):
    program = """
import mmap, sys, threading, time
from shardwell.cluster.placement.fork_server import obstacle
file, since = sys.argv[1], float(sys.argv[2])
print(obstacle([file], since + 60), obstacle([file], since - 60), sep="\\n")
print(obstacle([file + "gone"], since + 60))
with open(sys.argv[3], "r+b") as driver, mmap.mmap(driver.fileno(), 0):
    print(obstacle([], since))
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
print(obstacle([], since))
"""
    (module := tmp_path / "module.py").touch()
    os.utime(module, (0, 0))  # as an installer may
    (driver := tmp_path / "libcuda.so.1").write_text("a stand-in")
    command = [sys.executable, "-c", program, module, str(time.time()), driver]
    output = subprocess.check_output(command, text=True)
    unchanged, changed, gone, with_cuda, threaded = output.splitlines()
    assert unchanged == "None" and "CUDA's driver" in with_cuda and "thread" in threaded
    assert changed.endswith("module.py has changed") and gone.endswith("gone has changed")


@pytest.mark.parametrize(
    ("module", "later"),
    [("cli.main", {"ray", "numpy", "aiohttp"}), ("placement.head", {"pydantic", "numpy"})],
)
def test_the_start_of_ray_waits_for_no_import_that_can_come_later(module, later):
    program = f"import sys, shardwell.cluster.{module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert (HEAVY | later).isdisjoint(imported)


def test_a_gateway_has_transformers_read_its_models_sources_once():
    program = """
import sys
from shardwell.workers.checkpoint.tokenizer.loading import import_without_torch
sys.addaudithook(lambda event, args: event == "open" and print(args[0]))
import_without_torch()
"""
    opened = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert sum(path.endswith("/modeling_llama.py") for path in opened) <= 1 < len(opened)


def test_a_silent_or_malformed_request_for_a_runtime_env_holds_up_no_other():
    label = fork_server.RANK_LABEL.encode()
    with socket.create_server(("127.0.0.1", 0)) as agent, contextlib.ExitStack() as peers:

        def send(request):
            peer = peers.enter_context(socket.create_connection(agent.getsockname(), 60))
            peer.sendall(request)
            head._accept(agent)
            return peer

        silent = send(b"")
        for headers in b"Content-Length: x\r\n", b"A: b\r\n" * 101:
            assert send(b"POST / HTTP/1.1\r\n%s\r\n" % headers).recv(99) == b""
        asking = send(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(label), label))
        assert asking.recv(99).startswith(b"HTTP/1.1 200")
        assert not select.select([silent], [], [], 0)[0]
