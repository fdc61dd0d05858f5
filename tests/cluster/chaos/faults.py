"""What chaos does to a node, or to the whole cluster. Each fault ends by itself, and leaves the chart installed."""

import json
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from draplugin.cluster.claims import results_of
from draplugin.driver.devices import gpu_of
from draplugin.gpu.fake import faults as gpu_faults
from draplugin.gpu.fake.kernel import show_kernel_state
from draplugin.names import GPUS_ANNOTATION
from tests.cluster.chaos.churn import GRACE
from tests.cluster.chaos.cpu_shares import favour_pods
from tests.cluster.chaos.second_install import second_install
from tests.cluster.device_plugin import allocatable
from tests.cluster.install import NAMESPACE
from tests.cluster.workloads import PODS, on
from tests.waiting import eventually

# These disturb every node, or the API server that the other faults need. So only one runs at a time.
OF_THE_CLUSTER = (
    "restart_api_server",
    "reboot",
    "upgrade",
    "bad_upgrade_and_roll_back",
    "refuse_slices",
    "uninstall_and_reinstall",
    "make_the_service_account_anew",
    "install_under_another_driver_name",
    "raise_a_storm",
)
# These need none of our processes and no API server, so another node can have one during a fault of the cluster.
OF_GPUS_AND_FILES = ("fail_a_gpu", "hang_nvml", "remove_claims_files")


