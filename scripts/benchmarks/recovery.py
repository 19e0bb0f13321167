"""A drill: real signals to real processes at TP=2, and the longest pause in four open streams.

Exits 1 if a stream breaks, a token differs from an undisturbed run, or a victim stays alive.
"""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import harness
import psutil
from streams import Stream, client, request

STREAMS = 4
TOKENS_BEFORE = 16


@dataclass(frozen=True)
class Drill:
    name: str
    victim: str
    fault: signal.Signals
    standby: int
    target_s: float


DRILLS = [
    Drill("Worker SIGKILL", "worker", signal.SIGKILL, 0, 6),
    Drill("Worker SIGSTOP", "worker", signal.SIGSTOP, 0, 20),
    Drill("Driver SIGKILL", "driver", signal.SIGKILL, 0, 20),
    Drill("Worker SIGKILL, with a standby", "worker", signal.SIGKILL, 1, 1.5),
]


def run(server: harness.Server, drill: Drill | None, rank: int = 0) -> list[Stream]:
    while len((status := server.status())["replicas"][0]["standby"]) < (
        drill.standby if drill else 0
    ):
        time.sleep(0.5)
    streams = [Stream(request(number)) for number in range(STREAMS)]
    with client(server.url) as http, ThreadPoolExecutor(STREAMS) as pool:
        readers = [pool.submit(stream.read, http, status["model"]) for stream in streams]
        if drill:
            while min(len(stream.tokens) for stream in streams) < TOKENS_BEFORE:
                if any(reader.done() for reader in readers):
                    break
                time.sleep(0.01)
            replica = status["replicas"][0]
            victim = replica["driver"] if drill.victim == "driver" else replica["workers"][rank]
            os.kill(victim["pid"], drill.fault)
        for reader in readers:
            reader.result()
    if drill and psutil.pid_exists(victim["pid"]):
        sys.exit(f"{drill.name}: process {victim['pid']} is still there.")
    return streams


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--dtype", default="auto", help="tokens must be equal only in float32")
    options = parser.parse_args()
    harness.confine(options.cores)
    pauses: dict[str, list[float]] = {drill.name: [] for drill in DRILLS}
    same = dict.fromkeys(pauses, True)
    for standby in (0, 1):
        watchdog = f'{{"standby": {standby}, "max_restarts": {10 * options.repeats}}}'
        flags = "-tp", 2, "--dtype", options.dtype, "--watchdog", watchdog
        with harness.shardwell(options.model, *flags) as server:
            undisturbed = [stream.tokens for stream in run(server, None)]
            for drill in (drill for drill in DRILLS if drill.standby == standby):
                for repeat in range(options.repeats):
                    streams = run(server, drill, rank=repeat % 2)
                    pauses[drill.name].append(max(stream.longest_pause for stream in streams))
                    same[drill.name] &= [stream.tokens for stream in streams] == undisturbed
                    harness.note(f"{drill.name}: {pauses[drill.name][-1]:.2f} s")
    harness.print_table(
        ["Fault", "Longest pause, s", "Target, s", "", "Same tokens"],
        [
            [
                drill.name,
                harness.spread(pauses[drill.name], 2),
                drill.target_s,
                harness.verdict(max(pauses[drill.name]) <= drill.target_s),
                "yes" if same[drill.name] else "NO",
            ]
            for drill in DRILLS
        ],
    )
    harness.save(options, pauses_s=pauses, same_tokens=same)
    sys.exit(options.dtype == "float32" and not all(same.values()))


if __name__ == "__main__":
    main()
