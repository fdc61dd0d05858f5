"""Another vendor's DRA plugin, as small as the kubelet allows: `python -m tests.foreign_plugin SOCKET NAME`."""

import signal
import sys
from contextlib import contextmanager
from pathlib import Path

from draplugin.claims.model import PrepareResult
from draplugin.kubelet.protocol import DRA_VERSIONS, PLUGIN_TYPE
from draplugin.kubelet.services import CallsInFlight, serve
from draplugin.kubelet.wire.registration_pb2 import PluginInfo
from tests.waiting import eventually


class Plugin:
    def __init__(self, socket, name):
        self._info = PluginInfo(type=PLUGIN_TYPE, name=name, endpoint=str(socket), supported_versions=DRA_VERSIONS)

    def info(self):
        return self._info

    def registered(self, error):
        print(error or "registered", flush=True)

    def prepare(self, claims, deadline):
        return {claim.uid: PrepareResult() for claim in claims}

    def health(self, listening):
        return iter(())

    def unprepare(self, claim):
        print("released", claim.name, flush=True)


@contextmanager
def foreign_plugin(socket, name):
    plugin = Plugin(socket, name)
    server = serve(socket, plugin, plugin, CallsInFlight())
    try:
        yield
    finally:
        server.stop(None).wait()


@contextmanager
def example_driver(cluster, name, devices=None):
    """This plugin on a test cluster, with a class and a slice."""
    api = f"/apis/{cluster.resource_api}"
    devices = devices or [{"name": f"gpu-{n}"} | ({"basic": {}} if cluster.minor == 32 else {}) for n in range(2)]
    pool = {"name": "node1", "generation": 1, "resourceSliceCount": 1}
    socket = f"{cluster.kubelet_dir}/plugins_registry/example.sock"
    with cluster.background("python", "-m", "tests.foreign_plugin", socket, name) as log:
        eventually(lambda: "registered" in log.read_text(), "the example driver to register")
        selector = {"cel": {"expression": f"device.driver == '{name}'"}}
        cluster.request("POST", f"{api}/deviceclasses", {"metadata": {"name": name}, "spec": {"selectors": [selector]}})
        spec = {"driver": name, "nodeName": "node1", "pool": pool, "devices": devices}
        cluster.request("POST", f"{api}/resourceslices", {"metadata": {"name": "example"}, "spec": spec})
        yield
    cluster.request("DELETE", f"{api}/deviceclasses/{name}")
    cluster.request("DELETE", f"{api}/resourceslices/example")


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with foreign_plugin(Path(sys.argv[1]), sys.argv[2]):
        signal.sigwait([signal.SIGTERM])
