"""OpenVINO GenAI's side of ``peers.OpenVino``. It runs in that peer's environment, not in ours.

It prints the token ids of a text, and then answers each line of prompts with a line of times.
"""

import json
import sys
import time
from itertools import count
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

_request_ids = count()


def main(gguf: str, threads: str, batch_tokens: str, text: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # in GB; left to grow, it would be copied during the first runs
    scheduler.max_num_batched_tokens = int(batch_tokens)
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)
    encoded = pipeline.get_tokenizer().encode(text, add_special_tokens=False)
    reply(encoded.input_ids.data[0].tolist())
    for line in sys.stdin:
        reply(generate(pipeline, **json.loads(line)))


def generate(pipeline: Any, prompts: list[list[int]], max_tokens: int) -> list[list[float]]:
    """For each prompt, the seconds from the start to each of its tokens."""
    config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
    tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    arrivals: list[list[float]] = [[] for _ in prompts]
    start = time.perf_counter()
    handles = [pipeline.add_request(next(_request_ids), each, config) for each in tensors]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter() - start
        for handle, times in zip(handles, arrivals, strict=True):
            while handle.can_read():
                times += [now for output in handle.read().values() for _ in output.generated_ids]
    return arrivals


def reply(value: object) -> None:
    # The library prints to stdout too.
    print("\nreply", json.dumps(value), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
