"""What the measuring scripts share: servers in processes of their own, medians and tables."""

import argparse
import json
import os
import platform
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_START_S = 900
_STOP_S = 20
_IDLE_S, _IDLE_CORES = 1.0, 0.3


class Server:
    """A server on a free loopback port. Entering waits until it is healthy; leaving ends it."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str] = {}) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self._env = {**os.environ, **env}
        for name in ("RAY_ADDRESS", "SHARDWELL_API_KEY"):  # these are meant for a real deployment
            self._env.pop(name, None)

    def __enter__(self) -> Self:
        # SIGTERM must unwind as Ctrl-C does, or the server would outlive the script.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        self._http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self._log = tempfile.NamedTemporaryFile(suffix=".log")
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            self._command,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        try:
            while not self._healthy():
                if self.process.poll() is not None or time.perf_counter() > self.started + _START_S:
                    sys.exit(f"`{' '.join(self._command)}` did not start:\n{self.log()[-4000:]}")
                time.sleep(0.1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        family = self.processes()
        self.thaw()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_S)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._http.close()
        self._log.close()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def use_key(self, key: str) -> None:
        self._http.headers["x-api-key"] = key

    def status(self) -> Any:
        """Shardwell's ``/status``."""
        return self._http.get("/status").json()

    def processes(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """What its processes have used so far, with those that have ended."""
        total = 0.0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def wait_until_idle(self) -> None:
        """Until what a start leaves for later, such as the standby's imports, is done."""
        deadline, used = time.perf_counter() + _START_S, self.cpu_seconds()
        while time.perf_counter() < deadline:
            time.sleep(_IDLE_S)
            before, used = used, self.cpu_seconds()
            if used - before < _IDLE_CORES * _IDLE_S:
                return
        sys.exit(f"`{' '.join(self._command)}` never became idle.")

    def freeze(self) -> None:
        """Stop every process, so that none takes a cycle from the server being measured."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def _healthy(self) -> bool:
        try:
            return self._http.get("/health").is_success
        except httpx.TransportError:
            return False


def shardwell(model: str, *flags: object, env: Mapping[str, str] = {}) -> Server:
    """``shardwell serve`` on an embedded Ray of its own, under a name that no one else has."""
    name = f"measure-{secrets.token_hex(3)}"
    return Server([sys.executable, "-m", "shardwell", "serve", model, "--name", name, *flags], env)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=SMOL, help="a hub id or a folder")
    parser.add_argument("--repeats", type=_positive, default=3, help="medians are over this many")
    parser.add_argument("--cores", type=_positive, default=2, help="run everything on this many")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the figures here")
    return parser


def output_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {Path(text).parent} does not exist")
    return Path(text)


def confine(cores: int) -> list[int]:
    """Keep this process, and all that it starts, to so many CPUs. Returns their numbers."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < cores:
        sys.exit(f"--cores is {cores}, but only {len(allowed)} are available.")
    os.sched_setaffinity(0, allowed[:cores])
    return allowed[:cores]


def note(message: str) -> None:
    """Progress. It goes to stderr, so that stdout holds the results alone."""
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def spread(samples: Sequence[float], digits: int = 1) -> str:
    """The median, with the lowest and the highest."""
    median = f"{statistics.median(samples):,.{digits}f}"
    extremes = f"{min(samples):,.{digits}f} to {max(samples):,.{digits}f}"
    return f"{median} ({extremes})" if len(samples) > 1 else median


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, aligned: it reads in a terminal and pastes into the docs."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def save(options: argparse.Namespace, **figures: object) -> None:
    """Write the figures to ``--json``, with what they were measured on."""
    if options.json:
        context = {"model": options.model, "processor": processor(), "cores": options.cores}
        options.json.write_text(json.dumps(context | figures, indent=2) + "\n")


def processor() -> str:
    """With its design's name, because a virtual machine may say no more than "Xeon Processor"."""
    from llvmlite.binding import get_host_cpu_name

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.machine()).replace("(R)", "").replace("(TM)", "")
    return f"{name} ({get_host_cpu_name()})"


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)
