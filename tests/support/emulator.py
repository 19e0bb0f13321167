"""Sets up the GPU emulator of ``tests/emulator``, and describes a machine to it.

As a program, it runs its arguments on such a machine; see ``scripts/emulate_gpus.sh``.
"""

import fcntl
import functools
import hashlib
import importlib.util
import os
import platform
import select
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from shardwell.cluster.doctor.facts import torch_cuda
from tests.support.fake_nvml.pynvml import read_ledger
from tests.support.gpus import GIB, FakeGpus

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCE = CHECKOUT / "tests/emulator"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwell/emulator")
_DISK_BYTES = 10 * GIB  # torch's CUDA build, which takes twice its size while it is unpacked
_DRY = {"VGPU_DRY": "1", "SHARDWELL_CHECK_KERNELS": "0"}  # there are no results to compare


def obstacle():
    """Why the emulator cannot run on this machine, if it cannot."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"The GPU emulator needs x86-64 Linux, and this is {platform.machine()}."
    if shutil.which("g++") is None:
        return "The GPU emulator needs g++ 12 or later (Debian package: g++)."
    if not torch_cuda() and not _torch_folder().exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(_CACHE).free < _DISK_BYTES:
            return f"The GPU emulator needs {_DISK_BYTES // GIB} GiB free in {_CACHE}."
    return None


@contextmanager
def _building(target):
    """Yields a path that then becomes ``target``, or None if another process has made that."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            yield None
            return
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            yield Path(scratch, "draft")
            Path(scratch, "draft").rename(target)


def _torch_folder():
    release = version("torch").partition("+")[0]
    return _CACHE / f"torch-{release}-{sys.implementation.cache_tag}"


def _cuda_torch():
    """A folder with the CUDA build of the project's torch, to put ahead of its own packages."""
    with _building(folder := _torch_folder()) as draft:
        if draft:
            print(f"Fetching torch's CUDA build into {folder}.", file=sys.stderr)
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-cache"]
            options = ["--python", sys.executable, "--constraint", CHECKOUT / "constraints.txt"]
            subprocess.run([*install, *options, "--target", draft, "torch"], check=True)
    return folder


def _library():
    """It takes the name of CUDA's driver, and builds with the headers that come with Triton."""
    sources = sorted(SOURCE.glob("native/*"))
    (triton,) = importlib.util.find_spec("triton").submodule_search_locations
    content = b"".join([version("triton").encode(), *(path.read_bytes() for path in sources)])
    with _building(library := _CACHE / f"{hashlib.sha256(content).hexdigest()[:16]}.so") as draft:
        if draft:
            unit = "".join(f'#include "{path}"\n' for path in sources if path.suffix == ".cpp")
            flags = ["-std=c++20", "-O1", "-g", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            command = ["g++", *flags, f"-I{triton}/backends/nvidia/include", "-xc++", "-"]
            subprocess.run([*command, "-o", draft], input=unit, text=True, check=True)
    return library


@functools.cache
def set_up():
    """Fetch and build what is missing. Returns the library, and the folders to import from."""
    return _library(), [SOURCE] if torch_cuda() else [SOURCE, _cuda_torch()]


class EmulatedGpus(FakeGpus):
    """Cards that compute, for processes that have ``env``. If ``dry``, they only hold memory."""

    def __init__(self, folder, count=8, memory_gib=4, dry=False, capability=86):
        self.capability = divmod(capability, 10)
        super().__init__(folder, count, memory_gib)
        self.folder = Path(folder)
        self._dry = dry

    @property
    def env(self):
        env, (library, folders) = super().env, set_up()
        env |= {"VGPU_DIR": str(self.folder), "VGPU_LIBRARY": str(library), "OMP_NUM_THREADS": "1"}
        env["PYTHONPATH"] = os.pathsep.join([*map(str, folders), env["PYTHONPATH"]])
        return env | (_DRY if self._dry else {})

    def inject(self, fault, pid):
        """One of the faults in the emulator's README."""
        (self.folder / f"{fault}-{pid}").touch()

    def lose(self, index):
        super().lose(index)
        (self.folder / f"lost-{index}").touch()

    def peak_bytes(self, pid):
        """The most that a living process has held of its card, its context included."""
        return max(row.peak for row in read_ledger(self.folder) if row.pid == pid)


def _remove_after_exit(folder):
    """From another process, since this one becomes the command and gets its signals."""
    command = os.pidfd_open(os.getpid())
    if child := os.fork():
        os.waitpid(child, 0)
        return
    os.setsid()
    if not os.fork():
        os.closerange(0, 3)
        select.select([command], [], [])
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(*command):
    if reason := obstacle():
        sys.exit(reason)
    if not (folder := os.environ.get("VGPU_DIR")):
        _remove_after_exit(folder := tempfile.mkdtemp(prefix="vgpu-"))
    Path(folder).mkdir(parents=True, exist_ok=True)
    count, memory_gib = int(os.environ.get("VGPU_CARDS", 8)), float(os.environ.get("VGPU_GIB", 4))
    dry, capability = "VGPU_DRY" in os.environ, int(os.environ.get("VGPU_SM", 86))
    gpus = EmulatedGpus(Path(folder).resolve(), count, memory_gib, dry, capability)
    try:
        os.execvpe(command[0], command, os.environ | gpus.env)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
