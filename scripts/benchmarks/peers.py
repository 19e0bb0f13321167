"""llama.cpp, vLLM and OpenVINO GenAI, each with its fastest settings on a CPU.

The two servers stay on loopback. OpenVINO has no network at all, since it brings telemetry along.
"""

import argparse
import json
import os
import random
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from harness import Server
from workloads import WORKLOADS, Workload

from shardwell.cluster.bench.prompts import WORDS, RandomPrompts
from shardwell.kernels.cpu.target import host_target

LLAMA_CPP, VLLM, OPENVINO = "llama.cpp", "vLLM", "OpenVINO"
NAMES = (LLAMA_CPP, VLLM, OPENVINO)
# Without instructions for bfloat16, float32 is by far its fastest type.
_VLLM_DTYPE = "bfloat16" if "+avx512bf16" in host_target().features.split(",") else "float32"
CAVEATS = {
    VLLM: f"vLLM is a third party's CPU build, and runs in {_VLLM_DTYPE}.",
    OPENVINO: "OpenVINO runs in process, so it pays for no HTTP, and it keeps an 8-bit KV cache.",
}


class HttpPeer(Server):
    def measure(self, work: Workload) -> float:
        return work.measure(self.url)


class OpenVino:
    """It has no server, so a child process runs the prompts and reports when each token came."""

    def __init__(self, python: Path, gguf: Path, threads: int, batch_tokens: int) -> None:
        runner = Path(__file__).with_name("openvino_runner.py")
        arguments = [gguf, threads, batch_tokens, " " + " ".join(WORDS)]
        offline = ["unshare", "--map-root-user", "--net"]
        self._command = [*offline, *map(str, [python, "-I", runner, *arguments])]

    def __enter__(self) -> Self:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Server does
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True)
        try:
            self._words = self._reply()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def measure(self, work: Workload) -> float:
        prompts = RandomPrompts(work.streams, work.input_len).draw(random.Random(), self._words)
        order = json.dumps({"prompts": prompts, "max_tokens": work.output_len})
        print(order, file=self._process.stdin, flush=True)
        arrivals = self._reply()
        if (made := set(map(len, arrivals))) != {work.output_len}:
            sys.exit(f"OpenVINO made {made} tokens, where {work.output_len} were asked for.")
        firsts, lasts = [each[0] for each in arrivals], [each[-1] for each in arrivals]
        return work.rate(max(firsts), sum(lasts) - sum(firsts), max(lasts))

    def _reply(self) -> Any:
        for line in self._process.stdout or ():
            if line.startswith("reply "):
                return json.loads(line.removeprefix("reply "))
        sys.exit(f"OpenVINO's process ended with status {self._process.wait()}; see above.")


Peer = HttpPeer | OpenVino


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "peers", "Without --servers, one that is not given is skipped."
    )
    for name, what in (
        ("gguf", "the same model as an F16 GGUF, for llama.cpp and OpenVINO"),
        ("gguf-q8", "the same model as a Q8_0 GGUF"),
        ("llama-server", "llama.cpp's server"),
        ("vllm", "the vllm command of a CPU build"),
        ("tcmalloc", "libtcmalloc_minimal.so, for vLLM"),
        ("openvino", "the python of an environment with openvino-genai"),
    ):
        variable = "BENCH_" + name.upper().replace("-", "_")
        default = os.environ.get(variable) or None
        group.add_argument(f"--{name}", type=_file, default=default, help=f"{what} (${variable})")
    for name in ("llama", "vllm"):
        group.add_argument(
            f"--{name}-flags", type=shlex.split, default=[], help='more of its flags, as ="..."'
        )
    group.add_argument("--openvino-batch", type=int, default=2048, help="the most tokens in a step")


def from_options(options: argparse.Namespace, bits: int, cpus: Sequence[int]) -> dict[str, Peer]:
    """The chosen peers that have weights of this width. None has started yet."""
    programs = {
        LLAMA_CPP: ("--llama-server", options.llama_server),
        VLLM: ("--vllm", options.vllm),
        OPENVINO: ("--openvino", options.openvino),
    }
    gguf_flag, gguf = ("--gguf", options.gguf) if bits == 16 else ("--gguf-q8", options.gguf_q8)
    peers: dict[str, Peer] = {}
    for name, (flag, program) in programs.items():
        if not (name.lower() in options.servers if options.servers else program):
            continue
        if not program:
            sys.exit(f"{name} needs {flag}.")
        if name == VLLM:
            if bits == 16:  # it reads no GGUF on a CPU
                peers[name] = _vllm(options, cpus)
        elif not gguf:
            sys.exit(f"{name} needs {gguf_flag} for {bits} bits. --bits chooses the widths.")
        elif name == LLAMA_CPP:
            peers[name] = _llama_cpp(options, gguf, cpus)
        else:
            peers[name] = OpenVino(program, gguf, len(cpus), options.openvino_batch)
    return peers


def _llama_cpp(options: argparse.Namespace, gguf: Path, cpus: Sequence[int]) -> HttpPeer:
    slots = max(each.streams for each in WORKLOADS)
    context = max(each.input_len + each.output_len for each in WORKLOADS) + 256
    # A cache for each slot: in a unified one, attention also pays for what idle slots left behind.
    flags = f"-t {len(cpus)} -np {slots} -c {slots * context} -no-kvu --cache-ram 0 --offline"
    return HttpPeer([options.llama_server, "-m", gguf, *flags.split(), *options.llama_flags])


def _vllm(options: argparse.Namespace, cpus: Sequence[int]) -> HttpPeer:
    libraries = [options.tcmalloc, options.vllm.parent.parent / "lib" / "libiomp5.so"]
    env = {
        "LD_PRELOAD": ":".join(str(each) for each in libraries if each and each.exists()),
        "PATH": f"{options.vllm.parent}{os.pathsep}{os.environ['PATH']}",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cpus)),
    }
    command = [options.vllm, "serve", options.model, "--dtype", _VLLM_DTYPE, *options.vllm_flags]
    return HttpPeer(command, env)


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()
