"""``shardwell serve``."""

import signal
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from shardwell.cluster.config.files import load_settings
from shardwell.cluster.config.flags import with_settings_flags
from shardwell.cluster.placement import embedded
from shardwell.cluster.routing.routes import STOPPED
from shardwell.core.errors import DeploymentError
from shardwell.core.process import large_imports

if TYPE_CHECKING:
    from shardwell.cluster.client.deployment import Deployment

_FOLLOW_S = 1


@with_settings_flags
def serve(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_YAML", help="A hub id, a folder or a deployment file."),
    ],
    overrides: dict[str, Any],
    address: Annotated[
        str | None,
        typer.Option(help="Ray's head, as HOST:PORT. Default: RAY_ADDRESS, else an embedded Ray."),
    ] = None,
) -> None:
    """Serve in the foreground. Ctrl-C or SIGTERM drains, then stops; a second one stops at once."""
    settings = load_settings(model, overrides)
    starting = embedded.EmbeddedRay() if embedded.is_wanted(address) else None
    with large_imports():  # while Ray starts
        from shardwell.cluster.client.deployment import Deployment
        from shardwell.cluster.placement.connection import lease

    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    held = lease(address, starting)
    try:
        deployment = Deployment.create(settings, http=True)
        try:
            _follow(deployment, console)
        except KeyboardInterrupt:
            console.print("Finishing the requests under way. Interrupt again to stop at once.")
            deployment.stop(drain=True)
        finally:
            deployment.stop()
    finally:
        held.release()


def _follow(deployment: "Deployment", console: Console) -> None:
    """Show the start, then the log, until the deployment is stopped or gives up."""
    from shardwell.cluster.client.deployment import NoAnswerError
    from shardwell.cluster.client.progress import startup_progress

    with startup_progress(console) as watch:
        status = deployment.wait_ready(watch)
    print(f"Serving {status.model} at {status.endpoint}/v1", flush=True)
    for gateway in status.other_gateways():
        console.print(gateway)
    offsets: dict[str, int] = {}
    while True:
        try:
            status = deployment.status()
            lines, offsets = deployment.logs(offsets, workers=False)
        except NoAnswerError as error:
            console.print(f"{error} Replicas go on serving, but none can recover meanwhile.")
            continue
        except DeploymentError as error:
            if str(error) == STOPPED:
                return
            raise
        for line in lines:
            console.print(str(line))
        if status.error == STOPPED:
            return
        if status.error:
            raise DeploymentError(status.error)
        time.sleep(_FOLLOW_S)
