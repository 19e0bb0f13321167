"""The process that runs the embedded Ray and ends all of it when it is no longer needed.

Ray has no public way to start without its dashboard, which queries cloud metadata addresses, or
without its agents. The private hooks that do it are applied here, out of the caller's process.

Usage: ``head OWNER_PID LOCK_FD FOLDER``. It prints the address, then waits for SIGTERM or the
owner's end; or, if the folder has a ``Lifetime``, for that to be over. The death of one of Ray's
servers ends it too, after it has told its watchers why.
"""

import contextlib
import ctypes
import http.client
import os
import selectors
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from shardwell.cluster.placement import fork_server
from shardwell.cluster.placement.embedded import EMBEDDED_LABEL, LOGICAL_CPUS
from shardwell.cluster.placement.folder_keeper import FolderKeeper, FolderTakenError
from shardwell.cluster.placement.lifetime import Lifetime
from shardwell.cluster.placement.ray_watch import Watchers
from shardwell.core import ray_private
from shardwell.core.disk import why_full
from shardwell.core.machine import read_gpus
from shardwell.core.process import large_imports

_PR_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_BYTES = 80 * 2**20  # Ray's minimum; tokens travel inline
_OWNER_POLL_S = 0.2
_REQUEST_S = 10
_REQUEST_BYTES = 1 << 24
_NO_RUNTIME_ENV = b"Shardwell's embedded Ray has no runtime_env. Call ray.init() before LLM(...)."
_SERVERS = {"gcs_server": "GCS", "raylet": "raylet"}
_FAREWELL_S = 3  # for the gateways to send each open stream its error
_ENDED = "The embedded Ray has ended, and its deployments with it"

_RAY_CONFIG: dict[str, Any] = {
    "memory_monitor_refresh_ms": 0,  # it would kill workers on a host that is full by design
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "num_workers_soft_limit": 0,  # keep no idle worker process
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "enable_pipe_based_agent_to_parent_health_check": True,  # ends the agents' stand-ins
    # There is one node, and its owner's death is what ends it. A host that is busy or was
    # suspended must not be declared dead.
    "health_check_failure_threshold": 1_000_000,
    # This process ends them all when the GCS dies. Ray would end the user's own program as well.
    "gcs_rpc_server_reconnect_timeout_s": 1_000_000_000,
}


def _start_ray(folder: str, agent_port: int) -> str:
    return ray_private.start_head(
        agent_port,
        fork_server.launcher(folder),
        _RAY_CONFIG,
        node_ip_address="127.0.0.1",
        num_cpus=LOGICAL_CPUS,
        num_gpus=len(read_gpus()),
        labels={EMBEDDED_LABEL: "true"},
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=os.path.join(folder, "ray"),  # one level down, as Ray opens it to all users
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )


def _accept(agent: socket.socket) -> None:
    """Any local process can connect, so none may hold up the head, or end it."""
    with contextlib.suppress(OSError, RuntimeError):  # the latter if no thread can start
        threading.Thread(target=_answer, args=agent.accept()[:1], daemon=True).start()


def _answer(peer: socket.socket) -> None:
    """Grant the ``runtime_env`` that labels a rank, and fail any other.

    With no answer at all the raylet would exit.
    """
    malformed = ValueError, http.client.HTTPException
    with contextlib.suppress(OSError, *malformed), peer, peer.makefile("rb") as request:
        peer.settimeout(_REQUEST_S)
        request.readline(_REQUEST_BYTES)
        length = int(http.client.parse_headers(request).get("Content-Length", 0))
        body = request.read(min(max(length, 0), _REQUEST_BYTES))
        status, reply = b"200 OK", b""  # an empty message of Ray's means success
        if fork_server.RANK_LABEL.encode() not in body:
            status, reply = b"501 Not Implemented", _NO_RUNTIME_ENV
        peer.sendall(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(reply), reply))


def _kill_descendants() -> None:
    # As a subreaper this process inherits every orphan, so none can slip away.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()
            _reap()


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _reap_all_but(servers: Mapping[int, str]) -> str | None:
    """How a server has died, if one has. As a zombie it keeps Ray's workers from exiting."""
    while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if name := servers.get(dead.si_pid):
            if dead.si_code == os.CLD_EXITED:
                return f"its {name} exited with status {dead.si_status}"
            return (
                f"its {name} died of signal {dead.si_status} ({signal.strsignal(dead.si_status)})"
            )
        os.waitpid(dead.si_pid, 0)
    return None


def _is_needed(owner: int, lifetime: Lifetime) -> Callable[[], bool]:
    if not lifetime.exists:
        # PDEATHSIG would fire when the owner's starting thread ends, and a pipe would be held open
        # by the owner's forks. The parent's pid has neither fault.
        return lambda: os.getppid() == owner
    return lambda: not lifetime.end_if_unused()


def _keep(
    is_needed: Callable[[], bool], keeper: FolderKeeper, selector: selectors.BaseSelector
) -> str | None:
    """Returns when the Ray is no longer needed, or with the fault that ends it."""
    children = {each.pid: each.name() for each in psutil.Process().children()}
    servers = {pid: _SERVERS[name] for pid, name in children.items() if name in _SERVERS}
    while is_needed():
        for key, _ in selector.select(_OWNER_POLL_S):
            key.data()
        if fault := _reap_all_but(servers):
            return fault
        try:
            keeper.restore()
        except FolderTakenError as error:
            return str(error)
    return None


def main(owner: int, lock: int, folder: str) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    to_owner = os.dup(1)
    os.dup2(2, 1)
    with large_imports():
        import_module("ray")
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        fork_server.start(folder, unwanted=[lock, to_owner])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    answer = os.fdopen(to_owner, "w")
    lifetime, selector = Lifetime(Path(folder)), selectors.DefaultSelector()
    watchers, fault = Watchers(Path(folder), selector), None
    try:
        agent = socket.create_server(("127.0.0.1", 0))
        selector.register(agent, selectors.EVENT_READ, lambda: _accept(agent))
        with answer:
            address = _start_ray(folder, agent.getsockname()[1])
            keeper = FolderKeeper(Path(folder), except_for=lifetime.markers)
            print(address, file=answer)
        fault = _keep(_is_needed(owner, lifetime), keeper, selector)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if fault:
            full = why_full(Path(folder))
            watchers.tell(f"{_ENDED}: {fault}, and {full}." if full else f"{_ENDED}: {fault}.")
            time.sleep(_FAREWELL_S)
        watchers.tell(f"{_ENDED}.")
        _kill_descendants()
        if fault or os.getppid() != owner or lifetime.ending:  # else the owner may want the log
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
