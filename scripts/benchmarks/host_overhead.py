"""What a step costs when the runner does no work: the scheduler, the step channel and delivery.

The engine's own step loop and request server run against a worker process on the real step
channel, and a client process that reads the deltas.
"""

import asyncio
import multiprocessing
import socket
import statistics
import time
from types import SimpleNamespace

import harness
import uvloop

from shardwell.cluster.engine.policy import StepTimeEstimator
from shardwell.cluster.engine.request_server import RequestServer
from shardwell.cluster.engine.scheduler import Output, Scheduler
from shardwell.cluster.engine.scheduler_config import SchedulerConfig
from shardwell.cluster.engine.steps import StepLoop
from shardwell.cluster.engine.wire import Submit
from shardwell.cluster.engine.worker_executor import WorkerExecutor
from shardwell.cluster.protocol import Request
from shardwell.core.endpoint import LOOPBACK, Endpoint
from shardwell.core.framing import Hello, frame
from shardwell.core.protocol import Sampling, Step, StepResult
from shardwell.workers.channel import StepChannel

STEPS = 512
SPAWN = multiprocessing.get_context("spawn")
SHAPE = SimpleNamespace(num_heads=32, head_dim=128, hidden_size=4096, mlp_width=14336)
CASES = [  # running, context, waiting, target in ms
    (1, 128, 0, 0.3),
    (1, 65536, 0, 0.3),
    (256, 128, 0, 2),
    (256, 8192, 0, 2),
    (256, 128, 2560, 2),
]


class IdleRunner:
    def launch(self, step: Step, late_masks: object) -> SimpleNamespace:
        result = StepResult(step.id, [1] * len(step.slots))
        return SimpleNamespace(ready=lambda: True, result=lambda: result)


def work(driver: Endpoint) -> None:
    StepChannel(driver, 0).serve(IdleRunner(), obey=None)


class IdleExecutor(WorkerExecutor):
    """The step channel of every executor, to one process that only answers."""

    reserve_devices = _spawn = None

    async def open(self) -> None:
        self.workers = {0: None}
        await self._connect()

    async def _serve(self, worker: None, driver: Endpoint) -> None:
        self.process = SPAWN.Process(target=work, args=(driver,), daemon=True)
        self.process.start()


def ask(port: int, key: str, count: int, context: int) -> None:
    with socket.create_connection((LOOPBACK, port)) as connection:
        connection.sendall(frame(Hello(key)))
        for id in range(count):
            # Uneven lengths, so that the requests do not all cross a block's edge in one step.
            request = Request([id] * (context + id % 16), Sampling(), max_tokens=8 * STEPS)
            connection.sendall(frame(Submit(id, request, [], 0)))
        while connection.recv(1 << 20):
            pass


async def measure(running: int, context: int, waiting: int) -> float:
    """Milliseconds for each step in which all ``running`` requests decode."""
    loop, length = asyncio.get_running_loop(), context + 9 * STEPS
    scheduler = Scheduler(SchedulerConfig(running * (length // 16 + 1), length, running, 8192))
    server = RequestServer(scheduler, running + waiting, tokenizer=None, vocab_size=0)
    executor = IdleExecutor(SimpleNamespace(limits=None), LOOPBACK)
    done, times = loop.create_future(), []
    port, key = await server.listener.open(LOOPBACK), server.listener.key
    client = SPAWN.Process(target=ask, args=(port, key, running + waiting, context), daemon=True)
    client.start()
    await executor.open()
    while len(scheduler.sequences) < running + waiting:
        await asyncio.sleep(0.05)

    def emit(outputs: list[Output]) -> None:
        server.deliver(outputs)
        if len(outputs) == running:
            times.append(time.perf_counter())
        if len(times) > STEPS:
            executor.on_result = lambda result: None
            done.set_result(None)

    StepLoop(scheduler, executor, StepTimeEstimator(SHAPE), emit).pump()
    await done
    for process in executor.process, client:
        process.kill()
        process.join()
    return 1000 * (times[-1] - times[0]) / STEPS


def main() -> None:
    options = harness.argument_parser(__doc__).parse_args()
    harness.confine(options.cores)
    rows = []
    for *case, target in CASES:
        samples = [uvloop.run(measure(*case)) for _ in range(options.repeats)]
        met = statistics.median(samples) < target
        rows.append([*case, harness.spread(samples, 3), target, harness.verdict(met)])
    harness.print_table(["Running", "Context", "Waiting", "ms a step", "Target", ""], rows)
    harness.save(options, rows=rows)


if __name__ == "__main__":
    main()
