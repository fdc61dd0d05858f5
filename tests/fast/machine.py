"""The checkpoint's writers with no gRPC or API server around them, so that they can be crashed at any step."""

import os
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.cluster.claims import Allocation, NotAllocated
from draplugin.driver.devices import Catalog
from draplugin.driver.prepare.hardware import Hardware
from draplugin.driver.prepare.orphan_containers import OrphanContainers
from draplugin.driver.prepare.prepare import Preparer
from draplugin.driver.prepare.reconcile import Reconciler
from draplugin.driver.prepare.reservations import Reservations
from draplugin.errors import Problem
from draplugin.gpu import scanner
from draplugin.gpu.changes import ChangeLog
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.configurator import ChangeHooks
from draplugin.gpu.host_files.device_nodes import DeviceNode
from draplugin.gpu.model import Gpu, MigState
from draplugin.gpu.pci import Topology
from draplugin.gpu.scanner import Scan, UsableGpu
from draplugin.kubelet.checkpoint import read_kubelet_checkpoint
from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir
from draplugin.timing import Deadline

GPUS = {
    f"gpu-{n}": UsableGpu(
        Gpu(n, f"GPU-{n}", n, "", "", "", "", 0, None, None, MigState(), ()),
        DeviceNode(f"nvidia{n}", os.devnull, 1, 3),
        Topology(None, None),
    )
    for n in range(3)
}
CATALOG = Catalog(GPUS)
WRITES = ("open", "write", "utime", "fsync", "replace", "unlink", "mkdir")


def claim(uid):
    return Claim(uid, "default", uid)


class Machine:
    def __init__(self):
        self.home = Path(tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else "/tmp"))
        self.paths = NodePaths(self.home, self.home / "cdi", "gpu.nvidia.com")
        self.paths.registry.mkdir()
        self.paths.create()
        self.allocations = {}
        self.boots = 0
        self.shim = Checkpoint(self.paths)
        self.start_driver()

    def close(self):
        shutil.rmtree(self.home)

    def start_driver(self):
        checkpoint = Checkpoint(self.paths)
        reservations = Reservations(checkpoint, read_kubelet_checkpoint(self.paths) or {})
        checkpoint.tidy()
        host, scan, catalog = self._look_at_gpus()
        orphans = OrphanContainers(self.home, self.home)
        self.driver = Preparer(
            checkpoint=checkpoint,
            reservations=reservations,
            orphans=orphans,
            hardware=Hardware(machine=host, reservations=reservations, orphans=orphans, hooks=ChangeHooks()),
            claims=SimpleNamespace(allocation=self._read),
            scanner=SimpleNamespace(fresh=lambda _: scan),
            names=SimpleNamespace(catalog=lambda _: catalog),
            conflicts=SimpleNamespace(under_our_name=lambda: None, taken=lambda _: {}),
            health=SimpleNamespace(check=lambda *_: None),
            node_name="node",
            boot_id=str(self.boots),
        )
        self.reconciler = Reconciler(preparer=self.driver, scanner=SimpleNamespace(latest=scan), wake_on=[])

    def _look_at_gpus(self):
        changes = ChangeLog(SafeDir(self.paths.changes), "")
        return (
            scanner.Machine(None, "/", "none", frozenset(), changes, lambda: NvmlClient(None), self.home),
            Scan(),
            CATALOG,
        )

    def _read(self, claim, seconds):
        if claim.uid not in self.allocations:
            raise NotAllocated("gone")
        return Allocation(tuple(AllocatedDevice("gpu", device) for device in sorted(self.allocations[claim.uid])))

    def reboot(self):
        shutil.rmtree(self.paths.cdi_dir)
        self.paths.create()
        self.boots += 1
        self.start_driver()

    def prepare(self, uid):
        """The error, or None."""
        try:
            self.shim.hold(uid)
            self.driver.prepare(claim(uid), Deadline(0))
        except Problem as problem:
            return str(problem)
        return None

    def files(self):
        return sorted(
            file.name for directory in (self.paths.claims, self.paths.cdi_dir) for file in directory.glob("*")
        )

    def granted(self):
        """What containers could be given, by claim."""
        specs = self.shim.specs
        return {uid: {allocated.device for allocated in specs.allocated_devices(uid)} for uid in specs.uids()}


def interrupted(action, step, interruption, patch):
    """Run `action`, with `interruption` just before or after its step-th file operation. False if it has fewer."""
    steps = 0

    def tick():
        nonlocal steps
        steps += 1
        if steps == step:
            interruption()

    def counted(real):
        def operation(*arguments, **options):
            if real.__name__ == "open" and not arguments[1] & os.O_CREAT:
                return real(*arguments, **options)
            tick()
            try:
                return real(*arguments, **options)
            finally:
                tick()

        return operation

    with patch.context() as patched:
        for name in WRITES:
            patched.setattr(os, name, counted(getattr(os, name)))
        action()
    return steps >= step


def killed(action, step, patch):
    """Run `action` in a copy of this process, which gets SIGKILL at that step. False if it finished first."""
    if (child := os.fork()) == 0:
        status = 1
        with suppress(BaseException):
            interrupted(action, step, lambda: os.kill(os.getpid(), signal.SIGKILL), patch)
            status = 0
        os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0
