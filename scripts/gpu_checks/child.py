"""The process that touches the device. It runs each section that it is told to."""

import contextlib
import importlib
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from gpu_checks.findings import failure
from gpu_checks.rig import Rig


def serve(connection: Connection, tiny: bool) -> None:
    while True:
        section = connection.recv()
        with tempfile.TemporaryDirectory(prefix="shardwell-gpu-check-") as folder:
            rig = Rig(tiny, Path(folder))
            try:
                for finding in importlib.import_module(f"gpu_checks.{section}").run(rig):
                    connection.send(finding)
                rig.release()
            except Exception as error:
                connection.send(failure("finishes", error))
        connection.send(None)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        serve(Connection(int(sys.argv[1])), tiny=sys.argv[2] == "1")
