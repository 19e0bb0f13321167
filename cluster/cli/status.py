"""``shardwell status``."""

from typing import Annotated

import msgspec
import typer

from shardwell.cluster.cli.options import Address


def status(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: all.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print what /status answers.")] = False,
    address: Address = None,
) -> None:
    """Show replicas, ranks, devices, load and recent incidents."""
    from shardwell.cluster.client.discovery import each_deployment, found

    if name:
        with found(name, address) as deployment:
            statuses = [deployment.status()]
    else:
        statuses = [deployment.status() for deployment in each_deployment(address)]
    for each in statuses:
        print(msgspec.json.encode(each).decode())
