"""Nodes that exist only in the API, with the slices that the real driver builds. The scheduler cannot tell."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from types import SimpleNamespace

from draplugin.cli.common.host import the_machine
from draplugin.cluster.features import Feature
from draplugin.driver.devices import DeviceNames, Sharing
from draplugin.driver.publish.padding import padded
from draplugin.driver.publish.slices import SliceBuilder
from draplugin.driver.snapshot import Facts, build_snapshot
from draplugin.driver.taints import Taints
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.scanner import scan
from draplugin.health.history import HEALTHY
from draplugin.health.model import unhealthy
from draplugin.health.monitor import HealthSnapshot
from draplugin.health.overrides import Overrides
from draplugin.names import GPUS_ANNOTATION, OUR_LABEL
from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir
from tests.waiting import eventually

DRIVER = "gpu.nvidia.com"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


@dataclass(frozen=True)
class Machine:
    name: str
    model: str
    gpus: int
    # The rest are by the GPU's number.
    static_mig: dict = field(default_factory=dict)
    failed: tuple = ()
    cordoned: tuple = ()
    sharing: Sharing = field(default_factory=Sharing)
    node_spec: dict = field(default_factory=dict)


class Fleet:
    def __init__(self, cluster, home, machines):
        self.cluster, self.machines = cluster, machines
        self._slices = f"/apis/{cluster.resource_api}/resourceslices"
        self._scans = {machine.name: _scanned(machine, home / machine.name) for machine in machines}
        self._generation = 0

    @contextmanager
    def joined(self):
        stop = threading.Event()
        heartbeat = threading.Thread(target=self._renew_leases, args=[stop])
        try:
            for machine in self.machines:
                self._add_node(machine)
            heartbeat.start()
            self.publish()
            eventually(
                lambda: "not-ready" not in str([each["spec"] for each in self._nodes()]), "the nodes to be Ready"
            )
            yield self
        finally:
            stop.set()
            if heartbeat.is_alive():
                heartbeat.join()
            self.cluster.request("DELETE", "/api/v1/namespaces/default/pods?gracePeriodSeconds=0")
            self.cluster.request("DELETE", f"{self._slices}?labelSelector=fleet")
            for machine in self.machines:
                self.cluster.request("DELETE", f"/api/v1/nodes/{machine.name}")
                self.cluster.request("DELETE", f"{LEASES}/{machine.name}")

    def publish(self, mended=False):
        self._generation += 1
        self.cluster.request("DELETE", f"{self._slices}?labelSelector=fleet")
        for machine in self.machines:
            offer = self._offer(machine, mended)
            pool = {"name": machine.name, "generation": self._generation, "resourceSliceCount": len(offer.contents)}
            for number, content in enumerate(offer.contents):
                if self.cluster.minor == 32 and "devices" in content:
                    content = {"devices": [{"name": each.pop("name"), "basic": each} for each in content["devices"]]}
                metadata = {
                    "name": f"{machine.name}-{number}",
                    "labels": OUR_LABEL | {"fleet": "yes"},
                    "annotations": {GPUS_ANNOTATION: offer.note},
                }
                spec = {"driver": DRIVER, "nodeName": machine.name, "pool": pool} | content
                self.cluster.request("POST", self._slices, {"metadata": metadata, "spec": spec})

    def _offer(self, machine, mended):
        found, names = self._scans[machine.name]
        uuids = [each.gpu.uuid for each in found.gpus]
        failed, cordoned = ((), ()) if mended else (machine.failed, machine.cordoned)
        verdicts = {
            uuid: unhealthy("xid-48", "XID 48", "reset it") if n in failed else HEALTHY for n, uuid in enumerate(uuids)
        }
        health = HealthSnapshot(found, Overrides(cordons={uuids[n]: "fan" for n in cordoned}), verdicts)
        snapshot = build_snapshot(Facts(health), names, {})

        def has(feature):
            return has_feature(self.cluster, feature)

        pool = SliceBuilder(snapshot, machine.sharing, Taints(DRIVER, evict=False), has).offer()
        return padded(pool, has) if self.cluster.minor < 35 else pool

    def _nodes(self):
        return self.cluster.items("/api/v1/nodes?labelSelector=pool")

    def _add_node(self, machine):
        resources = {"cpu": "32", "memory": "256Gi", "pods": "110"}
        status = {"capacity": resources, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": machine.name, "labels": {"pool": machine.name, "gpus": str(machine.gpus)}}
        self.cluster.request("POST", LEASES, {"metadata": {"name": machine.name}, "spec": _renewed()})
        self.cluster.request(
            "POST", "/api/v1/nodes", {"metadata": metadata, "spec": machine.node_spec, "status": status}
        )

    def _renew_leases(self, stop):
        while not stop.wait(5):
            for machine in self.machines:
                self.cluster.request("PATCH", f"{LEASES}/{machine.name}", {"spec": _renewed()})


def has_feature(cluster, feature):
    by_version = {Feature.TAINT_EFFECT_NONE: cluster.minor >= 35, Feature.COUNTERS_BESIDE_DEVICES: cluster.minor < 35}
    return cluster.all_gates and by_version.get(feature, True)


def _renewed():
    return {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}


def _scanned(machine, home):
    home.mkdir()
    paths = NodePaths(home, home, DRIVER)
    plug_in(hardware := FakeHardware(paths.fake_hardware), machine.name, machine.gpus, machine.model, "boot")
    for number, profiles in machine.static_mig.items():
        faults.partition(hardware, hardware.read().gpus[number].uuid, profiles)
    flags = SimpleNamespace(host_root=home, boot_id_file=home / "none")
    return scan(the_machine(flags, paths, fake=True), lambda: True), DeviceNames(SafeDir(home))
