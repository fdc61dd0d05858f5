"""The promises on a node with systemd, cgroup v2 and a kernel of its own. All of them share one machine."""

from functools import partial

import pytest

from tests import waiting
from tests.cluster.install import NAMESPACE, Install, is_ready
from tests.cluster.test_node_trouble import SLOW_TO_STOP, container_id, force_delete_in_its_grace_period
from tests.cluster.workloads import Workloads
from tests.harness import images, vm
from tests.harness.cluster import Cluster

pytestmark = pytest.mark.timeout(3600)
eventually = partial(waiting.eventually, seconds=vm.SLOW_SECONDS, interval=1)
STATE = "/var/lib/kubelet/plugins/gpu.nvidia.com/draplugin"
TAG = images.DRIVER.partition(":")[2]


@pytest.fixture(scope="module")
def node(pytestconfig):
    k8s, kubelets = map(pytestconfig.getoption, ("--k8s", "--kubelets"))
    with Cluster(k8s, kubelets=kubelets) as cluster, vm.VirtualNode(cluster).joined() as node:
        yield node


@pytest.fixture(scope="module")
def workloads(node):
    return Workloads(node.cluster)


@pytest.fixture
def chart(node, workloads):
    chart = Install(node.cluster)
    if not chart.pods("driver"):
        values = (f"image.tag={TAG}", f"shim.image.tag={TAG}", "fakeGpus.count=2", "health.settleSeconds=0")
        places = (r"nodeSelector.kubernetes\.io/hostname=node2", r"retirer.nodeSelector.kubernetes\.io/hostname=node1")
        chart.install(*values, *places, wait=False)
    wait_until_ready(chart)
    yield chart
    print(node.cluster.attempt("kubectl", "get", "pods,resourceclaims", "-A", "-o=wide")[1], node.logs())
    node.cluster.request("DELETE", "/api/v1/namespaces/default/pods?gracePeriodSeconds=1")
    eventually(lambda: not node.cluster.items("/api/v1/namespaces/default/pods"), "the test's pods to go")


def wait_until_ready(chart):
    def are_ready():
        return all(any(map(is_ready, chart.pods(part))) for part in ("driver", "shim"))

    eventually(lambda: are_ready() and chart.offered(), "the install to be ready")


def in_the_driver(chart, *arguments):
    name = next(pod["metadata"]["name"] for pod in chart.pods("driver") if is_ready(pod))
    return chart.cluster.run("kubectl", "-n", NAMESPACE, "exec", name, "--", "draplugin", *arguments)


def runs(pod):
    def has_its_gpu():
        return pod.cluster.attempt("kubectl", "exec", pod.name, "--", "nvidia-smi", "-L")[0] == 0

    eventually(lambda: has_its_gpu() or pod.nudge(), f"{pod.name} to run", interval=5)
    return pod


def goes(node, *pods):
    for pod in pods:
        pod.delete()
    eventually(lambda: all(pod.get() is None for pod in pods), "the pods to go")
    eventually(lambda: not node.run(f"find {STATE}/claims /run/cdi -type f"), "their claims' files to go")


def test_a_pod_keeps_its_gpu_through_a_daemon_reload(node, chart, workloads):
    def opening(path):
        return pod.run(f"cat {path} 2>&1 || true").rpartition(": ")[2]

    assert node.run("stat -f -c %T /sys/fs/cgroup") == "cgroup2fs"
    # The node then has numbers of its own and, like NVIDIA's, no link in /dev/char. Any container may open /dev/null.
    in_the_driver(chart, "fake", "fault", "gpu-0", "no-device-node")
    pod = runs(workloads.create(workloads.only("gpu-0")))
    pod.run("mknod /dev/another c 61 1")
    assert "cri-containerd-" in node.run("systemctl list-units --type=scope")
    # No kernel driver has these numbers, so an open that the cgroup allows gets as far as finding that out.
    expected = ["No such device or address", "Operation not permitted"]
    assert [opening("/dev/nvidia0"), opening("/dev/another")] == expected
    node.run("systemctl daemon-reload")
    node.run(
        f"systemctl set-property --runtime cri-containerd-{container_id(pod).rpartition('/')[2]}.scope CPUWeight=50"
    )
    assert [opening("/dev/nvidia0"), opening("/dev/another")] == expected
    goes(node, pod)


def test_a_force_deleted_pods_container_keeps_its_gpu(node, chart, workloads):
    old = runs(workloads.create(workloads.only("gpu-1"), script=SLOW_TO_STOP, terminationGracePeriodSeconds=3600))
    container, (claim,) = container_id(old).rpartition("/")[2], old.claims()
    force_delete_in_its_grace_period(old)
    new = workloads.create(workloads.only("gpu-1"))
    eventually(lambda: claim["metadata"]["uid"] not in node.run("ls /run/cdi"), "the kubelet's own clean-up")
    eventually(lambda: "pod still runs" in str(new.events()) or new.nudge(), "the new pod to be refused", interval=5)
    assert node.run("ls /run/cdi") == ""
    node.run(f"touch /run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/rootfs/done")
    goes(node, runs(new))


