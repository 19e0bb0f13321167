"""Starts and ends many engines in one process, in each way in turn. Exits 1 if anything piles up.

The first half has an embedded Ray for each engine. The second half shares one that stays, as a
caller's own would, so that placement groups can be counted.
"""

import os
import sys
from pathlib import Path

import harness
import psutil
import ray

from shardwell import LLM, SamplingParams
from shardwell.cluster.placement.connection import lease


def cycle(model: str, number: int) -> None:
    llm = LLM(model, tensor_parallel_size=1 + number % 2, max_model_len=256)
    llm.generate("Hello", SamplingParams(max_tokens=4), use_tqdm=False)
    if number % 3 == 0:
        llm.close()
    elif number % 3 == 1:
        with llm:
            pass
    # and otherwise it is just dropped


def holdings() -> dict[str, int]:
    me = psutil.Process()
    groups = ray.util.placement_group_table().values() if ray.is_initialized() else []
    return {
        "processes": len(me.children(recursive=True)),
        "file descriptors": me.num_fds(),
        "threads": me.num_threads(),
        "placement groups": sum(group["state"] != "REMOVED" for group in groups),
        "shared-memory segments": len(list(Path("/dev/shm").iterdir())),
    }


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--cycles", type=int, default=20)
    options = parser.parse_args()
    os.environ.pop("RAY_ADDRESS", None)
    rows = []
    for ray_stays in (False, True):
        held = lease() if ray_stays else None
        seen = []
        for number in range(options.cycles // 2):
            cycle(options.model, number)
            seen.append(holdings())
            harness.note(str(seen[-1]))
        if held:
            held.release()
        kind = "a Ray that stays" if ray_stays else "embedded Rays"
        # By the second, both TP sizes have run, and Ray has started the threads that it keeps.
        rows += [[kind, name, seen[1][name], seen[-1][name]] for name in seen[0]]
    harness.print_table(["On", "", "After the second", "After the last"], rows)
    sys.exit(any(last > first for _, _, first, last in rows))


if __name__ == "__main__":
    main()
