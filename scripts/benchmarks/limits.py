"""The machine's memory bandwidth and FLOP/s, and the most tokens a second that they allow.

The two loops are written in LLVM's own language, so that no compiler's choice stands between them
and the hardware, and they share no code with the kernels that they judge.
"""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import llvmlite.binding as llvm
import numpy as np
from workloads import Workload

from shardwell.kernels.cpu.target import host_target
from shardwell.workers.spec import ModelSpec

_BUFFER_BYTES = 1 << 30  # far beyond any cache
_STREAMS = (1, 2, 4, 8)  # how many a prefetcher follows best differs from one processor to the next
_CHAINS = 12  # enough independent sums to hide a multiply-add's latency, and they fit in registers
_ROUNDS = 20_000_000
_TRIES = 4


@dataclass(frozen=True)
class Machine:
    bytes_per_s: float
    flops: float  # in float32, or in bfloat16 where the kernels use that

    def limit(self, spec: ModelSpec, work: Workload) -> float:
        """For a dense model with 16-bit weights and KV cache, if nothing else took any time."""
        queries, keys = spec.num_heads * spec.head_dim, spec.attention.num_kv_heads * spec.head_dim
        layer = spec.hidden_size * (2 * queries + 2 * keys + 3 * spec.mlp_width)
        body, head = spec.num_layers * layer, spec.hidden_size * spec.vocab_size

        def step_s(tokens: int, context: float) -> float:
            """Every stream computes ``tokens``, which on average attend to ``context``."""
            attention = 4 * spec.num_layers * queries * context
            operations = work.streams * (tokens * (2 * body + attention) + 2 * head)
            read = 2 * (body + head) + work.streams * 4 * spec.num_layers * keys * context
            return max(operations / self.flops, read / self.bytes_per_s)

        prefill_s = step_s(work.input_len, work.input_len / 2)
        decode_s = step_s(1, work.input_len + work.output_len / 2)
        if work.counts == "decode":
            return work.streams / decode_s
        if work.counts == "prompt":
            return work.streams * work.input_len / prefill_s
        return work.streams * work.output_len / (prefill_s + (work.output_len - 1) * decode_s)


def measure_machine(threads: int) -> Machine:
    """The best of several tries, since noise only ever lowers a ceiling."""
    target = host_target()
    lanes = target.panel // 2
    source = _multiply_loop(lanes, target.bfloat16_dot) + "".join(map(_read_loop, _STREAMS))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), target.machine())
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)  # releases the GIL

    words = _BUFFER_BYTES // threads // 4096 * 1024
    buffers = [np.ones(words + 16, np.float32) for _ in range(threads)]  # in huge pages, if any
    addresses = [-(-each.ctypes.data // 64) * 64 for each in buffers]

    def best_s(name: str, count: int) -> float:
        loop = signature(engine.get_function_address(name))
        calls = [partial(loop, address, count) for address in addresses]
        return min(_seconds_together(calls) for _ in range(_TRIES))

    read_s = min(best_s(f"read{streams}", words // 16 // streams) for streams in _STREAMS)
    operations = threads * _ROUNDS * _CHAINS * lanes * (4 if target.bfloat16_dot else 2)
    return Machine(threads * words * 4 / read_s, operations / best_s("multiply", _ROUNDS))


def _seconds_together(calls: list[Callable[[], None]]) -> float:
    with ThreadPoolExecutor(len(calls)) as pool:
        start = time.perf_counter()
        for future in [pool.submit(call) for call in calls]:
            future.result()
        return time.perf_counter() - start


def _read_loop(streams: int) -> str:
    """Loads ``count`` cache lines from each of ``streams`` places in turn."""
    loads = "".join(
        f"""
        %base{s} = mul i64 %count, {s}
        %line{s} = add i64 %base{s}, %i
        %at{s} = getelementptr <16 x i32>, ptr %data, i64 %line{s}
        %value{s} = load volatile <16 x i32>, ptr %at{s}, align 64"""
        for s in range(streams)
    )
    return _loop(f"read{streams}", "", loads, "")


def _multiply_loop(lanes: int, pairs: bool) -> str:
    """``count`` rounds of fused multiply-adds that touch no memory."""
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    name = "x86.avx512bf16.dpbf16ps.512" if pairs else f"fma.v{lanes}f32"
    factor = f"<{2 * lanes} x bfloat>" if pairs else vector

    def call(x: str, total: str) -> str:
        operands = [f"{factor} {x}", f"{factor} {x}", f"{vector} {total}"]
        return f"{vector} @llvm.{name}({', '.join(operands[::-1] if pairs else operands)})"

    load = f"load volatile {vector}, ptr %data\n"
    before = f"%x = load volatile {factor}, ptr %data\n"
    before += "".join(f"%first{c} = {load}" for c in chains)
    body = "".join(
        f"%sum{c} = phi {vector} [%first{c}, %entry], [%new{c}, %loop]\n" for c in chains
    )
    body += "".join(f"%new{c} = call {call('%x', f'%sum{c}')}\n" for c in chains)
    after = "".join(f"store volatile {vector} %new{c}, ptr %data\n" for c in chains)
    after += f"store volatile {factor} %x, ptr %data"
    return f"declare {call('', '')}" + _loop("multiply", before, body, after)


def _loop(name: str, before: str, body: str, after: str) -> str:
    return f"""
    define void @{name}(ptr %data, i64 %count) {{
    entry:
        {before}
        br label %loop
    loop:
        %i = phi i64 [0, %entry], [%next, %loop]
        {body}
        %next = add i64 %i, 1
        %more = icmp ult i64 %next, %count
        br i1 %more, label %loop, label %done
    done:
        {after}
        ret void
    }}
    """
