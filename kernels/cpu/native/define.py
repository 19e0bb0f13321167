"""The decorators that turn Python functions into native ones."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

# No fastmath: NaN and infinity must reach the checks that look for them.
OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}

#: Marks an intrinsic that only the target has, until ``build`` links the unit. Numba compiles its
#: own copy of the code for this host, which never runs, and takes it for a C function.
DEFERRED = "deferred."

KERNELS: list[Callable[..., Any]] = []
EXPORTS: list[Callable[..., Any]] = []


def kernel(function: Decorated) -> Decorated:
    """A function of ``(task, thread, *arguments)`` that a launcher calls once for each task.

    Its annotations say how to read the arguments from a record. A kernel that runs as a single
    task may return True to stop the program that it is part of.
    """
    KERNELS.append(function)
    return function


def export(function: Decorated) -> Decorated:
    """A function that Python calls directly, with a 64-bit word for each argument."""
    EXPORTS.append(function)
    return function


def native(function: Decorated) -> Decorated:
    """A helper, compiled for each combination of argument types that it is called with."""
    register_jitable(**OPTIONS)(function)
    return function


def inline(function: Decorated) -> Decorated:
    """A helper that takes or returns tiles, which stay in registers only if it is inlined."""
    register_jitable(forceinline=True, **OPTIONS)(function)
    return function


def primitive(define: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM IR.

    ``define`` takes the arguments' types, and returns the result's type and a function of
    ``(builder, *values)`` that emits the code. Integers reach that function as 64 bits.
    """

    def typer(_context: Any, *kinds: Any) -> Any:
        result, emit = define(*kinds)

        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        # Literals stay in the signature: it is the key under which Numba finds ``generate``.
        return result(
            *(k if isinstance(k, types.Literal) else _widened(k) for k in kinds)
        ), generate

    signature = inspect.signature(define)
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [context, *signature.parameters.values()]
    typer.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    typer.__name__ = define.__name__
    operation: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return operation


def _widened(kind: Any) -> Any:
    return types.int64 if isinstance(kind, types.Integer) else kind


def binary_operator(name: str, left: Any, right: Any, define: Callable[..., Any]) -> None:
    """Give ``operator.<name>`` a meaning, defined as for ``primitive``, for two classes of type."""

    def typer(a: Any, b: Any) -> Any:
        matches = isinstance(a, left) and isinstance(b, right)
        return define(a, b)[0](_widened(a), _widened(b)) if matches else None

    def generate(_context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return define(*signature.args)[1](builder, *values)

    for spelling in (name, f"i{name}"):
        if operation := getattr(operator, spelling, None):
            type_callable(operation)(lambda _context: typer)
            lower_builtin(operation, left, right)(generate)
