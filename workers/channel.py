"""The step channel, from a worker's side: length-prefixed MessagePack over one TCP connection.

A Ray actor call costs 1.5 ms, a quarter of a GPU's step. This costs tens of microseconds.
"""

import contextlib
import select
import socket
import struct
from collections import deque
from typing import Protocol

import msgspec

from shardwell.workers.protocol import Step, StepResult

HEADER = struct.Struct("<I")

_encoder = msgspec.msgpack.Encoder()


def frame(message: object) -> bytearray:
    data = bytearray(HEADER.size)
    _encoder.encode_into(message, data, HEADER.size)
    HEADER.pack_into(data, 0, len(data) - HEADER.size)
    return data


class Hello(msgspec.Struct, array_like=True):
    """The first frame of any connection. The key came through Ray, which checks its users."""

    key: str
    rank: int = 0


class Pending(Protocol):
    def ready(self) -> bool: ...

    def result(self) -> StepResult: ...


class Launcher(Protocol):
    def launch(self, step: Step) -> Pending: ...


class StepChannel:
    def __init__(self, address: str, port: int, hello: Hello) -> None:
        self._socket = socket.create_connection((address, port), timeout=30)
        self._socket.settimeout(None)  # the driver's watchdog owns the deadlines
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(frame(hello))
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(Step)

    def serve(self, runner: Launcher) -> None:
        """Run steps until the connection ends, launching each before waiting for the last."""
        pending: deque[Pending] = deque()
        with self._socket, contextlib.suppress(ConnectionError):
            while True:
                if pending and (len(pending) > 1 or pending[0].ready() or not self._has_step()):
                    self._socket.sendall(frame(pending.popleft().result()))
                else:
                    (size,) = HEADER.unpack(self._read(HEADER.size))
                    pending.append(runner.launch(self._decoder.decode(self._read(size))))

    def interrupt(self) -> None:
        """End ``serve`` from another thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _has_step(self) -> bool:
        # The driver sends the next step on hearing the last result, a moment after the launch.
        return bool(self._readable.poll(1))

    def _read(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += more
        return data
