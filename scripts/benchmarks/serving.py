#!/usr/bin/env python3
"""Compare Shardwell with llama.cpp, vLLM and the machine's limit, over HTTP, on the same cores.

The servers take turns in every round, so that a machine that drifts treats them alike.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from itertools import zip_longest
from statistics import median

import chart
import harness
import peers
from harness import Server, note, print_table, ratio, spread, verdict
from limits import Machine, measure_machine
from workloads import LONG_PROMPT, MANY_STREAMS, ONE_STREAM, WORKLOADS, Workload, warm_up

from shardwell.workers.checkpoint.source import fetch_metadata, locate
from shardwell.workers.spec import read_spec

OVER_PEER = {ONE_STREAM: 1.15, MANY_STREAMS: 1.6, LONG_PROMPT: 1.3}
TP2_OVER_TP1 = 0.8
TP1, TP2 = "Shardwell TP=1", "Shardwell TP=2"

Samples = dict[Workload, dict[str, list[float]]]  # tokens a second, by server


def main() -> None:
    parser = harness.argument_parser(__doc__)
    names = [each.name for each in WORKLOADS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="workloads")
    parser.add_argument("--tp", nargs="*", type=int, default=[1, 2], help="Shardwell's TP sizes")
    parser.add_argument("--chart", type=harness.output_file, metavar="SVG", help="draw it here")
    peers.add_arguments(parser)
    options = parser.parse_args()
    cpus = harness.confine(options.cores)
    rivals = peers.from_options(options, cpus)
    if not rivals and not options.tp:
        parser.error("there is no server to measure")
    spec = read_spec(fetch_metadata(locate(options.model)))

    samples: Samples = {each: {} for each in WORKLOADS if each.name in options.only}
    machines = []
    with ExitStack() as running:
        for name, server in rivals.items():
            note(f"Starting {name}")
            warm_up(running.enter_context(server).url)
            server.freeze()
        for _ in range(options.repeats):
            machines.append(measure_machine(options.cores))
            for name, turn in turns(options.model, options.tp, rivals):
                with turn as url:
                    for work, by_server in samples.items():
                        by_server.setdefault(name, []).append(work.measure(url))
                        note(f"{name}: {work.title}: {by_server[name][-1]:,.1f}")

    machine = Machine(max(m.bytes_per_s for m in machines), max(m.flops for m in machines))
    limits = {work: machine.limit(spec, work) for work in samples}
    figures = {work.name: {**samples[work], "limit": limits[work]} for work in samples}
    harness.save(options, machine=asdict(machine), tokens_per_s=figures)
    caption = (
        f"{options.model.rstrip('/').rpartition('/')[2]} on {options.cores} cores of "
        f"{harness.processor()}: {machine.bytes_per_s / 1e9:.1f} GB/s, "
        f"{machine.flops / 1e9:.0f} GFLOP/s. Median of {options.repeats}."
    )
    print(caption, end="\n\n")
    print_speeds(samples, limits)
    print_table(["Work", "Ratio", "Measured", "Target", ""], ratios(samples, limits, list(rivals)))
    if options.chart:
        panels = [
            chart.Panel(heading(work), {k: median(v) for k, v in ordered(each)}, limits[work])
            for work, each in samples.items()
        ]
        options.chart.write_text(chart.draw(caption, panels))


def turns(
    model: str, sizes: Sequence[int], rivals: dict[str, Server]
) -> list[tuple[str, AbstractContextManager[str]]]:
    """One round, in which ours and theirs alternate."""
    ours = [(f"Shardwell TP={size}", started(model, size)) for size in sizes]
    theirs = [(name, thawed(server)) for name, server in rivals.items()]
    return [turn for pair in zip_longest(ours, theirs) for turn in pair if turn]


@contextmanager
def started(model: str, size: int) -> Iterator[str]:
    """Shardwell starts anew for each turn, because its watchdog would take a freeze for a fault."""
    with harness.shardwell(model, "--device", "cpu", "-tp", size) as server:
        warm_up(server.url)
        yield server.url


@contextmanager
def thawed(server: Server) -> Iterator[str]:
    server.thaw()
    ONE_STREAM.shortened(8).measure(server.url)
    yield server.url
    server.freeze()


def heading(work: Workload) -> str:
    return f"{work.title}: {work.counts} tokens/s"


def ordered(by_server: dict[str, list[float]]) -> list[tuple[str, list[float]]]:
    return sorted(by_server.items(), key=lambda item: not item[0].startswith("Shardwell"))


def print_speeds(samples: Samples, limits: dict[Workload, float]) -> None:
    names = [name for name, _ in ordered(next(iter(samples.values())))]
    rows = [[name, *(spread(each[name]) for each in samples.values())] for name in names]
    rows.append(["The limit", *(f"{limit:,.0f}" for limit in limits.values())])
    print_table(["", *map(heading, samples)], rows)


def ratios(
    samples: Samples, limits: dict[Workload, float], rivals: Sequence[str]
) -> Iterator[list[str]]:
    for work, speeds in samples.items():
        ours = [name for name in speeds if name not in rivals]
        pairs = []
        if rivals:
            fastest = max(rivals, key=lambda name: median(speeds[name]))
            best = max(ours, key=lambda name: median(speeds[name]), default=None)
            pairs += [(name, fastest, OVER_PEER[work] if name == best else None) for name in ours]
        if TP1 in ours and TP2 in ours:
            pairs.append((TP2, TP1, TP2_OVER_TP1))
        for name, other, target in pairs:
            value = ratio(speeds[name], speeds[other])
            judged = [f"{target:.2f}", verdict(value >= target)] if target else ["", ""]
            yield [work.title, f"{name} over {other}", f"{value:.2f}", *judged]
        for name in ours:
            share = median(speeds[name]) / limits[work]
            yield [work.title, f"{name} over the limit", f"{share:.2f}", "", ""]


if __name__ == "__main__":
    main()
