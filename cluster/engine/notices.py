"""The ways in which a replica serves with less than was planned, as its operator is told. Pure."""

from collections.abc import Iterator, Mapping

from shardwell.kernels.candidates import CANDIDATES


def of_kernels(fallbacks: Mapping[str, str]) -> Iterator[str]:
    for kernel, why in sorted(fallbacks.items()):
        if kernel == "graphs":
            yield f"Serving without CUDA graphs, which is slower: {why}."
        elif kernel not in CANDIDATES:
            eager = " and without CUDA graphs" if kernel in ("attention", "experts") else ""
            yield f"Plain torch replaces the {kernel} kernel, more slowly{eager}: {why}."


def of_transport(nccl_obstacle: str | None) -> Iterator[str]:
    if nccl_obstacle:
        yield (
            f"NCCL cannot start, because {nccl_obstacle}. The ranks exchange through host memory "
            "and without CUDA graphs, which is much slower. Reboot that host."
        )


def of_host_store(problem: str | None) -> Iterator[str]:
    if problem:
        yield f"There is no host store, so a recovery prefills every request again: {problem}."
