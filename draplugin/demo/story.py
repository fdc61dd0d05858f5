"""The story of one claim. Everything that it prints is read back from what the real processes did."""

import json
from collections.abc import Callable

from draplugin.claims.model import Claim
from draplugin.demo.node import StandInNode
from draplugin.errors import Problem
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.health.timeline import Happening, Timeline
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import wait_until

Say = Callable[[str], None]

_PATIENCE = "2"
_QUICK = ("--poll-seconds=1", "--settle-seconds=0")


def tell(say: Say) -> None:
    say("The driver and the shim below are the real ones, on real sockets.")
    say("The GPUs are fake, and the kubelet and the API server are stand-ins.")
    with StandInNode() as node:
        story = _Story(node, say)
        story.install()
        claim = story.run_a_pod()
        story.fail_and_recover(claim)
        story.uninstall()


class _Story:
    def __init__(self, node: StandInNode, say: Say) -> None:
        self._node = node
        self._say = say
        self._chapters = 0

    def _chapter(self, title: str) -> None:
        self._chapters += 1
        self._say("")
        self._say(f"{self._chapters}. {title}")

    def _show(self, line: str) -> None:
        self._say(f"   {line}".rstrip())

    def _await(self, condition: Callable[[], object], what: str) -> None:
        if not wait_until(condition, 60):
            logs = " | ".join(process.log for process in self._node.processes)
            raise Problem(f"the demo gave up waiting for {what}: {logs}")

    def install(self) -> None:
        node = self._node
        self._chapter("The driver registers with the kubelet, and publishes the node's GPUs.")
        self._driver = node.start("serve", "--fake-gpus=2", *_QUICK, "--evict=true", "--auto-reset=true")
        self._await(node.offered, "a ResourceSlice")
        for name, device in node.offered().items():
            product, uuid = (device["attributes"][key]["string"] for key in ("productName", "uuid"))
            self._show(f"{name}  {product}  {device['capacity']['memory']['value']}  {uuid}")
        self._shim = node.start("shim", f"--patience={_PATIENCE}")
        self._await(lambda: "took over" in self._shim.log, "the shim")
        self._show(
            f"The shim takes over the socket. Registrations that the kubelet has seen: {len(node.kubelet.history)}."
        )

    def run_a_pod(self) -> Claim:
        self._chapter("A pod's claim is allocated gpu-1, and the kubelet asks to prepare it.")
        claim = self._prepare("training")
        *_, spec_file = files = self._node.files_of(claim)
        spec = json.loads(spec_file.read_text())
        edits = [spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])]
        self._show("Device nodes: " + " ".join(node["path"] for edit in edits for node in edit["deviceNodes"]))
        names = {mount["containerPath"].rpartition("/")[2] for mount in spec["containerEdits"]["mounts"]}
        self._show("Mounts: " + " ".join(sorted(names)))
        for file in files:
            self._show(f"On disk: {file.parent.name}/{file.name}")
        return claim

    def _prepare(self, name: str) -> Claim:
        claim = self._node.allocate(name, "gpu-1")
        self._node.add_pod(claim)
        result = self._node.kubelet.prepare(claim)[claim.uid]
        if result.error:
            raise Problem(result.error)
        self._show(f"Prepared {name}: {result.devices[0].cdi_ids[0]}")
        return claim

    def fail_and_recover(self, claim: Claim) -> None:
        node = self._node
        uuid = node.offered()["gpu-1"]["attributes"]["uuid"]["string"]
        self._chapter("gpu-1 has a double-bit memory error: XID 48. The driver evicts its pod.")
        faults.raise_xid(FakeHardware(node.paths.fake_hardware), uuid, 48)
        self._await(lambda: not node.api.items("pods"), "the eviction")
        self._show_health(healthy=False)
        self._show(f"Pods left: {len(node.api.items('pods'))}. A Job would now make another, which gets a healthy GPU.")
        self.unprepare(claim)
        self._chapter("No container has gpu-1 now, so the driver resets it, tests it and offers it again.")
        self._show_health(healthy=True)
        timeline = Timeline(SafeDir(node.paths.history))
        self._await(lambda: timeline.entries(uuid)[-1].event == Happening.HEALTHY, "the GPU's history")
        for entry in timeline.entries(uuid):
            self._show(f"History: {entry.event:12} {' '.join([*entry.pods, entry.message])}")

    def _show_health(self, *, healthy: bool) -> None:
        node = self._node
        self._await(lambda: ("taints" not in node.offered()["gpu-1"]) == healthy, "the slice to follow")
        taints = [f"{t['key']}={t['value']}:{t['effect']}" for t in node.offered()["gpu-1"].get("taints", [])]
        self._show(f"For the scheduler, gpu-1 has the taints: {', '.join(taints) or 'none'}")
        with node.kubelet.connect() as plugin:
            for gpu in next(gpus for gpus in plugin.health() if gpus[1].healthy is healthy):
                self._show(
                    f"The kubelet hears: {gpu.device} is {'healthy.' if gpu.healthy else 'unhealthy.'} {gpu.message}"
                )

    def unprepare(self, claim: Claim) -> None:
        self._chapter("The pod has stopped, and the kubelet unprepares its claim.")
        error = self._node.kubelet.unprepare(claim)[claim.uid]
        self._await(lambda: not self._node.files_of(claim), "the claim's files to go")
        self._show(f"Released {claim.name}: {error or 'its files are gone'}.")

    def uninstall(self) -> None:
        node = self._node
        self._chapter("Another pod gets gpu-1. While it runs, the driver is uninstalled.")
        claim = self._prepare("inference")
        self._driver.popen.terminate()
        self._await(lambda: self._driver.has_exited and not node.offered(), "the driver and its slice to go")
        self._show("The driver has exited, and the shim has withdrawn the node's GPUs.")
        self._shim.popen.terminate()
        self._await(lambda: claim.uid in self._shim.log.partition("staying until")[2], "the shim to drain")
        until = self._shim.log.partition("staying until")[2].splitlines()[0]
        self._show(f"Told to stop as well, the shim says: staying until{until}")
        self.unprepare(claim)
        self._await(lambda: self._shim.has_exited, "the shim to exit")
        left = [*node.paths.registry.iterdir(), *node.paths.run.iterdir(), *node.paths.cdi_dir.iterdir()]
        self._show(f"That pod did not get stuck. The shim exits; sockets and specs left: {len(left)}.")
