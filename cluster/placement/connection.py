"""This process's one connection to Ray, shared by everything in it that needs one."""

import atexit
import contextlib
import faulthandler
import hashlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import psutil
import ray
from ray.exceptions import AuthenticationError, RayError

from shardwell.cluster.placement.embedded import FOLDER_PREFIX, TOKEN_FILE, EmbeddedRay, is_wanted
from shardwell.cluster.placement.lifetime import Lifetime
from shardwell.cluster.placement.placement_groups import remove_orphans
from shardwell.cluster.placement.ray_watch import RayWatch
from shardwell.core import ray_private
from shardwell.core.errors import DeploymentError

T = TypeVar("T")

NAMESPACE = "shardwell"

_DEFAULT_PORT = 6379
_REACH_TIMEOUT_S = 5
_PING_TIMEOUT_S = 15
_HEAD_TIMEOUT_S = 30


def ask_head(call: Callable[[], T]) -> T:
    """``call()``, or ``TimeoutError`` where Ray would wait for as long as its head is away."""
    try:  # first, since a call that is given up stays inside Ray while that shuts down
        ray_private.ping_head(_PING_TIMEOUT_S)
    except RayError as error:
        raise TimeoutError from error
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    try:  # not a pool's thread, which the interpreter would wait for as it exits
        threading.Thread(target=run, name="ask-head", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts none at exit
        run()
    return outcome.result(_HEAD_TIMEOUT_S)


class _Connection:
    """A connection that this module made, and so has to end."""

    def __init__(
        self,
        address: str,
        token: str | None,
        embedded: EmbeddedRay | None = None,
        held: Lifetime | None = None,
    ) -> None:
        self.address = address
        self.embedded = embedded
        self._held = held
        self.leases = 0
        self._pid = os.getpid()
        self._own_token = token is not None
        self._session: tuple[str, str] | None = None
        self._closed = False
        self.watch = RayWatch()
        try:
            _init_ray(address, token)
            self._session = _session()
            self.watch = RayWatch.of_connected_ray()
        except BaseException:
            ray.shutdown()
            self.close()
            raise

    @property
    def current(self) -> bool:
        """False once the caller has shut Ray down behind our back."""
        return ray.is_initialized() and _session() == self._session

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:  # a fork does not own its parent's Ray
            return
        self._closed = True
        try:
            self.watch.close()
            if self.current:
                if self._held is not None and not self.watch.cause:
                    with contextlib.suppress(RayError):  # then its last note stands
                        self._held.note(lambda: bool(deployment_names()))
                ray.shutdown()
        finally:
            if self._held is not None:
                self._held.release()
            if self.embedded is not None:
                self.embedded.stop()
            if self._own_token and not ray.is_initialized():
                ray_private.forget_token()


def _session() -> tuple[str, str]:
    """The worker id alone will not do: the first job of every Ray has the same one."""
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_worker_id()


_lock = threading.RLock()  # re-entrant, since the garbage collector may release a lease
_connection: _Connection | None = None


class RayLease:
    """Keeps Ray connected. The last release disconnects, and stops an embedded Ray."""

    def __init__(self, connection: _Connection | None) -> None:
        self._connection = connection  # None on the caller's own Ray
        self._released = False
        self._pid = os.getpid()
        #: Whether this process started the Ray, which therefore ends with it.
        self.embedded = connection is not None and connection.embedded is not None
        self.address: str = ray.get_runtime_context().gcs_address
        if connection is not None:
            connection.leases += 1

    def release(self) -> None:
        """Safe to repeat. Call nothing in Ray after the last one: Ray would start itself anew."""
        if os.getpid() != self._pid:
            return
        with _lock:
            if self._released:
                return
            self._released = True
            connection = self._connection
            if connection is not None:
                connection.leases -= 1
            last = connection is not None and connection.leases == 0
            ended = connection is not None and connection.watch.cause
            try:
                if ray.is_initialized() and not ended and not (last and self.embedded):
                    with contextlib.suppress(TimeoutError):  # the next placement removes them
                        ask_head(remove_orphans)
            finally:
                if connection is not None and last:
                    connection.close()


def lease(address: str | None = None, starting: EmbeddedRay | None = None) -> RayLease:
    """The caller's own Ray if it has one, else ``address``, ``RAY_ADDRESS`` or an embedded Ray.

    ``starting`` is the embedded Ray, if the caller has launched that ahead of its imports.
    """
    return _acquire(address, "local", starting)


def attach(address: str | None = None) -> RayLease:
    """Like ``lease``, but falls back on this machine's newest Ray and never starts one."""
    return _acquire(address, default="auto")


def lease_lasting() -> RayLease:
    """This machine's newest Ray that does not end with some process, else a new embedded one.

    That one lasts for as long as it has a deployment or a lease.
    """
    global _connection
    with _lock:
        if ray.is_initialized():
            return attach()
        if lasting := [node.address for node in _local_nodes() if node.lasts]:
            return attach(lasting[0])
        if _connection is not None:
            _connection.close()
        started = EmbeddedRay(lasting=True)
        _connection = _Connection(started.wait_ready(), started.token, held=started.lifetime)
        return RayLease(_connection)


def current_watch() -> RayWatch:
    """Of the connected Ray. It stays with that Ray if this process goes on to another."""
    return _connection.watch if _connection and _connection.current else RayWatch()


def deployment_names() -> list[str]:
    """Of the connected Ray. Only controllers have a name in our namespace."""
    current_watch().check()
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)


