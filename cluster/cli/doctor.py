"""``shardwell doctor``."""

import asyncio
import contextlib
import os
from collections import Counter
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardwell.cluster.cli.options import Address

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def doctor(
    address: Address = None,
    local: Annotated[
        bool, typer.Option("--local", help="Check only this machine, without Ray.")
    ] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Time no all-reduce.")] = False,
) -> None:
    """Check every host of the cluster, or this machine if no Ray runs. Exit 1 on a problem."""
    from shardwell.cluster.placement.connection import attach, local_clusters

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a file or a pager has no edge to wrap at
    with contextlib.ExitStack() as stack:
        if not local and (address or os.environ.get("RAY_ADDRESS") or local_clusters()):
            lease = attach(address)
            stack.callback(lease.release)
            console.print(f"Checking the hosts of the Ray at {lease.address}.")
        else:
            console.print("Checking this machine.")
        levels = asyncio.run(_report(console, all_reduce=not quick))
    console.print(f"\n{levels['problem']} problem(s), {levels['warning']} warning(s).")
    if levels["problem"]:
        raise typer.Exit(1)


async def _report(console: Console, all_reduce: bool) -> Counter[str]:
    from shardwell.cluster.doctor.examination import examine

    levels = Counter[str]()
    async for section in examine(all_reduce):
        table = Table.grid(padding=(0, 2))
        table.add_column(width=len("problem"))
        table.add_column(overflow="fold")
        for finding in section.findings:
            levels[finding.level] += 1
            fix = f"\nFix: {finding.fix}" if finding.fix else ""
            level = Text(finding.level, _COLOURS[finding.level])
            table.add_row(level, Text.assemble(finding.text, (fix, "cyan")))
        console.print(Text(f"\n{section.title}", "bold"), table, sep="\n")
    return levels
