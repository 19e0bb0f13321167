"""Two processes that do the imports once, while Ray starts, and fork the embedded Ray's workers.

Importing is most of a start: each actor would spend a second on Ray and Shardwell, and each rank
more on torch. Only the ranks' server has torch. A server has one thread, joins no Ray and touches
no device, so its forks share nothing but pages that the kernel copies on a write.
"""

import contextlib
import ctypes
import marshal
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from shardwell.cluster.placement import fork_client
from shardwell.core import ray_private
from shardwell.core.process import large_imports

#: A raylet says nothing of the actor that it wants a process for, except for its ``runtime_env``.
RANK_LABEL = "SHARDWELL_RANK_PROCESS"

# None may import a library that reads a deployment's variables as it loads, as the hubs' clients
# and Triton do: the deployment is not known yet.
PLAIN_MODULES = (ray_private.WORKER_MODULE, "shardwell.cluster.control.controller")
RANK_MODULES = ("shardwell.workers.runner", "shardwell.parallel.rendezvous")

_IMPORT_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # else numpy starts threads
_PR_SET_PDEATHSIG = 1
_OOM_SCORE = "1000"  # as a raylet sets its own children's, so that the kernel spares Ray's servers

_Request = tuple[Sequence[str], dict[str, str]]  # a worker's command and environment

_is_fork = False


def rank_options() -> dict[str, Any]:
    """Ray's options for an actor that will import torch. On any other Ray there are none."""
    return {"runtime_env": {"env_vars": {RANK_LABEL: "1"}}} if _is_fork else {}


def launcher(folder: str) -> list[str]:
    """What goes before the script in the raylet's command for a worker."""
    return [sys.executable, "-I", "-S", fork_client.__file__, folder]


def start(folder: str, unwanted: Sequence[int]) -> None:
    """Fork the servers, without these descriptors. They end with this process.

    Call it before any thread starts, and outside any ``try``: workers exit through this call.
    """
    plain = _listen(Path(folder, fork_client.PLAIN_SOCKET))
    rank = _listen(Path(folder, fork_client.RANK_SOCKET))
    if _fork_dependant():
        plain.close()
        rank.close()
        return
    try:
        for descriptor in unwanted:
            os.close(descriptor)
        request = _serve(plain, rank)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    _become_worker(*request)
    sys.exit()


def _listen(path: Path) -> socket.socket:
    return socket.create_server(str(path), family=socket.AF_UNIX)


def _fork_dependant() -> int:
    parent = os.getpid()
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != parent:
            os._exit(0)
    return child


def _serve(plain: socket.socket, rank: socket.socket) -> _Request:
    """Returns only in a fork that is to be a worker."""
    since = time.time()
    os.environ.update(_IMPORT_ENV | dict(os.environ), CUDA_VISIBLE_DEVICES="")
    ray_private.set_title("shardwell::fork-server")
    _preload(PLAIN_MODULES)
    if _fork_dependant():
        rank.close()
        return _fork_on_request(plain, since)
    plain.close()
    ray_private.set_title("shardwell::fork-server for ranks")
    _preload(RANK_MODULES)
    return _fork_on_request(rank, since)


def _preload(modules: Sequence[str]) -> None:
    with large_imports():
        for module in modules:
            import_module(module)


def _fork_on_request(listener: socket.socket, since: float) -> _Request:
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    files = [file for file in loaded if file and os.path.isfile(file)]
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while True:
        with listener.accept()[0] as client:
            if why := obstacle(files, since):
                print(f"Workers do their own imports from now on: {why}.", flush=True)
                os._exit(0)
            if os.fork():
                continue
            listener.close()
            try:
                client.sendall(b"?")
                request: _Request = marshal.loads(client.makefile("rb").read())
            except (OSError, EOFError):  # the client has given up
                os._exit(0)
            return request


def obstacle(files: Sequence[str], since: float) -> str | None:
    """Why a fork of this process would differ from a new one that imported these files."""
    if len(os.listdir("/proc/self/task")) > 1:
        return "a library has started a thread, which a fork would lack"
    if "/libcuda.so" in Path("/proc/self/maps").read_text():
        return "a library has loaded CUDA's driver, which a fork could not use"
    for file in files:  # a Ray that `deploy` started can outlast an upgrade
        with contextlib.suppress(OSError):
            if os.stat(file).st_ctime < since:
                continue
        return f"{file} has changed"
    return None


def _become_worker(command: Sequence[str], env: dict[str, str]) -> None:
    global _is_fork
    _is_fork = True
    os.setpgid(0, 0)  # the raylet kills a dead worker's whole group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        score = env.get("RAY_worker_oom_score_adjustment", _OOM_SCORE)
        Path("/proc/self/oom_score_adj").write_text(score)
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    ray_private.run_worker(command)
