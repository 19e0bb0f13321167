"""Compiles one unit, and writes its image (or, with ``--assembly``, its listing) to stdout.

Numba lowers each function to LLVM IR. The results are linked, given C entry points, and optimised
together into an object file that needs nothing but the C library.
"""

import gc
import json
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba import njit, types

from shardwell.kernels.cpu.native.define import DEFERRED, EXPORTS, KERNELS, OPTIONS
from shardwell.kernels.cpu.native.pointers import ADDRESS, I64, Pointer, read
from shardwell.kernels.cpu.native.unit import MODULES, TARGET, X86

_PREFIX = "shardwell_"
_SCALARS = {"int": types.int64, "float": types.float64}


def _parameters(function: Callable[..., Any]) -> list[str]:
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    return [h.__name__ if h in (int, float) else h.__metadata__[0] for h in hints.values()]


def _add_entry(module: Any, function: Callable[..., Any]) -> Any:
    """Compile a function, and define its entry point in ``module``. Returns its IR."""
    kinds = tuple(_SCALARS.get(name) or Pointer(name) for name in _parameters(function))
    compiled = njit(kinds, no_cpython_wrapper=True, **OPTIONS)(function).overloads[kinds]
    context, result = compiled.target_context, compiled.signature.return_type
    lowered = [context.get_value_type(kind) for kind in kinds]

    is_kernel = function in KERNELS
    signature = ir.FunctionType(I64, [ADDRESS, I64, I64] if is_kernel else lowered)
    entry = ir.Function(module, signature, _PREFIX + function.__name__)
    builder = ir.IRBuilder(entry.append_basic_block())
    values = list(entry.args)
    if is_kernel:
        record = values.pop(0)
        for index, kind in enumerate(lowered[2:]):
            values.append(read(builder, builder.gep(record, [I64(8 * index)]), kind))
    callee = context.declare_function(module, compiled.fndesc)
    _, value = context.call_conv.call_function(builder, callee, result, kinds, values)
    builder.ret(builder.zext(value, I64) if result is types.boolean else I64(0))
    return llvm.parse_assembly(compiled.library.get_llvm_str().replace(f"@{DEFERRED}", "@"))


def _link(machine: Any) -> Any:
    entries = ir.Module()
    parts = [_add_entry(entries, function) for function in (*KERNELS, *EXPORTS)]
    whole = llvm.parse_assembly(str(entries))
    for module in (whole, *parts):
        module.triple, module.data_layout = TARGET.triple, str(machine.target_data)
    for part in parts:
        whole.link_in(part)
    for symbol in (*whole.functions, *whole.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith(_PREFIX):
            symbol.linkage = "internal"
    return whole


def main() -> None:
    gc.disable()  # Numba makes millions of objects, and this process is about to end anyway
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if X86:  # it would shorten chains of vpdpwssd by doubling their instructions
        llvm.set_option("", "-x86-machine-combiner=false")
    for name in MODULES:
        import_module(f"{__package__}.{name}")
    machine = TARGET.machine()
    module = _link(machine)

    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # tiles are vectors already
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)

    if "--assembly" in sys.argv:
        print(machine.emit_assembly(module))
        return
    header = {function.__name__: _parameters(function)[2:] for function in KERNELS}
    header |= {function.__name__: _parameters(function) for function in EXPORTS}
    sys.stdout.buffer.write(json.dumps(header).encode() + b"\n" + machine.emit_object(module))


if __name__ == "__main__":
    main()
