"""What the embedded Ray's raylet runs to start a worker: it asks a fork server for the process.

If none answers, it becomes the worker itself, so no recovery depends on a server. It runs without
``site``, to be quick, and so can import only the standard library.

Usage: ``fork_client.py FOLDER WORKER_SCRIPT ARGUMENT...``
"""

import marshal
import os
import socket
import sys

#: The servers' sockets, in the embedded Ray's folder.
PLAIN_SOCKET, RANK_SOCKET = "fork-plain", "fork-rank"

_PATIENCE_S = 3  # by then the worker could have done its own imports
_NO_RUNTIME_ENV = "--runtime-env-hash=0"
#: The raylet adds these for a script of Ray's that applies a ``runtime_env``. Ours is only a label.
_SETUP_FLAGS = ("--serialized-runtime-env-context", "--language")


def main(folder: str, *command: str) -> None:
    command = tuple(word for word in command if not word.startswith(_SETUP_FLAGS))
    labelled = any(w.startswith("--runtime-env-hash=") and w != _NO_RUNTIME_ENV for w in command)
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.settimeout(_PATIENCE_S)
            server.connect(os.path.join(folder, RANK_SOCKET if labelled else PLAIN_SOCKET))
            # The fork speaks first. One that comes too late gets no command, and so cannot run
            # beside the worker that this process has become.
            if server.recv(1):
                server.sendall(marshal.dumps((command, dict(os.environ))))
                return
    except OSError:
        pass
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
