"""Showing what a starting deployment is doing."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeElapsedColumn

from shardwell.cluster.status import Stage, Status

_PLAIN_EVERY_S = 5


def _stages(status: Status) -> dict[str, Stage]:
    stages = {}
    for replica in status.replicas:
        prefix = f"replica {replica.index} " if len(status.replicas) > 1 else ""
        for worker in replica.workers:
            if worker.stage:
                stages[f"{prefix}rank {worker.rank} ({worker.device})"] = worker.stage
    return stages


@contextlib.contextmanager
def startup_progress(console: Console | None = None) -> Iterator[Callable[[Status], None]]:
    """Bars on a terminal; elsewhere a line for each new stage, and one now and then within it."""
    console = console or Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        said: dict[str, tuple[str, float]] = {}

        def say(status: Status) -> None:
            for who, stage in _stages(status).items():
                name, at = said.get(who, ("", 0))
                if name != stage.name or time.monotonic() - at > _PLAIN_EVERY_S:
                    said[who] = stage.name, time.monotonic()
                    share = f" {stage.done / stage.total:.0%}" if stage.total > 1 else ""
                    console.print(f"{who}: {stage.name}{share}", markup=False, highlight=False)

        yield say
        return

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as bars:
        bars.add_task("Starting", total=None)
        tasks: dict[str, TaskID] = {}

        def draw(status: Status) -> None:
            for who, stage in _stages(status).items():
                if who not in tasks:
                    tasks[who] = bars.add_task(who)
                text = f"{who}: {stage.name}"
                bars.update(tasks[who], description=text, completed=stage.done, total=stage.total)

        yield draw
