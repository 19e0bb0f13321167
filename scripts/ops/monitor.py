"""Ray's autoscaler, made to try a host again after a set-up or a restart of it has failed.

Ray never returns to a node that failed once. A cloud gives it a new node instead, but a listed host
keeps its address, so one that was down for 15 minutes would stay out until the head restarts.

It takes the arguments of Ray's own monitor.py, and has that name so that `ray stop` finds it.
"""

import runpy

from ray.autoscaler._private.autoscaler import StandardAutoscaler

_process_completed_updates = StandardAutoscaler.process_completed_updates


def _process_and_forgive(self: StandardAutoscaler) -> None:
    _process_completed_updates(self)
    self.num_failed_updates.clear()


if __name__ == "__main__":
    StandardAutoscaler.process_completed_updates = _process_and_forgive
    runpy.run_module("ray.autoscaler._private.monitor", run_name="__main__")
