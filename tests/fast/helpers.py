import dataclasses
import json
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from draplugin.claims.model import Claim
from draplugin.demo.node import NODE_NAME, StandInNode
from draplugin.driver.reports import read_report
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import install, plug_in
from draplugin.kubelet.registration import RegistrationLinks
from draplugin.storage.safe_dir import SafeDir
from tests.waiting import eventually

QUICK = ("--poll-seconds=1", "--settle-seconds=0")


class TestNode(StandInNode):
    __test__ = False

    def __exit__(self, *failure):
        for process in self.processes:
            print(f"--- {process.log_file.name}\n{process.log}")
        logs = "".join(process.log for process in self.processes)
        super().__exit__()
        assert "Traceback" not in logs

    def driver(self, *flags, gpus=4, devices=None):
        """Start a driver, and return once it is the active one and offers its GPUs."""
        process = self.start("serve", f"--fake-gpus={gpus}", *flags)
        says(process, "is now the active driver")
        eventually(lambda: len(self.offered()) == (devices or gpus), "the GPUs to be offered")
        return process

    def shim(self, *flags):
        """Start a shim, and return once it is in front."""
        process = self.start("shim", *flags)
        eventually(lambda: "took over" in process.log or "registered with" in process.log, "the shim to be in front")
        return process

    def in_front(self):
        registration = RegistrationLinks(self.paths).current()
        return registration and registration.server.partition("-")[0]

    def prepare(self, claim, **options):
        return self.kubelet.prepare(claim, **options)[claim.uid]

    @contextmanager
    def preparing(self, claim):
        """For a prepare that need not be answered."""
        with ThreadPoolExecutor() as threads:
            yield threads.submit(self.prepare, claim)

    def running(self, name, *devices):
        claim = self.allocate(name, *devices)
        assert (error := self.prepare(claim).error) == "", error
        return claim

    def unprepare(self, claim):
        assert self.kubelet.unprepare(claim) == {claim.uid: ""}

    def spec(self, claim):
        (file,) = self.paths.cdi_dir.glob(f"*{claim.uid}.json")
        return json.loads(file.read_text())

    def leftovers(self, claim):
        """A failed prepare keeps its hold, since the kubelet still sends an unprepare."""
        return [file for file in self.files_of(claim) if file.suffix != ".hold"]

    def edit_claim(self, claim, change):
        (found,) = self.api.items("resourceclaims", {"fieldSelector": f"metadata.name={claim.name}"})
        change(found["status"]["allocation"]["devices"])
        self.api.put("resourceclaims", found)

    def delete_claim(self, claim):
        self.api.remove("resourceclaims", {"metadata": {"namespace": claim.namespace, "name": claim.name}})

    @property
    def hardware(self):
        return FakeHardware(self.paths.fake_hardware)

    def plug_in(self, count, model="h100"):
        """For hardware that is in some state before the driver starts."""
        plug_in(self.hardware, NODE_NAME, count, model, Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        return self.hardware.read()

    def report(self):
        return read_report(SafeDir(self.paths.state))

    def held(self):
        return [Claim(hold.stem) for hold in self.paths.claims.glob("*.hold")]

    def change_hardware(self, **changes):
        install(self.hardware, dataclasses.replace(self.hardware.read(), **changes))


def says(process, text, times=1):
    eventually(lambda: process.log.count(text) >= times, f"{text!r} in {process.log_file.name}", seconds=90)


def exits(process):
    eventually(lambda: process.has_exited, f"{process.log_file.name} to exit", seconds=90)
    return process.popen.returncode


@contextmanager
def frozen(process):
    process.popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.popen.send_signal(signal.SIGCONT)


@contextmanager
def read_only(directory):
    """For root too, whom permissions do not stop."""
    directory.chmod(0o555)
    immutable = subprocess.run(["chattr", "+i", directory], capture_output=True).returncode == 0
    try:
        yield
    finally:
        if immutable:
            subprocess.run(["chattr", "-i", directory], check=True)
        directory.chmod(0o700)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def probe(port, page):
    """Status and text; None if nothing listens."""
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{page}")
    except urllib.error.HTTPError as error:
        response = error
    except OSError:
        return None
    with response:
        return response.status, response.read().decode().strip()


def taints(node, name):
    return [(t["key"].partition("/")[2], t.get("value"), t["effect"]) for t in node.offered()[name].get("taints", [])]


def mode_becomes(node, mode):
    return eventually(lambda: (report := node.report()) and report.mode == mode and report, f"mode {mode}")


def list_as_prepared(paths, claims):
    """Writes the kubelet's own file. `claims` gives the devices of each, or its driver and its devices."""

    def entry(claim, devices):
        driver, names = devices if isinstance(devices, tuple) else (paths.driver_name, devices)
        state = {driver: {"Devices": [{"DeviceName": name, "RequestNames": ["gpu"]} for name in names]}}
        return {"ClaimUID": claim.uid, "ClaimName": claim.name, "Namespace": claim.namespace, "DriverState": state}

    entries = [entry(*each) for each in claims.items()]
    data = {"kind": "DRACheckpoint", "apiVersion": "checkpoint.dra.kubelet.k8s.io/v1", "ClaimInfoStateList": entries}
    paths.kubelet_checkpoint.write_text(json.dumps({"Data": json.dumps(data)}))
