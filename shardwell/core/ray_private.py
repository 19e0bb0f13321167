"""Every use of Ray's private names, so that an upgrade has one file to check.

``tests/core/test_ray_private.py`` says which of them a new Ray has broken. Each function imports
what it needs, so a name that has moved breaks only its own use.
"""

import contextlib
import importlib
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

#: What each of Ray's workers runs.
WORKER_MODULE = "ray._private.workers.default_worker"

# The raylet insists on a process for each agent. This one waits for the raylet's end.
_NO_AGENT = '/bin/sh -c "read _"'

_Patch = tuple[object, str, object]  # an owner, one of its attributes, and the value to give it


def logs_folder() -> Path:
    """Where the node that this process is connected to keeps its logs."""
    from ray._private.worker import global_worker

    assert global_worker.node
    return Path(global_worker.node.get_logs_dir_path())


def available_resources() -> Mapping[str, Mapping[str, float]]:
    """Each live node's free resources, by node id."""
    from ray._private import state

    free: Mapping[str, Mapping[str, float]] = state.available_resources_per_node()
    return free


def actor_record(actor_id: str) -> Mapping[str, Any]:
    """The GCS's record of an actor, with its ``State`` and ``Pid``. Empty for an unknown one."""
    from ray._private import state

    record: Mapping[str, Any] = state.state.actor_table(actor_id)
    return record


def process_of(actor: Any) -> tuple[int, str] | None:
    """An actor's pid and node id, without asking it. None until it has started."""
    record = actor_record(actor._actor_id.hex())
    return (record["Pid"], record["Address"]["NodeID"]) if record.get("Pid") else None


async def is_dead_for_good(actor_id: str, timeout_s: float) -> bool:
    """False for an actor that Ray will restart. Raises ``RayError`` if the GCS does not answer."""
    from ray import ActorID
    from ray._private.worker import global_worker

    worker: Any = global_worker
    dead = importlib.import_module("ray.core.generated.gcs_pb2").ActorTableData.DEAD
    wanted = ActorID(bytes.fromhex(actor_id))
    records = await worker.gcs_client.async_get_all_actor_info(actor_id=wanted, timeout=timeout_s)
    return all(record.state == dead for record in records.values())


def ping_head(timeout_s: float) -> None:
    """Raises ``RayError`` if the GCS does not answer."""
    from ray._private.worker import global_worker

    worker: Any = global_worker
    worker.gcs_client.check_alive([], timeout=timeout_s)


def kv_get(key: str, namespace: str) -> bytes | None:
    """A value from the GCS's key-value store, which outlives any actor."""
    from ray.experimental.internal_kv import _internal_kv_get

    value: bytes | None = _internal_kv_get(key, namespace=namespace)
    return value


def kv_keys(prefix: str, namespace: str) -> list[str]:
    from ray.experimental.internal_kv import _internal_kv_list

    return [key.decode() for key in _internal_kv_list(prefix, namespace=namespace)]


def kv_put(key: str, value: bytes, namespace: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value, namespace=namespace)


def kv_delete(key: str, namespace: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(key, namespace=namespace)


def forget_token() -> None:
    """Drop the authentication token, which Ray otherwise keeps once it has read one."""
    _native().AuthenticationTokenLoader.instance().reset_cache()


def reload_token() -> bool:
    """Have Ray read its token from the environment now. Returns whether it found one."""
    forget_token()
    return bool(_native().AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True))


