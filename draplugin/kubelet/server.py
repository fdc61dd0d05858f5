"""The gRPC server that the kubelet calls. Closing it makes the kubelet reconnect, and so reach the next leader.

gRPC's own graceful stop fails the calls that cross its GOAWAY frame on the wire, and the kubelet would retry those
only after 10 to 90 s. So we send a GOAWAY ourselves first, while the server still answers.

We send it at a moment when no call is in flight. Otherwise the kubelet opens its next connection before this one ends,
concludes from that end that the plugin has gone, and deletes the node's slices 30 s later. A call can still cross
the GOAWAY, and then the owner is told, so that the next server can be closed and opened once more.
"""

import os
import socket
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from draplugin.errors import NoAnswer
from draplugin.kubelet import services
from draplugin.kubelet.client import Client
from draplugin.kubelet.protocol import CALL_SECONDS, PING_SECONDS, Plugin, Registrant
from draplugin.timing import wait_until

# An HTTP/2 GOAWAY with the highest stream ID and no error: finish your calls here, and make new ones elsewhere.
_GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
_HANG_UP_SECONDS = 2
_IDLE_WAIT_SECONDS = 20


class PluginServer:
    def __init__(self, path: Path, plugin: Plugin, registrant: Registrant) -> None:
        self.path = path
        self._in_flight = services.CallsInFlight()
        self._server = services.serve(path, plugin, registrant, self._in_flight)

    def answers(self) -> bool:
        """It sends an unprepare with no claims, since that is the call that has to work."""
        with suppress(NoAnswer), Client(self.path) as client:
            client.unprepare([], PING_SECONDS)
            return True
        return not self._in_flight.is_open

    def close(self, on_overlap: Callable[[], None] = lambda: None) -> threading.Thread:
        """The thread ends once every call has been answered. It calls `on_overlap` if one outlasted the GOAWAY."""
        closing = threading.Thread(target=self._close, args=[on_overlap], name="closing the gRPC server", daemon=True)
        closing.start()
        return closing

    def _close(self, on_overlap: Callable[[], None]) -> None:
        self._in_flight.is_open = False
        wait_until(lambda: not self._in_flight.calls, _IDLE_WAIT_SECONDS, interval=0.002)
        started, was_busy = self._in_flight.started, bool(self._in_flight.calls)
        for connection in self._connections():
            with suppress(OSError):
                connection.send(_GOAWAY)
        wait_until(lambda: not list(self._connections()), _HANG_UP_SECONDS)
        self._server.stop(CALL_SECONDS).wait()
        if was_busy or self._in_flight.started != started:
            on_overlap()

    def _connections(self) -> Iterator[socket.socket]:
        """The server's accepted sockets. gRPC writes whole frames, so ours cannot land in the middle of one."""
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as copy:
                        if copy.getsockname() == str(self.path):
                            copy.getpeername()  # Fails for the listening socket.
                            yield copy
