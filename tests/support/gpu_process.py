"""Triton chooses between compiling and interpreting when it is imported: a process for each."""

import atexit
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager


def _start(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    atexit.register(os._exit, 0)  # freeing the compiler's objects one by one takes seconds


def _call(module, function, args):
    return getattr(importlib.import_module(module), function)(*args)


@contextmanager
def triton_process(module, *, interpret):
    """Yields ``call(function, *args)``, which runs a function of ``module`` in that process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (interpret,)) as pool:
        yield lambda name, *args: pool.submit(_call, module, name, args).result()
