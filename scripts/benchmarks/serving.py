#!/usr/bin/env python3
"""Compare Shardwell with llama.cpp, vLLM, OpenVINO and the machine's limit, on the same cores.

The servers take turns in every round, so that a machine that drifts treats them alike.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from itertools import zip_longest
from statistics import median

import chart
import harness
import peers
from harness import note, print_table, ratio, spread, verdict
from limits import Machine, measure_machine
from peers import Peer
from workloads import LONG_PROMPT, MANY_STREAMS, ONE_STREAM, WARM_UPS, WORKLOADS, Workload, warm_up

from shardwell.workers.checkpoint.source import fetch_metadata, locate
from shardwell.workers.spec import read_spec

OVER_PEER = {  # at TP=1, by the weights' width in bits
    16: {ONE_STREAM: 1.5, MANY_STREAMS: 1.5, LONG_PROMPT: 1.15},
    8: {ONE_STREAM: 1.4, MANY_STREAMS: 1.2, LONG_PROMPT: 1.1},
}
TP2_OVER_TP1 = 0.8
TP1, TP2 = "Shardwell TP=1", "Shardwell TP=2"
FLAGS = {16: [], 8: ["--quantization", "int8"]}

Measure = Callable[[Workload], float]
Samples = dict[Workload, dict[str, list[float]]]  # tokens a second, by server
Limits = dict[Workload, float]


def main() -> None:
    parser = argument_parser()
    options = parser.parse_args()
    cpus = harness.confine(options.cores)
    sizes = options.tp if "shardwell" in (options.servers or ["shardwell"]) else []
    rivals = {bits: peers.from_options(options, bits, cpus) for bits in options.bits}
    works = [each for each in WORKLOADS if each.name in options.only]
    samples: dict[int, Samples] = {
        bits: {work: {} for work in works} for bits in rivals if sizes or rivals[bits]
    }
    if not samples:
        parser.error("there is no server to measure")
    spec = read_spec(fetch_metadata(locate(options.model)))

    machines = []
    with ExitStack() as running:
        for bits in samples:
            for name, peer in rivals[bits].items():
                note(f"Starting {name}, {bits} bits")
                running.enter_context(peer)
                for work in WARM_UPS:
                    peer.measure(work)
                peer.freeze()
        for _ in range(options.repeats):
            machines.append(measure_machine(options.cores))
            for bits, by_work in samples.items():
                for name, turn in turns(options.model, bits, sizes, rivals[bits]):
                    with turn as measure:
                        for work, by_server in by_work.items():
                            by_server.setdefault(name, []).append(speed := measure(work))
                            note(f"{name}, {bits} bits: {work.title}: {speed:,.1f}")

    machine = Machine(max(m.bytes_per_s for m in machines), max(m.flops for m in machines))
    # The limit is of floating-point arithmetic, which does not bound integer dot products.
    limits = {16: {work: machine.limit(spec, work) for work in works}, 8: {}}
    report(options, machine, samples, limits)


def argument_parser() -> argparse.ArgumentParser:
    parser = harness.argument_parser(__doc__)
    names = [each.name for each in WORKLOADS]
    servers = ["shardwell", *map(str.lower, peers.NAMES)]
    parser.add_argument("--servers", nargs="+", type=str.lower, choices=servers)
    parser.add_argument(
        "--bits", nargs="+", type=int, choices=FLAGS, default=list(FLAGS), help="of a weight"
    )
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="workloads")
    parser.add_argument("--tp", nargs="*", type=int, default=[1, 2], help="Shardwell's TP sizes")
    parser.add_argument("--chart", type=harness.output_file, metavar="SVG", help="draw it here")
    peers.add_arguments(parser)
    return parser


def turns(
    model: str, bits: int, sizes: Sequence[int], rivals: dict[str, Peer]
) -> list[tuple[str, AbstractContextManager[Measure]]]:
    """One round at one width, in which ours and theirs alternate."""
    ours = [(f"Shardwell TP={size}", started(model, "-tp", size, *FLAGS[bits])) for size in sizes]
    theirs = [(name, thawed(peer)) for name, peer in rivals.items()]
    return [turn for pair in zip_longest(ours, theirs) for turn in pair if turn]


@contextmanager
def started(model: str, *flags: object) -> Iterator[Measure]:
    """Shardwell starts anew for each turn, because its watchdog would take a freeze for a fault."""
    with harness.shardwell(model, "--device", "cpu", *flags) as server:
        warm_up(server.url)
        server.wait_until_idle()
        yield lambda work: work.measure(server.url)


@contextmanager
def thawed(peer: Peer) -> Iterator[Measure]:
    peer.thaw()
    peer.measure(WARM_UPS[0])
    yield peer.measure
    peer.freeze()


def report(
    options: argparse.Namespace,
    machine: Machine,
    samples: dict[int, Samples],
    limits: dict[int, Limits],
) -> None:
    figures = {
        bits: {work.name: {**each, "limit": limits[bits].get(work)} for work, each in by.items()}
        for bits, by in samples.items()
    }
    harness.save(options, machine=asdict(machine), tokens_per_s=figures)
    measured = {name for by_work in samples.values() for each in by_work.values() for name in each}
    captions = [
        f"{options.model.rstrip('/').rpartition('/')[2]} on {options.cores} cores of "
        f"{harness.processor()}: {machine.bytes_per_s / 1e9:.1f} GB/s, "
        f"{machine.flops / 1e9:.0f} GFLOP/s. Median of {options.repeats}.",
        *(caveat for name, caveat in peers.CAVEATS.items() if name in measured),
    ]
    print(*captions, sep="\n", end="\n\n")
    rows: dict[Workload, list[chart.Panel]] = {}
    for bits, by_work in samples.items():
        print_speeds(bits, by_work, limits[bits])
        if compared := list(ratios(by_work, limits[bits], OVER_PEER[bits])):
            print_table([f"{bits} bits", "Ratio", "Measured", "Target", ""], compared)
        for work, each in by_work.items():
            bars = {name: median(speeds) for name, speeds in ordered(each)}
            panel = chart.Panel(f"{bits} bits. {heading(work)}", bars, limits[bits].get(work))
            rows.setdefault(work, []).append(panel)
    if options.chart:
        options.chart.write_text(chart.draw(captions, list(rows.values())))


def heading(work: Workload) -> str:
    return f"{work.title}: {work.counts} tokens/s"


def ordered(by_server: dict[str, list[float]]) -> list[tuple[str, list[float]]]:
    return sorted(by_server.items(), key=lambda item: item[0] in peers.NAMES)


def print_speeds(bits: int, samples: Samples, limits: Limits) -> None:
    names = [name for name, _ in ordered(next(iter(samples.values())))]
    rows = [[name, *(spread(each[name]) for each in samples.values())] for name in names]
    if limits:
        rows.append(["The limit", *(f"{limit:,.0f}" for limit in limits.values())])
    print_table([f"{bits} bits", *map(heading, samples)], rows)


def ratios(samples: Samples, limits: Limits, targets: dict[Workload, float]) -> Iterator[list[str]]:
    for work, speeds in samples.items():
        ours = [name for name in speeds if name not in peers.NAMES]
        pairs = []
        if rivals := [name for name in speeds if name in peers.NAMES]:
            fastest = max(rivals, key=lambda name: median(speeds[name]))
            pairs += [(name, fastest, targets[work] if name == TP1 else None) for name in ours]
        if TP1 in ours and TP2 in ours:
            pairs.append((TP2, TP1, TP2_OVER_TP1))
        for name, other, target in pairs:
            value = ratio(speeds[name], speeds[other])
            judged = [f"{target:.2f}", verdict(value >= target)] if target else ["", ""]
            yield [work.title, f"{name} over {other}", f"{value:.2f}", *judged]
        for name in ours if limits else ():
            share = median(speeds[name]) / limits[work]
            yield [work.title, f"{name} over the limit", f"{share:.2f}", "", ""]


if __name__ == "__main__":
    main()
