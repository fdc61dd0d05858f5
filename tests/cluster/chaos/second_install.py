"""A second Helm release, under another driver name, that finds the same GPUs as the first."""

import itertools
from contextlib import contextmanager
from dataclasses import replace

from draplugin.gpu.fake.hardware import FakeHardware, powered_on
from tests.cluster.chaos.churn import GRACE
from tests.cluster.install import NAMESPACE, Install
from tests.cluster.workloads import PODS
from tests.waiting import eventually

RELEASE = "second"
_numbers = itertools.count()


@contextmanager
def second_install(first, workloads, driver_name):
    """Yields a function that creates a pod of that driver. The churn checks and deletes it like any other."""
    cluster = first.cluster
    for node in cluster.nodes:
        _copy_gpus(Install(cluster, node), driver_name)
    values = first.values(f"driverName={driver_name}", "deviceClass.extendedResourceName=")
    first.helm("install", RELEASE, "charts/draplugin", *values)
    claim = workloads.template(workloads.request(device_class=driver_name))

    def create_pod():
        name = f"{RELEASE}-{next(_numbers)}"
        cluster.request("POST", PODS, {"metadata": {"name": name}, "spec": workloads.spec(claim, **GRACE)})

    def its_pods():
        return cluster.items(
            f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/instance%3D{RELEASE}"
        )

    def drivers_that_have_started():
        reports = (
            node.path(f"{cluster.kubelet_dir}/plugins/{driver_name}/draplugin/report.json") for node in cluster.nodes
        )
        return all(report.exists() for report in reports)

    eventually(drivers_that_have_started, "the second install's drivers to start")
    yield create_pod
    first.helm("uninstall", RELEASE)
    eventually(lambda: not its_pods(), "the second install's pods to go", seconds=300, interval=1)


def _copy_gpus(first, driver_name):
    """Each driver name has fake hardware of its own. With the same minors, a device node is the same GPU in both."""
    directory = first.state.parents[1] / driver_name
    (directory / "draplugin/report.json").unlink(missing_ok=True)
    hardware, state = FakeHardware(directory / first.hardware.directory.name), first.hardware.read()
    hardware.directory.mkdir(parents=True, exist_ok=True)
    hardware.write(replace(state, hangs=False, gpus=tuple(map(powered_on, state.gpus))))
