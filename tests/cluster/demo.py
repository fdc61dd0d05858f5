"""`make demo-cluster`: the story of one claim, with real pods on a cluster that is thrown away afterwards."""

import sys

from tests.cluster.healing import HEALING, running_pods, start_job
from tests.cluster.install import NAMESPACE, Install
from tests.cluster.workloads import Workloads
from tests.harness import host
from tests.harness.cluster import Cluster
from tests.waiting import eventually


def tell(version):
    print(f"Starting Kubernetes {version} in namespaces of its own. The first run also builds its images.", flush=True)
    with Cluster(version) as cluster:
        install, workloads = Install(cluster), Workloads(cluster)

        def show(*arguments):
            output = cluster.attempt("kubectl", *arguments)[1]
            print(
                "".join(f"   {line}\n" for line in ["$ kubectl " + " ".join(arguments), *output.splitlines()]),
                flush=True,
            )

        print("\n1. helm install, with fake GPUs.")
        install.install("fakeGpus.count=2", *HEALING)
        show("-n", NAMESPACE, "get", "pods")
        show("get", "resourceslices")

        print("2. A training Job claims a GPU, and sees it.")
        pod = start_job(workloads)
        show("exec", pod.name, "--", "nvidia-smi")
        show("get", "resourceclaims")

        print("3. Its GPU has a double-bit memory error. The pod is evicted, and the Job goes on with no retry spent.")
        (gpu,) = pod.devices()
        install.on_node("fake", "xid", gpu, "48")
        running_pods(workloads, "training", other_than=[pod])
        show("get", "events", f"--field-selector=involvedObject.name={pod.name},type=Warning")
        show("get", "jobs,pods")

        print("4. With no command, the GPU is reset, tested and offered again.")
        eventually(lambda: "Healthy  " in install.on_node("gpu", "history", gpu), "the GPU to return")
        show("draplugin", "gpu", "history", gpu, "--node=node1")

        print("5. The Job is deleted, and its GPU is free again.")
        show("delete", "job", "training", "--cascade=foreground")
        show("get", "resourceclaims")

        print("6. Another pod runs, and the driver is uninstalled under it. The shim stays.")
        pod = workloads.running()
        install.uninstall()
        show("get", "pods", "--all-namespaces")

        print("7. With no driver, the pod can still be deleted.")
        show("delete", "pod", pod.name)

        print("8. Nobody needs the shim now, so it retires, within a minute.", flush=True)
        eventually(lambda: not install.objects(), "the shim to retire", interval=1)
        show("get", "pods,daemonsets,resourceslices", "--all-namespaces")


if __name__ == "__main__":
    if reason := host.why_not():
        sys.exit(f"This machine cannot host a cluster ({reason}). `make demo` needs none.")
    tell(sys.argv[1])