@contextlib.contextmanager
def init_without_side_effects() -> Iterator[None]:
    """Keep ``ray.init`` off the network, and from the caller's signal handlers and terminal.

    Ray reads these switches from the environment when it is imported, which may be long past.
    """
    from ray._private import ray_constants, utils, worker

    with _patched(
        (ray_constants, "ENABLE_RAY_CLUSTER", False),  # else it looks for a public address
        (ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # else it uploads the cwd
        (utils, "set_sigterm_handler", lambda handler: None),
        # It prints each worker's death as an "unexpected system error", which the watchdog reports.
        (worker, "listen_error_messages", lambda *args: None),
    ):
        yield


def start_head(
    agent_port: int, launcher: Sequence[str], system_config: Mapping[str, Any], **options: Any
) -> str:
    """Start a head node with no dashboard and no agents, and return its address.

    ``options`` are those of ``RayParams``. Requests for a ``runtime_env`` go to ``agent_port``.
    ``launcher`` is the command that gets each worker's script and arguments.
    """
    from ray._private import node, parameter, services

    params = parameter.RayParams(**options, _system_config=dict(system_config))
    start_process = _with_launcher(services.start_ray_process, launcher)
    with _patched((services, "start_ray_process", start_process)), bare_node(agent_port):
        # With spawn_reaper, the kernel kills Ray's servers if this process is killed.
        started = node.Node(params, head=True, shutdown_at_exit=False, spawn_reaper=True)
    return str(started.gcs_address)


@contextlib.contextmanager
def bare_node(agent_port: int) -> Iterator[None]:
    """A node that starts within this asks no cloud metadata service, and starts no agents."""
    from ray._private import node, services, utils
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    with _patched(
        (services, "start_ray_process", without_agents(services.start_ray_process, agent_port)),
        (node.Node, "start_api_server", lambda *args, **kwargs: None),
        # It would spend a third of a second on importing what only the agents need.
        (utils, "get_dashboard_dependency_error", lambda: ImportError("there are no agents")),
        # Looking for TPUs can query the cloud's metadata service too.
        (ResourceAndLabelSpec, "_get_current_node_accelerator", lambda *args: (None, 0)),
    ):
        yield


def without_agents(start_process: Callable[..., Any], agent_port: int) -> Callable[..., Any]:
    """Wrap Ray's launcher so that a raylet starts no agents and no idle workers."""
    native = _native()

    def start(command: list[str], *args: Any, **kwargs: Any) -> Any:
        flags = dict(argument.partition("=")[::2] for argument in command)
        if "--dashboard_agent_command" in flags:
            for name, port in (  # the raylet waits for its agents to say where they listen
                (native.METRICS_AGENT_PORT_NAME, -1),
                (native.METRICS_EXPORT_PORT_NAME, -1),
                (native.DASHBOARD_AGENT_LISTEN_PORT_NAME, -1),
                (native.RUNTIME_ENV_AGENT_PORT_NAME, agent_port),
            ):
                native.persist_port(flags["--session_dir"], flags["--node_id"], name, port)
            command = [  # the last of a repeated flag counts
                *command,
                f"--dashboard_agent_command={_NO_AGENT}",
                f"--runtime_env_agent_command={_NO_AGENT}",
                "--num_prestart_python_workers=0",
            ]
        return start_process(command, *args, **kwargs)

    return start


def _with_launcher(
    start_process: Callable[..., Any], launcher: Sequence[str]
) -> Callable[..., Any]:
    flag = "--python_worker_command="

    def replaced(argument: str) -> str:
        if not argument.startswith(flag):
            return argument
        # It begins with Python and Ray's own launcher.
        _, flags = argument.split("default_worker.py", 1)
        script = importlib.import_module(WORKER_MODULE).__file__
        return flag + subprocess.list2cmdline([*launcher, str(script)]) + flags.removeprefix('"')

    return lambda command, *args, **kwargs: start_process(
        list(map(replaced, command)), *args, **kwargs
    )


def run_worker(command: Sequence[str]) -> None:
    """Be the worker that a raylet would have started with this script and these arguments."""
    sys.argv = list(command)
    runpy.run_path(command[0], run_name="__main__")


def set_title(title: str) -> None:
    """What ``ps`` shows for this process."""
    os.environ["SPT_NOENV"] = "1"  # or it overwrites /proc/self/environ
    _native().setproctitle(title)


def run_autoscaler_with_retries() -> None:
    """Run Ray's monitor on ``sys.argv``, with an autoscaler that forgets a node's failed set-up."""
    from ray.autoscaler._private.autoscaler import StandardAutoscaler

    process_updates: Any = StandardAutoscaler.process_completed_updates

    def process_and_forget(self: StandardAutoscaler) -> None:
        process_updates(self)
        self.num_failed_updates.clear()

    with _patched((StandardAutoscaler, "process_completed_updates", process_and_forget)):
        runpy.run_module("ray.autoscaler._private.monitor", run_name="__main__")


def _native() -> Any:
    return importlib.import_module("ray._raylet")  # its type stubs lack the names that we use


@contextlib.contextmanager
def _patched(*patches: _Patch) -> Iterator[None]:
    """Raises ``AttributeError`` for a name that Ray has dropped, where a patch would do nothing."""
    with contextlib.ExitStack() as restore:
        for owner, name, value in patches:
            getattr(owner, name)
            restore.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)
        yield
