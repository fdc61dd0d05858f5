"""A training Job and a Deployment that shares a claim, for the tests, the benchmark and the demo of a failed GPU."""

from tests.cluster.workloads import PODS, Pod
from tests.waiting import eventually

JOBS = "/apis/batch/v1/namespaces/default/jobs"
DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
HEALING = ("health.evict=true", "health.autoReset=true", "health.settleSeconds=0", "health.pollSeconds=1")
# For tests in which several of a few GPUs fail. Nodes still ask the brake, and it lets them all go on.
HEALING_ALL = (*HEALING, "brake.percent=100")
# Like most training scripts, it ends with an error when it is told to stop.
TRAINING = "trap 'exit 1' TERM; sleep 9999 & wait"


def start_job(workloads, name="training"):
    """With no retries, so it fails unless its eviction is ignored. This is the manual's recipe."""
    spec = {
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]},
        "template": {
            "metadata": {"labels": {"app": name}},
            "spec": workloads.spec(script=TRAINING, restartPolicy="Never"),
        },
    }
    workloads.cluster.request("POST", JOBS, {"metadata": {"name": name}, "spec": spec})
    return running_pods(workloads, name)[0]


def start_deployment(workloads, claim, name="serving"):
    template = {"metadata": {"labels": {"app": name}}, "spec": workloads.spec(claim)}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": template}
    workloads.cluster.request("POST", DEPLOYMENTS, {"metadata": {"name": name}, "spec": spec})
    return running_pods(workloads, name, count=2)


def running_pods(workloads, app, count=1, other_than=()):
    def found():
        names = {
            pod["metadata"]["name"]
            for pod in workloads.cluster.items(f"{PODS}?labelSelector=app%3D{app}")
            if "deletionTimestamp" not in pod["metadata"] and pod["spec"].get("nodeName")
        } - {pod.name for pod in other_than}
        return len(names) == count and names

    return [Pod(workloads, name).wait_until_running() for name in sorted(eventually(found, f"the pods of {app}"))]


def place_of(pod):
    """Its node and its device."""
    (device,) = pod.devices()
    return pod.get()["spec"]["nodeName"], device
