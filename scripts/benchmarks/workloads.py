"""The workloads on which servers are compared, sent by the code behind ``shardwell bench``."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shardwell.cluster.bench.client import Answer, BenchTarget
from shardwell.cluster.bench.load import LoadSpec, Run, run_load
from shardwell.cluster.bench.prompts import RandomPrompts
from shardwell.cluster.bench.report import summarize

# Special tokens are spelt out, so that no server can hold one back and seem to start late.
_FIELDS = {"temperature": 0, "ignore_eos": True, "skip_special_tokens": False}


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    streams: int
    input_len: int
    output_len: int
    counts: Literal["decode", "output", "prompt"]  # decode leaves out the wait for the first token

    def shortened(self, tokens: int) -> "Workload":
        input_len, output_len = min(self.input_len, tokens), min(self.output_len, tokens)
        return replace(self, input_len=input_len, output_len=output_len)

    def measure(self, url: str) -> float:
        """Tokens a second, on prompts that the server has never seen."""
        prompts = RandomPrompts(self.streams, self.input_len)
        fields = _FIELDS | {"max_tokens": self.output_len}
        run = flawless(
            run_load(BenchTarget(url), LoadSpec(prompts, fields, concurrency=self.streams))
        )
        report = summarize(run)
        asked = (self.streams * self.input_len, self.streams * self.output_len)
        if (done := (report.prompt_tokens, report.output_tokens)) != asked:
            sys.exit(f"{url} counted {done} tokens in and out, where {asked} were asked for.")
        first_s = max(each.ttft_s for each in run.answers)
        return self.rate(first_s, sum(each.decode_s for each in run.answers), run.duration_s)

    def rate(self, first_s: float, decode_s: float, total_s: float) -> float:
        """From the longest wait for a first token, all streams' time after it, and the whole."""
        if self.counts == "decode":
            return self.streams * (self.output_len - 1) / decode_s
        if self.counts == "prompt":
            return self.streams * self.input_len / first_s
        return self.streams * self.output_len / total_s


ONE_STREAM = Workload("one", "One stream, 128/128", 1, 128, 128, "decode")
MANY_STREAMS = Workload("many", "16 streams, 128/128", 16, 128, 128, "output")
LONG_PROMPT = Workload("prefill", "One 4,096-token prompt", 1, 4096, 1, "prompt")
WORKLOADS = (ONE_STREAM, MANY_STREAMS, LONG_PROMPT)
# They briefly touch the code that each workload runs: one row, many rows, and a long chunk.
WARM_UPS = (ONE_STREAM.shortened(8), MANY_STREAMS.shortened(4), LONG_PROMPT.shortened(256))


def warm_up(url: str) -> None:
    for work in WARM_UPS:
        work.measure(url)


def flawless(run: Run) -> Run:
    if run.errors:
        sys.exit(f"A request to {run.url} failed: {run.errors[0]}")
    return run


def decode_rate(answers: Sequence[Answer]) -> float:
    tokens = sum(each.output_tokens - 1 for each in answers)
    return tokens / sum(each.decode_s for each in answers)
