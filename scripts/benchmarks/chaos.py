"""A seeded run of mixed faults under load, in float32. Exits 1 if anything is lost or leaks.

Half of the load goes through a Python handle and half over HTTP. Only an HTTP client whose own
gateway is killed may have to ask again.
"""

import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import harness
import httpx
import psutil
from streams import Stream, client, request

from shardwell import LLM, SamplingParams

FAULTS = {
    "worker killed": 45,
    "worker killed, and its successor": 10,
    "both workers killed": 8,
    "worker frozen": 12,
    "worker frozen for a moment": 8,
    "standby killed": 5,
    "gateway killed": 6,
    "driver killed": 4,
    "driver frozen": 2,
}
CLIENTS = 6
DRIVER_GROWTH = 8 << 20  # what an allocator's ups and downs can explain
WATCHDOG = {"standby": 1, "heartbeat_timeout_s": 3, "max_restarts": 1000}


def wait(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 300
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit("The deployment did not come back within 300 s.")
        time.sleep(0.05)
    return value


class Load:
    def __init__(self, llm: LLM) -> None:
        self.llm, status = llm, llm.status()
        self.http, self.model = client(status.endpoint), status.model
        # The last ones take several steps to prefill.
        self.bodies = [request(n, words=150 if n > 8 else 12, max_tokens=32) for n in range(12)]
        self.expected = [self.by_handle(body) for body in self.bodies]
        self.outcomes: list[str] = []
        self.gateway_down = threading.Event()
        self.gateway_kills = 0
        self.stop = threading.Event()
        self.threads = [
            threading.Thread(target=self.ask, args=[n], daemon=True) for n in range(CLIENTS)
        ]

    def by_handle(self, body: dict[str, Any]) -> list[int]:
        params = SamplingParams(**{key: value for key, value in body.items() if key != "prompt"})
        deltas = self.llm.stream(body["prompt"], params)
        return [token for delta in deltas for token in delta.token_ids]

    def by_http(self, body: dict[str, Any]) -> list[int]:
        while True:
            kills, down = self.gateway_kills, self.gateway_down.is_set()
            try:
                return Stream(body).read(self.http, self.model)
            except httpx.TransportError:
                if not down and kills == self.gateway_kills:
                    raise
                time.sleep(0.2)

    def ask(self, number: int) -> None:
        choices = random.Random(number)
        while not self.stop.is_set():
            index = choices.randrange(len(self.bodies))
            try:
                tokens = (self.by_http if number % 2 else self.by_handle)(self.bodies[index])
                self.outcomes.append("same" if tokens == self.expected[index] else "changed")
            except Exception as error:
                harness.note(f"Lost a request: {error!r}")
                self.outcomes.append("lost")
                time.sleep(1)


def inflict(fault: str, llm: LLM, load: Load, chance: random.Random) -> None:
    status = llm.status()
    replica = status.replicas[0]
    workers = [worker.pid for worker in replica.workers]
    victims = {
        "worker": [chance.choice(workers)],
        "both": workers,
        "standby": [spare.pid for spare in replica.standby],
        "gateway": [status.gateway.pid],
        "driver": [replica.driver.pid],
    }[fault.split()[0]]
    if fault == "gateway killed":
        load.gateway_down.set()
        load.gateway_kills += 1
    for pid in victims:
        os.kill(pid, signal.SIGSTOP if "frozen" in fault else signal.SIGKILL)
    if fault.endswith("moment"):
        time.sleep(1)
        os.kill(victims[0], signal.SIGCONT)
        return
    if fault.endswith("successor"):
        victims += wait(lambda: {w.pid for w in llm.status().replicas[0].workers} - set(workers))
        os.kill(victims[-1], signal.SIGKILL)
    wait(lambda: not any(map(psutil.pid_exists, victims)))
    if fault == "gateway killed":
        wait(lambda: llm.status().gateway not in (None, status.gateway))
        load.gateway_down.clear()
    elif fault != "standby killed":
        wait(lambda: llm.status().incident_counts != status.incident_counts)
    wait(lambda: llm.status().state == "ready")


def holdings() -> tuple[int, set[Path], int]:
    """Processes, named shared memory, and the anonymous segments that processes have mapped."""
    processes, segments = psutil.Process().children(recursive=True), set()
    for process in processes:
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            segments |= {line.split()[4] for line in lines if "/memfd:" in line}
    return len(processes), set(Path("/dev/shm").iterdir()), len(segments)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    harness.confine(options.cores)
    chance = random.Random(options.seed)
    faults = chance.choices(list(FAULTS), list(FAULTS.values()), k=options.faults)
    settings = {"dtype": "float32", "max_num_batched_tokens": 64, "watchdog": WATCHDOG}
    memory: dict[int, list[int]] = {}
    with LLM(options.model, tensor_parallel_size=2, port=0, **settings) as llm:
        load = Load(llm)
        wait(lambda: llm.status().replicas[0].standby)
        before = holdings()
        for thread in load.threads:
            thread.start()
        for number, fault in enumerate(faults, 1):
            tokens = llm.status().counters.generation_tokens + chance.randrange(30, 90)
            wait(lambda tokens=tokens: llm.status().counters.generation_tokens > tokens)
            driver = llm.status().replicas[0].driver.pid
            memory.setdefault(driver, []).append(psutil.Process(driver).memory_info().rss)
            harness.note(f"{number}: {fault}")
            inflict(fault, llm, load, chance)
        load.stop.set()
        for thread in load.threads:
            thread.join()
        wait(lambda: llm.status().replicas[0].standby)
        after, incidents = holdings(), llm.status().incident_counts

    outcomes, longest = Counter(load.outcomes), max(memory.values(), key=len)
    growth = longest[-1] - longest[0]
    leaks = after[0] - before[0], len(after[1] - before[1]), after[2] - before[2]
    left = len(psutil.Process().children(recursive=True))
    figures = {
        "Faults": dict(Counter(faults)),
        "Incidents": incidents,
        "Requests": len(load.outcomes),
        "Lost": outcomes["lost"],
        "Changed": outcomes["changed"],
        "Leaked processes, named and anonymous segments": leaks,
        "Processes left after closing": left,
        "Driver memory": f"{growth / 2**20:+.1f} MiB over its {len(longest)} faults",
    }
    harness.print_table(["", ""], figures.items())
    harness.save(options, **figures)
    sys.exit(set(outcomes) != {"same"} or any(leaks) or left > 0 or growth > DRIVER_GROWTH)


if __name__ == "__main__":
    main()
