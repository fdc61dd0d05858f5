"""A second node that is a virtual machine, with its own kernel, systemd and cgroup v2.

QEMU emulates its processor, so it needs no KVM and is slow. It runs among the first node's processes, and its one
network card is on that node's bridge.
"""

import base64
import json
import shutil
import socket
from contextlib import contextmanager, suppress

from tests.harness import config, images, tools
from tests.waiting import eventually

NUMBER = 2
SLOW_SECONDS = 900
# Far longer than any test waits, so a shutdown that ends was not ended by this.
SHUTDOWN_SECONDS = 7200
_PACKAGES = "linux-image-amd64,systemd,systemd-sysv,udev,dbus,containerd,runc,iptables,procps,qemu-guest-agent"


class VirtualNode:
    name = config.node_name(NUMBER)

    def __init__(self, cluster):
        self.cluster = cluster
        self.home = cluster.home / self.name

    @contextmanager
    def joined(self):
        tools.apt_install({"qemu-system-x86_64": "qemu-system-x86", "mke2fs": "e2fsprogs"})
        system = tools.cached(f"{tools.DEBIAN}-vm", _bootstrap) / "root"
        self.home.mkdir()
        self._make_disk(system)
        for words in ("tuntap add vm mode tap", "link set vm master node0 up"):
            self.cluster.run("ip", *words.split())
        self.cluster.run("ip", "route", "add", config.pod_subnet(NUMBER), "via", config.address(NUMBER))
        with self.cluster.background(*self._qemu(system)):
            self.wait_until_ready()
            yield self

    def _make_disk(self, system):
        tools.run("cp", "--archive", system, root := self.home / "root")
        self._configure(root)
        shutil.rmtree(root / "var/lib/containerd", ignore_errors=True)
        images.give_to_containerd(root / "var/lib/containerd")
        tools.run("mke2fs", "-q", "-t", "ext4", "-d", root, self.home / "disk", "8G")
        shutil.rmtree(root)

    def _configure(self, root):
        cluster = self.cluster
        shutil.copy(cluster.kubelet.directory / "kubelet", root / "usr/local/bin")
        shutil.copytree(tools.runtime() / "lib/cni", root / "usr/lib/cni", dirs_exist_ok=True)
        kubelet = config.KUBELET | {
            "cgroupDriver": "systemd",
            "shutdownGracePeriod": f"{SHUTDOWN_SECONDS}s",
            "shutdownGracePeriodCriticalPods": f"{SHUTDOWN_SECONDS // 2}s",
        }
        flags = " ".join(config.gate_flags(cluster.kubelet.minor, cluster.kubelet_gates))
        files = {
            "etc/hostname": self.name,
            "etc/kubernetes/ca.crt": (cluster.home / "ca.crt").read_text(),
            "etc/kubernetes/kubeconfig": (cluster.home / f"{self.name}.conf")
            .read_text()
            .replace(f"{cluster.home}/", ""),
            "etc/kubernetes/kubelet.json": json.dumps(kubelet),
            "etc/cni/net.d/pods.conflist": json.dumps(config.pod_network(NUMBER)),
            "etc/containerd/config.toml": _CONTAINERD,
            "etc/systemd/network/node.network": _NETWORK,
            "etc/systemd/system/kubelet.service": _KUBELET.format(flags=flags),
        }
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
        tools.run("chroot", root, "systemctl", "enable", "systemd-networkd", "containerd", "kubelet")

    def _qemu(self, system):
        (kernel,), (initrd,) = system.glob("boot/vmlinuz-*"), system.glob("boot/initrd.img-*")
        return [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-machine", "q35", "-accel", "tcg"),
            # With two emulated processors, Linux now and then panics on an int3 as it patches its own code.
            *("-cpu", "max", "-smp", "1", "-m", "3G", "-device", "virtio-rng", "-serial", f"file:{self.home}/console"),
            *("-kernel", kernel, "-initrd", initrd, "-append", "root=/dev/vda rw console=ttyS0 mitigations=off"),
            *("-drive", f"file={self.home}/disk,format=raw,if=virtio,cache=unsafe"),
            *("-nic", "tap,ifname=vm,script=no,downscript=no,model=virtio-net-pci"),
            *("-chardev", f"socket,id=agent,path={self.home}/agent,server=on,wait=off", "-device", "virtio-serial"),
            *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
        ]

    def boot_id(self):
        """As its kubelet has last reported it."""
        return self.cluster.get(f"/api/v1/nodes/{self.name}")["status"]["nodeInfo"]["bootID"]

    def wait_until_ready(self, other_than_boot=None):
        def is_ready():
            found = self.cluster.get(f"/api/v1/nodes/{self.name}")
            conditions = {(each["type"], each["status"]) for each in found["status"]["conditions"]} if found else ()
            return ("Ready", "True") in conditions and not found["spec"].get("taints")

        eventually(
            lambda: is_ready() and self.boot_id() != other_than_boot, f"{self.name} to be ready", SLOW_SECONDS, 1
        )

    def start(self, script):
        """Runs it as root, and does not wait."""
        return self._ask("guest-exec", {"path": "/bin/sh", "arg": ["-c", script], "capture-output": True})["pid"]

    def run(self, script):
        process = {"pid": self.start(script)}
        done = eventually(
            lambda: (now := self._ask("guest-exec-status", process))["exited"] and now, script, SLOW_SECONDS
        )
        output, errors = (base64.b64decode(done.get(key, "")).decode() for key in ("out-data", "err-data"))
        if done.get("exitcode") != 0:
            raise RuntimeError(f"{script} ended with {done.get('exitcode')}:\n{output}{errors}")
        return output.strip()

    def _ask(self, command, arguments):
        """Asks QEMU's guest agent."""
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(120)
            agent.connect(str(self.home / "agent"))
            agent.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
            return json.loads(agent.makefile().readline())["return"]

    def logs(self):
        with suppress(OSError, RuntimeError):
            return self.run("journalctl --no-pager -n 60 -u kubelet | cut -c -400; tail -n 30 /var/log/pods/drap*/*/*")
        return tools.read_if_there(self.home / "console")[-4000:]


def _bootstrap(directory):
    tools.system_packages()
    tools.run("mmdebstrap", "--variant=apt", f"--include={_PACKAGES}", tools.DEBIAN, directory / "root")


_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.BUSYBOX}"
enable_cdi = true
disable_apparmor = true
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
"""
_NETWORK = f"""
[Match]
Driver=virtio_net
[Network]
Address={config.address(NUMBER)}/24
Gateway={config.address(1)}
"""
_KUBELET = """
[Unit]
After=containerd.service systemd-logind.service systemd-networkd.service
[Service]
WorkingDirectory=/etc/kubernetes
ExecStart=/usr/local/bin/kubelet --config=kubelet.json --kubeconfig=kubeconfig -v=2 {flags}
Restart=always
RestartSec=2
[Install]
WantedBy=multi-user.target
"""