def local_clusters(likely: str | None = None) -> list[str]:
    """Addresses of the Rays on this machine, newest first, without other users' embedded ones.

    Those that have had a deployment named ``likely`` come before all. Looking in any other takes a
    second, and Ray ends this process if that one goes down meanwhile.
    """
    nodes = _local_nodes()
    if likely is not None:
        nodes.sort(key=lambda node: not (node.folder and _sign(node.folder, likely).exists()))
    return list(dict.fromkeys(node.address for node in nodes))


def note_deployment(name: str) -> None:
    """Leave ``local_clusters`` a sign that the connected Ray has it, if that is an embedded one."""
    address = ray.get_runtime_context().gcs_address
    for node in _local_nodes():
        if node.folder and node.address == address:
            with contextlib.suppress(OSError):  # it is only a hint
                _sign(node.folder, name).touch()


def _sign(folder: Path, name: str) -> Path:
    return folder / f"deployment-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _acquire(address: str | None, default: str, starting: EmbeddedRay | None = None) -> RayLease:
    global _connection
    with _lock:
        if _connection is not None and (_connection.watch.cause or not _connection.current):
            _connection.close()
            _connection = None
        if _connection is not None:
            if address and address not in ("auto", "local"):
                _require_same(address, _connection.address)
        elif not ray.is_initialized():
            if default == "local" and is_wanted(address):
                embedded, starting = starting or EmbeddedRay(), None
                _connection = _Connection(embedded.wait_ready(), embedded.token, embedded)
            else:
                _connection = _join(address or os.environ.get("RAY_ADDRESS") or default)
        if starting:  # this process had a Ray after all
            starting.stop()
        return RayLease(_connection)


@atexit.register
def _close_at_exit() -> None:
    if _connection is not None:
        _connection.close()


def _require_same(wanted: str, connected: str) -> None:
    if _endpoint(wanted) != _endpoint(connected):
        raise DeploymentError(
            f"This process is connected to the Ray at {connected}, and cannot use {wanted} too. "
            "Close its engines and handles first, or use another process."
        )


@dataclass(frozen=True)
class _LocalNode:
    address: str  # of its cluster
    started: float
    token: str | None = None  # of an embedded Ray
    lifetime: Lifetime | None = None  # of an embedded Ray that `deploy` started
    folder: Path | None = None  # of an embedded Ray

    @property
    def lasts(self) -> bool:
        return not self.lifetime.ending if self.lifetime else self.token is None