def test_an_xid_in_the_kernels_log_counts_though_it_came_while_the_driver_was_down(node, chart, workloads):
    def kernel_says(text):
        """A firewall's log prefix is the one way to start a line of the kernel's own with no module of ours."""
        rule = f"OUTPUT -o lo -p udp --dport 9 -j LOG --log-prefix '{text}'"
        node.run(f"iptables -A {rule} && bash -c 'echo >/dev/udp/127.0.0.1/9' && iptables -D {rule}")

    def replace_the_driver():
        node.cluster.run("kubectl", "-n", NAMESPACE, "delete", "pods", "-l", "app.kubernetes.io/component=driver")
        wait_until_ready(chart)

    # The fake machine gets the real kernel's log.
    kmsg = f"{STATE}-fake/root/dev/kmsg"
    node.run(f"ln -sf /dev/kmsg {kmsg}")
    node.run("echo '<4>NVRM: Xid (PCI:0000:1a:00): 79, forged' >/dev/kmsg")
    kernel_says("NVRM: Xid (0000:1c:00): 119,")
    replace_the_driver()
    eventually(lambda: chart.offered() == ["gpu-0"], "the fault")
    assert "XID 119" in in_the_driver(chart, "gpu", "list")

    in_the_driver(chart, "gpu", "clear", "gpu-1")
    replace_the_driver()
    kernel_says("NVRM: Xid (0000:1a:00): 74,")
    eventually(lambda: "XID 74" in in_the_driver(chart, "gpu", "list"), "a later XID")
    node.run("date --set '+3 hours'")
    replace_the_driver()
    listed = in_the_driver(chart, "gpu", "list")
    assert ("XID 74" in listed, "XID 119" in listed) == (True, False)
    in_the_driver(chart, "gpu", "clear", "gpu-0")
    node.run(f"date --set '-3 hours'; rm {kmsg}; touch {kmsg}")


def test_a_graceful_shutdown_is_not_held_up_and_strands_no_pod(node, chart, workloads):
    # The kubelet stops a critical pod together with ours, and any other before them.
    pods = [runs(workloads.create()), runs(workloads.create(priorityClassName="system-node-critical"))]
    assert "kubelet" in node.run("systemd-inhibit --list")
    before = node.boot_id()
    node.start("systemctl reboot")
    node.wait_until_ready(other_than_boot=before)
    assert "Shutdown manager completed processing shutdown event" in node.run(
        "journalctl -b -1 -u kubelet | tail -n 200"
    )
    eventually(lambda: all(pod.get()["status"]["phase"] in ("Succeeded", "Failed") for pod in pods), "the pods' end")
    eventually(lambda: not any(pod.claims() for pod in pods), "their GPUs to be free")
    wait_until_ready(chart)
    goes(node, *pods, runs(workloads.create(workloads.template(workloads.request(count=2)))))


def test_after_a_crash_of_the_kernel_a_pod_has_its_gpu_and_a_fault_has_ended(node, chart, workloads):
    pod, before = runs(workloads.create(workloads.only("gpu-0"))), node.boot_id()
    in_the_driver(chart, "fake", "xid", "gpu-1", "119")
    eventually(lambda: chart.offered() == ["gpu-0"], "the fault")
    # Fake hardware is a file, which has to reach the disk to outlast this as real hardware would.
    node.start("sync; sleep 1; echo b >/proc/sysrq-trigger")
    node.wait_until_ready(other_than_boot=before)
    eventually(lambda: chart.offered() == ["gpu-0", "gpu-1"], "the new boot ID to end the fault")
    assert runs(pod).gpu_nodes() == ["nvidia0"]
    goes(node, pod)


def test_after_an_uninstall_and_a_shutdown_pods_go_and_then_nothing_is_left(node, chart, workloads):
    first, second = (runs(workloads.create()) for _ in range(2))
    chart.helm("uninstall", "draplugin")
    eventually(lambda: not chart.pods("driver"), "the driver to go")
    first.delete()
    eventually(lambda: first.get() is None, "the first pod to go")
    before = node.boot_id()
    node.start("systemctl reboot")
    node.wait_until_ready(other_than_boot=before)
    second.delete()
    eventually(lambda: second.get() is None, "the second pod to go")
    eventually(lambda: not chart.pods() and not chart.objects() and not chart.slices(), "our objects to go")
    assert node.run(f"find {STATE}/claims {STATE}/run /var/lib/kubelet/plugins_registry ! -type d") == ""
