#!/usr/bin/env python3
"""Measure speculation, on against off. Exits 1 if it changes any answer."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from statistics import median

import harness
from harness import Server, note, print_table, spread, verdict
from workloads import MANY_STREAMS, decode_rate, flawless, warm_up

from shardwell.cluster.bench.client import Answer, BenchTarget
from shardwell.cluster.bench.load import LoadSpec, run_load

CODE = """\
def summarise(orders, tax_rate):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.coupon is not None:
            price -= order.coupon.amount
        totals[order.customer] = totals.get(order.customer, 0) + price
    return {name: round(total * (1 + tax_rate), 2) for name, total in totals.items()}
"""
PROSE = (
    "The ferry leaves the north harbour at seven each morning and calls at three islands before "
    "noon. Passengers with bicycles should board first and leave them on the lower deck. In winter "
    "the last crossing is often cancelled, so visitors are advised to check the notice beside the "
    "ticket office. Hot drinks are sold on board, but the kitchen closes twenty minutes before the "
    "boat reaches its final stop."
)


@dataclass(frozen=True)
class Task:
    name: str
    target: float  # on over off
    prompts: tuple[str, ...]


TASKS = (
    Task(
        "copying",
        1.5,
        (
            f"Rewrite this function with the name report instead of summarise.\n\n```\n{CODE}```",
            f"Repeat this text exactly, word for word.\n\n{PROSE}",
        ),
    ),
    Task(
        "chat",
        0.95,
        (
            "Write a story about a lighthouse.",
            "Explain how vaccines work.",
            "What should I pack for a week of hiking in the rain?",
            "Write a Python function that merges two sorted lists.",
        ),
    ),
)
TARGET_WITH_A_MODEL = 1.4
BUSY = "streams"  # the task in which drafts cannot help, and must not cost
SAMPLING = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.7, "seed": 1}}


@dataclass
class Result:
    task: str
    sampling: str
    target: float
    off: list[float] = field(default_factory=list)  # decode tokens a second
    on: list[float] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    same_output: bool = True
    texts: list[str] = field(default_factory=list)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--tp", type=int, default=1, help="the TP size")
    parser.add_argument("--config", default='{"method": "ngram"}', help="speculative_config")
    parser.add_argument("--max-tokens", type=int, default=128, help="the longest answer")
    names = [*(task.name for task in TASKS), BUSY]
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument("--flags", default="", help="more flags for both servers")
    options = parser.parse_args()
    harness.confine(options.cores)

    tasks = [task for task in TASKS if task.name in options.tasks]
    if "ngram" not in options.config:
        tasks = [replace(task, target=TARGET_WITH_A_MODEL) for task in tasks]
    cases = [(task, Result(task.name, name, task.target)) for task in tasks for name in SAMPLING]
    busy = [Result(f"{MANY_STREAMS.streams} streams", "greedy", 0.95)] * (BUSY in options.tasks)
    flags = ["--device", "cpu", "-tp", options.tp, *shlex.split(options.flags)]
    with (
        harness.shardwell(options.model, *flags) as off,
        harness.shardwell(options.model, *flags, "--speculative-config", options.config) as on,
    ):
        warm_up(off.url)
        warm_up(on.url)
        for turn in range(options.repeats):
            for task, result in cases:
                compare(off, on, task, options.max_tokens, result)
            for result in busy:
                work = MANY_STREAMS.shortened(options.max_tokens)
                with counting(on, result):
                    for server, rates in [(off, result.off), (on, result.on)][:: (-1) ** turn]:
                        rates.append(work.measure(server.url))

    results = [result for _, result in cases] + busy
    harness.save(options, config=options.config, results=list(map(asdict, results)))
    header = ["Tokens/s", "Off", "On", "Drafts accepted", "Output", "Ratio", "Target", ""]
    print_table(header, map(row_of, results))
    if not all(result.same_output for result in results):
        sys.exit("Speculation changed an answer.")


@contextmanager
def counting(server: Server, result: Result) -> Iterator[None]:
    before = server.status()["counters"]
    yield
    after = server.status()["counters"]
    result.drafted += after["draft_tokens"] - before["draft_tokens"]
    result.accepted += after["accepted_draft_tokens"] - before["accepted_draft_tokens"]


def compare(off: Server, on: Server, task: Task, max_tokens: int, result: Result) -> None:
    """Add a sample to ``result``. The servers alternate, so that drift treats them alike."""
    fields = {**SAMPLING[result.sampling], "max_tokens": max_tokens}

    def ask(server: Server, prompt: str) -> Answer:
        run = run_load(BenchTarget(server.url), LoadSpec([prompt], fields, chat=True))
        return flawless(run).answers[0]

    with counting(on, result):
        pairs = [(ask(off, each), ask(on, each)) for each in task.prompts]
    plain, drafted = zip(*pairs, strict=True)
    result.texts = [each.text for each in plain]
    result.same_output &= result.texts == [each.text for each in drafted]
    result.off.append(decode_rate(plain))
    result.on.append(decode_rate(drafted))
    note(f"{task.name}, {result.sampling}: {result.off[-1]:.1f} off, {result.on[-1]:.1f} on")


def row_of(result: Result) -> list[object]:
    # Of neighbours in time: a machine can drift by more than the 5% in question.
    value = median(on / off for on, off in zip(result.on, result.off, strict=True))
    return [
        f"{result.task}, {result.sampling}",
        spread(result.off),
        spread(result.on),
        f"{result.accepted} of {result.drafted}",
        ("same" if result.same_output else "DIFFERENT") if result.texts else "",
        f"{value:.2f}",
        result.target,
        verdict(value >= result.target),
    ]


if __name__ == "__main__":
    main()
