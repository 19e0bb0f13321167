"""Making a real worker fail at a chosen step, through Ray's own way of running code in an actor.

The product has no hooks for this, so what the tests break is what users run.
"""

import os
import signal
import sys
import time

import ray

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(3600)


def raise_bug():
    print("last words", flush=True)
    raise ZeroDivisionError("a bug")


def raise_cuda_error():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def run_out_of_memory():
    import torch

    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def _arm(worker, when, action):
    runner, launch, seen = worker._runner, worker._runner.launch, []

    def sabotaged(step):
        seen.append(step)
        if when(step, len(seen)):
            runner.launch = launch
            action()
        return launch(step)

    runner.launch = sabotaged


def driver_of(handle, replica=0):
    controller = handle._deployment.controller
    find = controller.__ray_call__.remote(lambda self: self._fleet.keepers[replica]._driver.actor)
    return ray.get(find)


def arm(handle, rank, action, when, replica=0):
    """Run ``action`` in that worker, once, before the first step with ``when(step, number)``."""
    find = driver_of(handle, replica).__ray_call__
    worker = ray.get(find.remote(lambda self: self.replica.crew.members[rank].actor))
    ray.get(worker.__ray_call__.remote(_arm, when, action))


def at_step(number):
    return lambda step, seen: seen == number


def arm_for_good(handle, rank, action, when):
    """Like ``arm``, for that rank's successors too. Returns what stops it."""

    def patch(driver):
        crew = driver.replica.crew
        form = crew.form

        async def armed(*args):
            await crew.members[rank].actor.__ray_call__.remote(_arm, when, action)
            await form(*args)

        crew.form = armed

    driver = driver_of(handle)
    ray.get(driver.__ray_call__.remote(patch))
    arm(handle, rank, action, when)
    return lambda: ray.get(driver.__ray_call__.remote(lambda d: delattr(d.replica.crew, "form")))


def slow_down(handle, seconds, replica=0):
    """A tiny model finishes too soon for a signal from outside to land in mid-answer."""
    arm(handle, 0, None, lambda step, seen: time.sleep(seconds), replica)