def _local_nodes() -> list[_LocalNode]:
    nodes = []
    for process in psutil.process_iter(["name"]):
        if process.info["name"] != "raylet" or _on_another_network(process):
            continue
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            flags = dict(argument.partition("=")[::2] for argument in process.cmdline())
            folder = Path(flags["--temp_dir"]).parent
            address, started = flags["--gcs-address"], process.create_time()
            if not folder.name.startswith(FOLDER_PREFIX):
                nodes.append(_LocalNode(address, started))
            elif folder.stat().st_uid == os.getuid():
                token, lifetime = (folder / TOKEN_FILE).read_text(), Lifetime(folder)
                lasting = lifetime if lifetime.exists else None
                nodes.append(_LocalNode(address, started, token, lasting, folder))
    return sorted(nodes, key=lambda node: -node.started)


def _on_another_network(process: psutil.Process) -> bool:
    """In a container, say. Its addresses would lead somewhere else from here."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    return False


def _endpoint(address: str) -> tuple[str, int]:
    """The IP address and port that ``address`` names."""
    try:
        if "://" in address:
            raise ValueError(address)
        parts = urlsplit(f"//{address.strip()}")
        host, port = parts.hostname or "", parts.port or _DEFAULT_PORT
        if not host:
            raise ValueError(address)
        return (host if ":" in host else socket.gethostbyname(host)), port
    except ValueError:
        raise DeploymentError(
            f"{address!r} is not the address of a Ray head. Give its HOST:PORT, or auto. "
            "Ray Client (ray://) and dashboard (http://) addresses do not work."
        ) from None
    except OSError:
        raise DeploymentError(f"The host in the Ray address {address!r} is unknown.") from None


def _join(address: str) -> _Connection:
    nodes = _local_nodes()
    if address in ("auto", "local"):
        if not nodes:
            raise DeploymentError(
                "No Ray runs on this machine. Start a deployment with `shardwell serve` or "
                "`shardwell deploy`, or a cluster with `shardwell cluster up`."
            )
        address = nodes[0].address
    host, port = _endpoint(address)
    try:  # Ray itself would try for minutes
        socket.create_connection((host, port), _REACH_TIMEOUT_S).close()
    except OSError as error:
        raise DeploymentError(
            f"No Ray answers at {address} ({error.strerror or error}). "
            "Check --address and RAY_ADDRESS, and that the cluster is up."
        ) from None
    if not nodes:
        raise DeploymentError(
            f"This machine is not a node of the Ray at {address}. Run the command on one that is: "
            "`shardwell cluster exec CLUSTER_YAML shardwell ...` runs it on a cluster's head."
        )
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    node = next((node for node in nodes if node.address == address), _LocalNode(address, 0))
    if node.lifetime:
        node.lifetime.hold()
    return _Connection(address, node.token, held=node.lifetime)


def _init_ray(address: str, token: str | None) -> None:
    try:
        with _preserving_process_state():
            if token is not None:
                os.environ["RAY_AUTH_TOKEN"] = token
                ray_private.reload_token()
            ray.init(address, namespace=NAMESPACE, log_to_driver=False, configure_logging=False)
    except AuthenticationError:
        raise DeploymentError(
            f"The Ray at {address} wants its token. Put it in ~/.ray/auth_token, or name its "
            "file in RAY_AUTH_TOKEN_PATH."
        ) from None
    except (ConnectionError, RuntimeError) as error:
        raise DeploymentError(f"Cannot use the Ray at {address}: {error}") from error


@contextlib.contextmanager
def _preserving_process_state() -> Iterator[None]:
    """Keep ``ray.init`` from the caller's signal handlers, environment and terminal."""
    variables = {name: os.environ.get(name) for name in ("PYTHONBREAKPOINT", "RAY_AUTH_TOKEN")}
    logger = logging.getLogger("ray")
    with contextlib.ExitStack() as restore:
        restore.enter_context(ray_private.init_without_side_effects())
        restore.callback(setattr, faulthandler, "enable", faulthandler.enable)
        faulthandler.enable = lambda *args, **options: None
        restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for name, before in variables.items():
                if before is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = before
