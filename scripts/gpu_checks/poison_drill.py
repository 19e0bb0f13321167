"""Makes a worker write out of bounds in mid-answer, and checks that the answer is unharmed.

On a GPU that poisons the CUDA context. With ``cpu`` as the argument it is a segmentation fault.
"""

import ctypes
import os
import sys
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
sys.path[0] = str(SCRIPTS.parent)  # for the tests' small model, and their way into a worker

from shardwell import LLM, SamplingParams  # noqa: E402
from tests.support import sabotage  # noqa: E402
from tests.support.checkpoints import tiny_checkpoint  # noqa: E402


def write_out_of_bounds(device: str) -> None:
    if device == "cpu":
        ctypes.memset(8, 0, 8)
    sys.path.append(str(SCRIPTS))
    from gpu_checks.wild_write import launch

    launch()


def main(device: str = "cuda") -> None:
    os.environ.pop("RAY_ADDRESS", None)
    params = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True)
    settings = {"dtype": "float32", "max_num_seqs": 4, "kv_cache_memory_bytes": 8 << 20}
    with LLM(tiny_checkpoint(), device=device, tensor_parallel_size=1, **settings) as llm:
        (undisturbed,) = llm.generate("Hello", params, use_tqdm=False)
        sabotage.arm(llm, 0, lambda: write_out_of_bounds(device), sabotage.at_step(10))
        (resumed,) = llm.generate("Hello", params, use_tqdm=False)
        (incident,) = llm.status().incidents
    assert resumed.outputs == undisturbed.outputs, "the tokens changed"
    cause = incident.cause.splitlines()[0]
    print(f"{cause}; {incident.action} in {incident.duration_s:.1f} s, with the same tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
