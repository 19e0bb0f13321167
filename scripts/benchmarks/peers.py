"""llama.cpp and vLLM, each with its fastest settings on a CPU. Both stay on loopback."""

import argparse
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from harness import Server
from workloads import WORKLOADS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("peers", "One that is not given is skipped.")
    for name, what in (
        ("llama-server", "llama.cpp's server"),
        ("gguf", "the same model, as an F16 GGUF"),
        ("vllm", "the vllm command of a CPU build"),
        ("tcmalloc", "libtcmalloc_minimal.so, for vLLM"),
    ):
        variable = "BENCH_" + name.upper().replace("-", "_")
        default = os.environ.get(variable) or None
        group.add_argument(f"--{name}", type=_file, default=default, help=f"{what} (${variable})")
    for name in ("llama", "vllm"):
        group.add_argument(
            f"--{name}-flags", type=shlex.split, default=[], help='more of its flags, as ="..."'
        )


def from_options(options: argparse.Namespace, cpus: Sequence[int]) -> dict[str, Server]:
    if bool(options.llama_server) != bool(options.gguf):
        raise SystemExit("llama.cpp needs both --llama-server and --gguf.")
    servers = {}
    if options.llama_server:
        servers["llama.cpp"] = _llama_cpp(options, cpus)
    if options.vllm:
        servers["vLLM"] = _vllm(options, cpus)
    return servers


def _llama_cpp(options: argparse.Namespace, cpus: Sequence[int]) -> Server:
    slots = max(each.streams for each in WORKLOADS)
    context = max(each.input_len + each.output_len for each in WORKLOADS) + 256
    # A cache for each slot: in a unified one, attention also pays for what idle slots left behind.
    flags = f"-t {len(cpus)} -np {slots} -c {slots * context} -no-kvu --cache-ram 0 --offline"
    return Server([options.llama_server, "-m", options.gguf, *flags.split(), *options.llama_flags])


def _vllm(options: argparse.Namespace, cpus: Sequence[int]) -> Server:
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
    # Without 16-bit matrix instructions, float32 is by far its fastest type.
    command = [options.vllm, "serve", options.model, "--dtype", "float32", *options.vllm_flags]
    return Server(command, env)


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).absolute()
