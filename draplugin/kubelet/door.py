"""A door is the gRPC server that the links lead to. Closing it is what moves the kubelet on to the next.

gRPC's own graceful stop fails the calls that cross its GOAWAY on the wire, and the kubelet would retry those
only after 10 to 90 s. So the GOAWAY is sent by hand first, while the server still answers.

It is sent between calls. Otherwise the kubelet opens its next connection before this one ends, takes that end for
the plugin's, and wipes the node's slices 30 s later.
"""

import os
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from draplugin.errors import NoAnswer
from draplugin.kubelet.client import Client
from draplugin.kubelet.intercom import PING_SECONDS
from draplugin.kubelet.server import CALL_SECONDS, Plugin, Registrant, Traffic, serve
from draplugin.timing import wait_until

# An HTTP/2 GOAWAY with the highest stream ID and no error: finish your calls here, and make new ones elsewhere.
_MOVE_ON = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
_HANG_UP_SECONDS = 2
_LULL_SECONDS = 20


class Door:
    def __init__(self, path: Path, plugin: Plugin, registrant: Registrant) -> None:
        self.path = path
        self._traffic = Traffic()
        self._server = serve(path, plugin, registrant, self._traffic)

    def answers(self) -> bool:
        """A release of nothing shows that the very thing we promise still works."""
        with suppress(NoAnswer), Client(self.path) as client:
            client.unprepare([], PING_SECONDS)
            return True
        return not self._traffic.is_welcome

    def close(self) -> threading.Thread:
        """The thread ends once every call in flight has been answered."""
        closing = threading.Thread(target=self._close, name="closing a door", daemon=True)
        closing.start()
        return closing

    def _close(self) -> None:
        self._traffic.is_welcome = False
        wait_until(lambda: not self._traffic.calls, _LULL_SECONDS, interval=0.002)
        for connection in self._connections():
            with suppress(OSError):
                connection.send(_MOVE_ON)
        wait_until(lambda: not list(self._connections()), _HANG_UP_SECONDS)
        self._server.stop(CALL_SECONDS).wait()

    def _connections(self) -> Iterator[socket.socket]:
        """The server's accepted sockets. It writes whole frames, so ours falls between two of its own."""
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as copy:
                        if copy.getsockname() == str(self.path):
                            copy.getpeername()  # Fails for the listening socket.
                            yield copy
