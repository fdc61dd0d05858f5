"""How the drivers and shims of a node call each other: one line of JSON each way, over a Unix socket.

A second gRPC hop would make a prepare half as slow again, and an idle gRPC server keeps waking up. Different versions
talk to each other during a rollout, so fields may only be added, and unknown ones are ignored.
"""

import json
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from draplugin.claims.model import Claim, DeviceHealth, PreparedDevice, PrepareResult
from draplugin.errors import NoAnswer, NotActive, Problem
from draplugin.kubelet.protocol import PING_SECONDS
from draplugin.timing import Deadline

_MOST_BYTES = 4 << 20
_MOST_IDLE_CONNECTIONS = 16
_ENCODER = json.JSONEncoder(default=vars, check_circular=False)


class PeerHandler(Protocol):
    """What a process does with the calls that the leader forwards to it."""

    def prepare(self, claims: Sequence[Claim], deadline: Deadline) -> Mapping[str, PrepareResult]:
        """Raises NotActive unless this is the active driver."""

    def health(self, listening: Callable[[], bool]) -> Iterator[Sequence[DeviceHealth]]:
        """Ends at once unless this is the active driver."""


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(_ENCODER.encode(message).encode() + b"\n")


def _messages(connection: socket.socket) -> Iterator[Any]:
    unfinished = b""
    while len(unfinished) < _MOST_BYTES and (chunk := connection.recv(1 << 16)):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from map(json.loads, lines)


class PeerServer(socketserver.ThreadingUnixStreamServer):
    """Each connection has a thread, so a ping never waits behind a prepare."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, path: Path, handler: PeerHandler) -> None:
        self._path = path
        self._handler = handler
        try:
            super().__init__(str(path), socketserver.BaseRequestHandler)
        except OSError as error:
            raise Problem(
                f"cannot listen on {path} ({error.strerror}): check that its directory is writable"
            ) from error
        threading.Thread(target=self.serve_forever, args=(3600,), name="peer server", daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        def listening() -> bool:
            try:
                return bool(request.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
            except OSError as error:
                return isinstance(error, BlockingIOError)

        with suppress(ConnectionError, NotActive):  # Hanging up makes the caller look for the active driver.
            for message in _messages(request):
                if message["call"] == "health":
                    for devices in self._handler.health(listening):
                        _send(request, {"devices": devices})
                    return
                if message["call"] == "prepare":
                    claims = [Claim(each["uid"], each["namespace"], each["name"]) for each in message["claims"]]
                    results = self._handler.prepare(claims, Deadline(message["seconds"], listening))
                    _send(request, {"outcomes": results})
                else:
                    _send(request, {})

    def stop_listening(self) -> None:
        with suppress(OSError):
            self._path.unlink()


class PeerClient:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._idle: list[socket.socket] = []
        self._busy: set[socket.socket] = set()

    def answers(self, seconds: float = PING_SECONDS) -> bool:
        self._close_idle(but=1)  # Each costs the peer a thread, and only a burst of prepares needs several.
        with suppress(NoAnswer):
            self._ask({"call": "ping"}, seconds)
            return True
        return False

    def prepare(self, claims: Sequence[Claim], seconds: float) -> dict[str, PrepareResult]:
        def device(each: Any) -> PreparedDevice:
            return PreparedDevice(
                tuple(each["requests"]), each["pool"], each["device"], tuple(each["cdi_ids"]), each["share"]
            )

        results = self._ask({"call": "prepare", "claims": claims, "seconds": seconds}, seconds)["outcomes"]
        return {uid: PrepareResult(tuple(map(device, each["devices"])), each["error"]) for uid, each in results.items()}

    def health(self) -> Iterator[list[DeviceHealth]]:
        with self._connection(None) as connection:
            _send(connection, {"call": "health"})
            for message in _messages(connection):
                yield [DeviceHealth(d["pool"], d["device"], d["healthy"], d["message"]) for d in message["devices"]]
            raise NoAnswer("the stream has ended")

    def close(self) -> None:
        """Also ends the calls in flight."""
        for connection in self._busy.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._close_idle(but=0)

    def _close_idle(self, *, but: int) -> None:
        with suppress(IndexError):
            while len(self._idle) > but:
                self._idle.pop().close()

    def _ask(self, message: object, seconds: float) -> Any:
        with self._connection(seconds) as connection:
            _send(connection, message)
            for answer in _messages(connection):
                return answer
            raise NoAnswer("it hung up")

    @contextmanager
    def _connection(self, seconds: float | None) -> Iterator[socket.socket]:
        try:
            connection, is_new = self._idle.pop(), False
        except IndexError:
            connection, is_new = socket.socket(socket.AF_UNIX), True
        self._busy.add(connection)
        is_reusable = False
        try:
            connection.settimeout(seconds)
            if is_new:
                connection.connect(str(self._path))
            yield connection
            is_reusable = len(self._idle) < _MOST_IDLE_CONNECTIONS
        except (OSError, ValueError) as error:
            raise NoAnswer(str(error)) from error
        finally:
            self._busy.discard(connection)
            if is_reusable:
                self._idle.append(connection)
            else:
                connection.close()
