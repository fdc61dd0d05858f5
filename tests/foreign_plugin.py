"""Another vendor's DRA plugin, as small as the kubelet allows: `python -m tests.foreign_plugin SOCKET NAME`."""

import signal
import sys
from contextlib import contextmanager
from pathlib import Path

from draplugin.claims.model import Outcome
from draplugin.kubelet.server import DRA_VERSIONS, PLUGIN_TYPE, serve
from draplugin.kubelet.wire.registration_pb2 import PluginInfo


class Plugin:
    def __init__(self, socket, name):
        self._info = PluginInfo(type=PLUGIN_TYPE, name=name, endpoint=str(socket), supported_versions=DRA_VERSIONS)

    def info(self):
        return self._info

    def registered(self, error):
        print(error or "registered", flush=True)

    def prepare(self, claims, deadline):
        return {claim.uid: Outcome() for claim in claims}

    def health(self, listening):
        return iter(())

    def release(self, claim):
        print("released", claim.name, flush=True)


@contextmanager
def foreign_plugin(socket, name):
    plugin = Plugin(socket, name)
    server = serve(socket, plugin, plugin)
    try:
        yield
    finally:
        server.stop(None).wait()


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with foreign_plugin(Path(sys.argv[1]), sys.argv[2]):
        signal.sigwait([signal.SIGTERM])
