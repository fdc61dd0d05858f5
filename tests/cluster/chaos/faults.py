"""What chaos does to a node. Each fault ends by itself, and leaves the chart installed."""

import time

from draplugin.gpu.fake import faults as gpu_faults
from tests.waiting import eventually


class Faults:
    def __init__(self, install, settings, dice):
        self.cluster, self.install, self.settings, self.dice = install.cluster, install, settings, dice

    def all(self):
        return [getattr(self, name) for name in vars(Faults) if name.startswith("do_")]

    def _linger(self, most=6):
        time.sleep(self.dice.uniform(0.5, most))

    def _kill(self, *parts):
        with self.install.kept_down(*parts):
            self._linger()

    def _freeze(self, part):
        pids = self.install.pids(part)
        self.cluster.run("kill", "-STOP", *pids)
        self._linger(14)
        self.cluster.attempt("kill", "-CONT", *pids)

    def _restart(self, daemon):
        self.cluster.stop(daemon)
        self._linger(3)
        self.cluster.start(daemon)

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

    def do_restart_kubelet(self):
        self._restart("kubelet")

    def do_restart_api_server(self):
        self._restart("apiserver")

    def do_reboot(self):
        self.cluster.reboot()
        for part in ("driver", "shim"):
            eventually(lambda part=part: self.install.pids(part), f"the {part} to start after the reboot", seconds=400)

    def do_upgrade(self):
        self.install.upgrade(*self.settings, f"drainSeconds={self.dice.randrange(10**6, 10**7)}")

    def do_uninstall_and_reinstall(self):
        self.install.uninstall()
        self._linger(25)
        self.install.install(*self.settings, wait=False)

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
        self.install.on_node("gpu", "clear", uuid)

    def do_hang_nvml(self):
        gpu_faults.hang(self.install.hardware)
        self._linger(20)
        gpu_faults.repair(self.install.hardware, [])