class Faults:
    def __init__(self, install, workloads, settings, dice):
        self.cluster, self.node, self.install = install.cluster, install.node, install
        self.workloads, self.settings, self.dice = workloads, settings, dice

    def _linger(self, most=6):
        time.sleep(self.dice.uniform(0.5, most))

    def _kill(self, *parts):
        with self.install.kept_down(*parts):
            self._linger()

    def _freeze(self, part):
        pids = self.install.pids(part)
        self.node.run("kill", "-STOP", *pids)
        self._linger(14)
        self.node.attempt("kill", "-CONT", *pids)

    def _restart(self, node, daemon):
        node.stop(daemon)
        self._linger(3)
        node.start(daemon)

    def do_kill_driver(self):
        self._kill("driver")

    def do_kill_shim(self):
        self._kill("shim")

    def do_kill_both(self):
        self._kill("driver", "shim")

    def do_freeze_driver(self):
        self._freeze("driver")

    def do_freeze_shim(self):
        self._freeze("shim")

    def do_crash_or_stall_during_the_drain(self):
        draining = [pid for part in ("driver", "shim") for pid in self.install.pids(part)]
        for part in ("driver", "shim"):
            self.install.restart(part)
        self._linger(1.5)
        self.node.attempt("kill", self.dice.choice(["-KILL", "-STOP"]), *draining)
        self._linger(14)
        self.node.attempt("kill", "-CONT", *draining)

    def do_restart_kubelet(self):
        self._restart(self.node, "kubelet")

    def do_restart_api_server(self):
        self._restart(self.cluster, "apiserver")

    def do_reboot(self):
        def shuffle_minors(state):
            minors = self.dice.sample(range(len(state.gpus)), len(state.gpus))
            return replace(state, gpus=tuple(replace(gpu, minor=minors.pop()) for gpu in state.gpus))

        self.node.reboot(lambda: self.install.hardware.change(shuffle_minors))
        for part in ("driver", "shim"):
            eventually(lambda part=part: self.install.pids(part), f"the {part} to start after the reboot", seconds=400)
        favour_pods(self.node)

    def do_upgrade(self):
        self.install.upgrade(*self.settings, f"drainSeconds={self.dice.randrange(10**6, 10**7)}")

    def do_bad_upgrade_and_roll_back(self):
        self.install.upgrade(*self.settings, "image.tag=typo", "shim.image.tag=typo")
        self._linger()
        self.install.helm("rollback", "draplugin")

    def do_remove_claims_files(self):
        for file in list(self.install.state.glob("claims/*")):
            file.unlink(missing_ok=True)
        self._linger(3)

    def _after_restarts(self, harm):
        before = {part: self.install.pids(part) for part in ("driver", "shim")}
        harm()
        for part, pids in before.items():
            eventually(lambda part=part, pids=pids: self.install.pids(part) != pids, f"the {part} to exit")
            self.install.restart(part)  # Sooner than the back-off that earlier faults have built up.

    def do_remove_the_plugin_registry(self):
        def harm():
            self.node.stop("kubelet")
            shutil.rmtree(self.node.path(f"{self.node.kubelet_dir}/plugins_registry"))
            self.node.start("kubelet")

        self._after_restarts(harm)

    def do_make_the_cdi_directory_anew(self):
        self._after_restarts(lambda: self.node.run("sh", "-c", "mv /run/cdi /run/old; mkdir -p /run/cdi"))
        self.node.run("rm", "-r", "/run/old")

    def do_make_the_run_directory_anew(self):
        self._after_restarts(lambda: shutil.rmtree(self.install.state / "run", ignore_errors=True))

    def do_fill_the_disk(self):
        with (filler := self.install.state / "filler").open("wb", buffering=0) as file:

            def is_noticed():
                with suppress(OSError):  # Each unprepare frees some space.
                    while file.write(bytes(1 << 20)):
                        pass
                return not self.install.offered()

            eventually(is_noticed, "the GPUs to be withdrawn")
            self._linger()
        filler.unlink()

    def do_raise_an_xid_while_the_driver_is_down(self):
        hardware = self.install.hardware
        gpu = self.dice.choice(hardware.read().gpus)
        self.node.attempt("draplugin", "gpu", "clear", gpu.uuid)
        with self.install.kept_down("driver"):
            # Polling would not find this one.
            gpu_faults.raise_xid(hardware, gpu.uuid, self.dice.choice([74, 95, 119]))
            self._linger()
        self._wait_for_reset(gpu)

    def do_refuse_slices(self):
        policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
        rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["resourceslices"]}
        policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]}
        binding = {"policyName": "chaos", "validationActions": ["Deny"]}
        self.cluster.request("POST", f"{policies}ies", {"metadata": {"name": "chaos"}, "spec": policy})
        self.cluster.request("POST", f"{policies}ybindings", {"metadata": {"name": "chaos"}, "spec": binding})
        self.do_fail_a_gpu()
        self.cluster.request("DELETE", f"{policies}ybindings/chaos")
        self.cluster.request("DELETE", f"{policies}ies/chaos")

    def do_uninstall_and_reinstall(self):
        self.install.uninstall()
        self._linger(25)
        self.install.install(*self.settings, wait=False)

    def do_install_under_another_driver_name(self):
        # Of two installs, the one whose driver name sorts first gets the GPUs.
        driver_name = self.dice.choice(["a.example.com", "a.example.com", "z.example.com"])
        with second_install(self.install, self.workloads, driver_name) as create_pod:
            for _ in range(8):
                create_pod()
                self._linger(3)

    def do_damage_records(self):
        with self.install.kept_down("driver"):
            for record in self.install.state.glob("claims/*.json"):
                record.write_bytes(self.dice.choice([b"", self.dice.randbytes(200), b'{"format": 1}\n{}']))

    def do_fail_a_gpu(self):
        hardware, index = self.install.hardware, self.dice.randrange(len(self.install.hardware.read().gpus))
        uuid = hardware.read().gpus[index].uuid
        if self.dice.random() < 0.3:
            gpu_faults.raise_xid(hardware, uuid, self.dice.choice([13, 79, 119]))
        else:
            gpu_faults.add_fault(hardware, uuid, self.dice.choice(gpu_faults.FAULTS))
        self._linger()
        # Not a reset, which a real GPU refuses while pods use it.
        hardware.change_gpu(uuid, lambda _: {"faults": (), "xids": (), "lost": False})
        show_kernel_state(hardware)
        hardware.root.touch()  # Or one that was bound to vfio would be found only by the scan of every five minutes.
        # That one has no past to clear.
        self.node.attempt("draplugin", "gpu", "clear", uuid)

    def do_fail_a_gpu_and_let_it_heal(self):
        hardware = self.install.hardware
        before = self.dice.choice(hardware.read().gpus)
        self.node.attempt("draplugin", "gpu", "clear", before.uuid)  # Or its fourth fault would not be reset.
        gpu_faults.add_fault(hardware, before.uuid, "recovery-action")
        gpu_faults.raise_xid(hardware, before.uuid, 48)
        self._linger()
        if self.dice.random() < 0.5:
            self._kill("driver")
        self._wait_for_reset(before)

    def do_raise_a_storm(self):
        """The other faults run with no brake, or they would engage it too."""
        self.install.upgrade(*self.settings, "brake.percent=10")
        self.install.wait_until_ready()
        for gpu in (before := self.install.hardware.read().gpus):
            self.node.attempt("draplugin", "gpu", "clear", gpu.uuid)
        for gpu in before:
            gpu_faults.raise_xid(self.install.hardware, gpu.uuid, 119)
        eventually(lambda: "is engaged" in self.cluster.attempt("draplugin", "brake")[1], "the brake", interval=2)
        self._kill("driver")
        self._linger(15)
        after = self.install.hardware.read().gpus
        assert sum(new.resets > old.resets for old, new in zip(before, after, strict=True)) <= 1
        self.cluster.run("draplugin", "brake", "release")
        self.install.upgrade(*self.settings)
        for gpu in before:
            self._wait_for_reset(gpu)

    def _wait_for_reset(self, before):
        eventually(
            lambda: all(
                gpu.resets > before.resets for gpu in self.install.hardware.read().gpus if gpu.uuid == before.uuid
            ),
            "the GPU's pods to be evicted, and its reset",
            seconds=300,
        )

    def do_make_the_service_account_anew(self):
        self.cluster.request("DELETE", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/draplugin-driver")
        self._linger()
        self.do_upgrade()

    def do_let_a_device_plugin_come_and_go(self):
        gpu, resource = self.dice.choice(self.install.hardware.read().gpus), "nvidia.com/gpu.old"

        def is_the_plugins_alone():
            """It knows nothing of our claims, so whoever brings it back has to wait for them."""
            notes = (
                json.loads(each["metadata"].get("annotations", {}).get(GPUS_ANNOTATION, "{}"))
                for each in self.install.slices()
            )
            named = [(name, note) for found in notes for name, note in found.items() if note["uuid"] == gpu.uuid]
            results = (
                result for claim in self.cluster.items(self.workloads.claims_path) for result in results_of(claim)
            )
            in_use = {gpu_of(result["device"]) for result in results if result["pool"] == self.node.name}
            return any("device plugin" in note["reason"] and name not in in_use for name, note in named)

        with self.node.background("python", "-m", "tests.device_plugin", f"--resource={resource}", gpu.uuid):
            eventually(
                lambda: allocatable(self.node, resource) == "1" and is_the_plugins_alone(),
                "a GPU for the plugin",
                seconds=300,
            )
            spec = self.workloads.limited_spec(resource=resource, **GRACE, **on(self.node))
            self.cluster.request("POST", PODS, {"metadata": {"generateName": "old-"}, "spec": spec})
            self._linger()
            self._linger()

    def do_leak_a_process(self):
        hardware = self.install.hardware
        gpu = self.dice.choice(hardware.read().gpus)
        device = f"/{hardware.directory.relative_to(self.node.home)}/nvidia{gpu.minor}"
        with self.node.background("sh", "-c", f"exec sleep 600 <{device}"):
            gpu_faults.add_fault(hardware, gpu.uuid, "leaked-memory")
            self._linger(15)
            hardware.change_gpu(gpu.uuid, lambda its: {"faults": [f for f in its.faults if f != "leaked-memory"]})

    def do_hang_nvml(self):
        gpu_faults.hang(self.install.hardware)
        self._linger(20)
        gpu_faults.repair(self.install.hardware, [])


OF_A_NODE = tuple(name[3:] for name in vars(Faults) if name.startswith("do_") and name[3:] not in OF_THE_CLUSTER)
