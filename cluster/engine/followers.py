"""Child processes that hold ranks 1 and up of a ``LocalEngine``, and repeat what rank 0 does."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

import torch

from shardwell.parallel.group import Group, GroupError
from shardwell.parallel.rendezvous import Transport, form_group
from shardwell.workers.config import RunnerConfig
from shardwell.workers.runner import Runner

LOOPBACK = "127.0.0.1"
_FORM_S = 300.0  # the other ranks may still be loading


@dataclass(frozen=True)
class Layout:
    config: RunnerConfig
    world_size: int
    threads: int
    transport: Transport

    def device(self, rank: int) -> str:
        """Ranks take the visible GPUs in turn, and share them if there are too few."""
        return "cpu" if self.config.device == "cpu" else f"cuda:{rank % torch.cuda.device_count()}"

    def form(self, rank: int, port: int, cancelled: threading.Event) -> Group:
        return form_group(
            LOOPBACK,
            port,
            rank,
            self.world_size,
            address=LOOPBACK,
            device=self.device(rank),
            timeout_s=_FORM_S,
            cancelled=cancelled,
            transport=self.transport,
        )


class Followers:
    """They outlast an engine, so that the next one need not wait for torch to be imported again."""

    def __init__(self, count: int) -> None:
        self.lost = threading.Event()
        self.on_loss: Callable[[], None] = lambda: None
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, count + 1):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-m", __name__, str(rank), str(theirs.fileno())]
                process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            self._connections.append(ours)
            self._processes.append(process)
            threading.Thread(target=self._watch, args=(process,), daemon=True).start()

    def __len__(self) -> int:
        return len(self._processes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tell(self, count: int, method: str, *arguments: object) -> None:
        """Have the first ``count`` call a method of their runner, or ``load`` or ``join``."""
        try:
            for connection in self._connections[:count]:
                connection.send((method, arguments))
        except OSError as error:
            raise GroupError("A rank's process has ended; see its output.") from error

    def collect(self, count: int) -> list[int]:
        """Their answers to ``measure_kv_blocks``, the only call that has one."""
        try:
            return [connection.recv() for connection in self._connections[:count]]
        except (EOFError, OSError) as error:
            raise GroupError("A rank's process has ended; see its output.") from error

    def close(self) -> None:
        for connection, process in zip(self._connections, self._processes, strict=True):
            connection.close()
            process.kill()
            process.wait()

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        process.wait()
        self.lost.set()
        self.on_loss()


class _Follower:
    def __init__(self, rank: int, connection: Connection) -> None:
        self._rank = rank
        self._connection = connection
        self._orders: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._runner: Runner | None = None
        self._group: Group | None = None

    def listen(self) -> None:
        """On its own thread, so that a rank stuck in a collective still ends with its parent."""
        try:
            while True:
                order = self._connection.recv()
                if order[0] != "abort":
                    self._orders.put(order)
                elif self._group:
                    self._group.abort()
        finally:
            os._exit(0)

    def obey(self) -> None:
        while True:
            method, arguments = self._orders.get()
            try:
                self._call(method, *arguments)
            except GroupError:
                continue  # rank 0 hears of it too, and decides what follows

    def _call(self, method: str, *arguments: Any) -> None:
        if method == "load":
            self._layout: Layout = arguments[0]
            layout, self._runner = self._layout, None
            if layout.config.device == "cuda":
                torch.cuda.set_device(layout.device(self._rank))
            self._runner = Runner(
                layout.config, self._rank, layout.world_size, lambda *_: None, layout.threads
            )
            return
        assert self._runner is not None
        if method == "join":
            self._runner.leave()
            self._group = self._layout.form(self._rank, arguments[0], threading.Event())
            self._runner.join(self._group)
        elif method == "measure_kv_blocks":
            self._connection.send(self._runner.measure_kv_blocks())
        else:
            getattr(self._runner, method)(*arguments)


if __name__ == "__main__":
    follower = _Follower(int(sys.argv[1]), Connection(int(sys.argv[2])))
    threading.Thread(target=follower.listen, daemon=True).start()
    follower.obey()
