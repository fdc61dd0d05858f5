"""Stands in the place of a control daemon that is down, and turns CUDA processes away.

A process that finds no daemon uses the GPU directly, with no limits. One that is greeted and then hung up on fails
with CUDA_ERROR_MPS_CONNECTION_FAILED.
"""

import os
import socket
import stat
import threading
from contextlib import suppress

from draplugin.mps.daemon_dir import DaemonDir

_GREETING = b"OUTBHELL\0"
# The daemon's own socket has 0666.
_MODE = 0o777
_CHECK_SECONDS = 1

# The sockets that this process listens on.
_sockets: dict[DaemonDir, os.stat_result] = {}


def is_closed(home: DaemonDir) -> bool:
    return bool((status := _socket_of(home)) and stat.S_IMODE(status.st_mode) == _MODE)


def close(home: DaemonDir) -> None:
    """Until a daemon replaces the socket. The caller has `home` locked, and knows that none runs."""
    if (ours := _sockets.get(home)) and _is_in_place(home, ours):
        return
    listener, directory = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), home.folder.descriptor()
    try:
        # It is made where no container can interfere, by a path that is short enough for a socket.
        home.folder.remove("door")
        listener.bind(path := f"/proc/self/fd/{directory}/door")
        listener.listen()
        os.chmod(path, _MODE)
        ours = os.stat(path)
        os.replace(path, home.control_socket)
    except OSError:
        listener.close()
        raise
    finally:
        os.close(directory)
    _sockets[home] = ours
    threading.Thread(target=_turn_away, args=[listener, home, ours], daemon=True).start()


def _turn_away(listener: socket.socket, home: DaemonDir, ours: os.stat_result) -> None:
    with listener:
        listener.settimeout(_CHECK_SECONDS)
        while _is_in_place(home, ours):
            with suppress(OSError), listener.accept()[0] as caller:
                caller.send(_GREETING)
    if _sockets.get(home) is ours:
        del _sockets[home]


def _is_in_place(home: DaemonDir, ours: os.stat_result) -> bool:
    return bool((status := _socket_of(home)) and os.path.samestat(status, ours))


def _socket_of(home: DaemonDir) -> os.stat_result | None:
    with suppress(OSError):
        return home.control_socket.lstat()
    return None
