"""Starting and stopping a private Ray: loopback only, with its own token and folder."""

import contextlib
import fcntl
import os
import secrets
import select
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import shardwell
from shardwell.cluster.config.environment import FORWARDED
from shardwell.cluster.placement.lifetime import Lifetime
from shardwell.core.disk import why_full
from shardwell.core.errors import DeploymentError

#: The node label by which any process can tell an embedded Ray.
EMBEDDED_LABEL = "shardwell.embedded"

#: Not a count of cores: the user decides how many CPU ranks share this machine.
LOGICAL_CPUS = 1024

FOLDER_PREFIX = "shardwell-ray-"
TOKEN_FILE = "token"

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 60  # a worker with much GPU memory is slow to die
_LONGEST_TEMP_ROOT = 15  # Ray's Unix sockets lie below it, and their paths end at 107 bytes


class EmbeddedRay:
    """It starts in the background. It ends with ``stop()`` or this process, however that ends.

    A ``lasting`` one ends as its ``lifetime`` says instead, which this process starts by holding.
    """

    def __init__(self, lasting: bool = False) -> None:
        root = tempfile.gettempdir()
        root = root if len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT else "/tmp"
        _remove_abandoned(Path(root))
        if full := why_full(Path(root)):
            raise DeploymentError(f"The embedded Ray cannot start: {full}.")
        self.token = secrets.token_hex(32)
        self._head: subprocess.Popen[bytes] | None = None
        self._folder = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=root))  # mode 0700
        self._log = self._folder / "head.log"
        self.lifetime = Lifetime(self._folder)
        try:
            if lasting:
                self.lifetime.create()
                self.lifetime.hold()
            self._start()
        except BaseException:
            self.stop()
            raise

    def _start(self) -> None:
        module = "shardwell.cluster.placement.head"
        in_use = os.open(self._folder, os.O_RDONLY)
        arguments = os.getpid(), in_use, self._folder
        try:
            fcntl.flock(in_use, fcntl.LOCK_EX)  # the head holds it from here on
            (self._folder / TOKEN_FILE).touch(0o600)
            (self._folder / TOKEN_FILE).write_text(self.token)
            with self._log.open("wb") as errors:
                self._head = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=_environment(self._folder, self.lifetime.exists),
                    cwd="/" if self.lifetime.exists else None,  # it may outlast the caller's folder
                    pass_fds=[in_use],
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
        finally:
            os.close(in_use)

    def wait_ready(self) -> str:
        """Its address. Call it once. If that fails, the Ray has been stopped."""
        try:
            return self._read_address()
        except BaseException:
            self.stop()
            raise

    def _read_address(self) -> str:
        assert self._head is not None and self._head.stdout is not None
        with self._head.stdout as answer:
            waiting = select.poll()
            waiting.register(answer, select.POLLIN)
            address = answer.readline().strip() if waiting.poll(_START_TIMEOUT_S * 1000) else b""
        if not address:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._head.wait(5)  # for its last words
            last = "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])
            raise DeploymentError(
                f"The embedded Ray did not start:\n{last or 'It gave no answer in time.'}"
            )
        return address.decode()

    def stop(self) -> None:
        """Return when all of its processes and files are gone."""
        if self._head is not None:
            self._head.terminate()
            try:
                self._head.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._head.kill()
                self._head.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        self.lifetime.release()


def is_wanted(address: str | None) -> bool:
    """Whether a process that has no Ray yet, and is given this address, starts an embedded one."""
    return (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


def _environment(folder: Path, lasting: bool) -> dict[str, str]:
    # Each engine reads CUDA_VISIBLE_DEVICES for itself; the others would tie this Ray to another.
    dropped = {
        "CUDA_VISIBLE_DEVICES",
        "RAY_ADDRESS",
        "RAY_AUTH_TOKEN",
        "RAY_GCS_SERVER_PORT",
        "RAY_OVERRIDE_RESOURCES",
        "RAY_REDIS_ADDRESS",
    }
    if lasting:  # later deployments come from other shells, and each brings its own
        dropped |= {name for name in os.environ if name.startswith(FORWARDED)}
        dropped.add("SHARDWELL_API_KEY")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    env["RAY_AUTH_TOKEN_PATH"] = str(folder / TOKEN_FILE)
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only, on Linux too
    env["RAY_USAGE_STATS_ENABLED"] = "0"
    env.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any neighbour starves a rank
    home = str(Path(shardwell.__file__).parent.parent)
    if home not in site.getsitepackages():  # the workers must run the caller's copy
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), home]))
    return env


def _remove_abandoned(root: Path) -> None:
    """Remove the folders of embedded Rays that were killed together with their owners."""
    for folder in root.glob(f"{FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):
            # One without a token has yet to be locked by whoever is creating it.
            if folder.lstat().st_uid == os.getuid() and os.path.lexists(folder / TOKEN_FILE):
                descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                finally:
                    os.close(descriptor)
