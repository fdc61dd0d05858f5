"""Each situation that `draplugin why` tells apart is really caused here, and the commands that it suggests are run."""

import json

import pytest
import yaml

from tests.cluster.asking import ask, checks, detail, fix, stuck, with_result
from tests.cluster.install import GPUS
from tests.cluster.test_node_trouble import SLOW_TO_STOP, container_id, let_it_stop
from tests.cluster.test_rescue import DRIVER, rescuers
from tests.cluster.workloads import PODS, Pod
from tests.foreign_plugin import example_driver
from tests.waiting import eventually

QUICK = ("health.settleSeconds=0", "health.pollSeconds=1")
EVENTS = "/api/v1/namespaces/default/events"


def create(workloads, name, spec, **metadata):
    """For a pod on which the scheduler may give no verdict."""
    workloads.cluster.request("POST", PODS, {"metadata": {"name": name, **metadata}, "spec": spec})
    return Pod(workloads, name)


def with_config(workloads, parameters):
    config = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]
    body = {"metadata": {"name": "odd"}, "spec": {"devices": {"requests": [workloads.request()], "config": config}}}
    workloads.cluster.request("POST", workloads.claims_path, body)
    return {"resourceClaimName": "odd"}


def test_pods_that_get_no_gpu_and_what_status_and_doctor_say_meanwhile(cluster, chart, workloads):
    chart.install(*QUICK)
    holder = workloads.running(workloads.only("gpu-0"))
    assert cluster.run("kubectl", "draplugin", "why") == "Nothing is stuck on a DRA claim.\n"
    assert f"pod/{holder.name} in default waits for nothing" in cluster.run("draplugin", "why", f"pod/{holder.name}")
    assert ask(cluster, "status")[0] == 0
    status, found = checks(cluster)
    assert (status, with_result(found, "unknown")) == (0, {"cdi"})
    assert {"kubelet-dir", "driver-root", "install", "shim", "quota", "pod-security"} <= with_result(found, "ok")

    chart.on_node("fake", "xid", "gpu-2", "79")
    chart.on_node("gpu", "cordon", "gpu-3", "--reason=\x1b[2Jfan")
    eventually(lambda: len(chart.offered()) == GPUS - 2, "both GPUs to leave")
    uuids = {gpu["name"]: gpu["uuid"] for gpu in json.loads(chart.on_node("gpu", "list", "-o", "json"))["gpus"]}

    def asking(attribute, value):
        where = f"device.attributes['gpu.nvidia.com'].{attribute} == '{value}'"
        return workloads.create(workloads.template(workloads.request(where=where)))

    taken, broken, cordoned = (asking("uuid", uuids[name]) for name in ("gpu-0", "gpu-2", "gpu-3"))
    choosy = asking("productName", "NVIDIA B200")
    greedy = workloads.create(workloads.claim(workloads.request(count=GPUS + 1)))
    classless = workloads.create(workloads.template(workloads.request(device_class="typo")))
    create(workloads, "no-claim", workloads.spec({"resourceClaimName": "typo"}))
    create(workloads, "no-template", workloads.spec({"resourceClaimTemplateName": "typo"}))
    create(workloads, "placed-by-hand", workloads.spec(workloads.claim(), nodeName="node1"))
    expected = {
        taken.name: "no-free-device",
        broken.name: "gpu-unhealthy",
        cordoned.name: "gpu-cordoned",
        choosy.name: "no-matching-device",
        greedy.name: "no-matching-device",
        classless.name: "class-missing",
        "no-claim": "claim-missing",
        "no-template": "claim-missing",
        "placed-by-hand": "not-allocated",
    }
    cluster.request("DELETE", EVENTS)
    answers = stuck(cluster, expected)
    assert f"gpu-0 on node1 is held by default/{holder.name}" in detail(answers, taken)
    assert "gpu-2 on node1 is unhealthy (XID 79" in detail(answers, broken)
    assert answers[taken.name]["since"] == taken.get()["metadata"]["creationTimestamp"]
    status, table = cluster.attempt("kubectl", "draplugin", "why", cordoned.name, "-n", "default")
    assert (status, r"(\x1b[2Jfan)" in table) == (3, True)

    status, body = ask(cluster, "status")
    (node,) = body["nodes"]
    gpus = {gpu["name"]: gpu for gpu in node["gpus"]}
    assert (status, node["driver"], node["shim"], node["troubles"]) == (3, "Ready", "Ready", ["gpu-2 is Unhealthy"])
    assert {name: gpu["uuid"] for name, gpu in gpus.items()} == uuids
    assert [name for name, gpu in gpus.items() if not gpu["offered"]] == ["gpu-2", "gpu-3"]
    assert (gpus["gpu-3"]["cordon"], gpus["gpu-0"]["holders"][0]["pods"]) == ("\x1b[2Jfan", [f"default/{holder.name}"])

    cluster.run("sh", "-c", fix(answers, cordoned))
    cordoned.wait_until_running()
    chart.on_node("fake", "repair")
    broken.wait_until_running()


@pytest.mark.no_gates
def test_causes_that_no_holder_would_end(cluster, chart, workloads):
    chart.install(*QUICK, "fakeGpus.count=2")
    blind_spec = workloads.spec(workloads.only("gpu-0"))
    del blind_spec["containers"][0]["resources"]
    blind = create(workloads, "blind", blind_spec).wait_until_running()
    crashing = workloads.create(workloads.only("gpu-1"), script="exit 1")
    crashing.wait_for(lambda: "CrashLoopBackOff" in str(crashing.get()["status"]), "to crash")
    chart.on_node("fake", "xid", "gpu-1", "48")
    legacy, large_spec = create(workloads, "legacy", workloads.limited_spec()), workloads.spec()
    large_spec["containers"][0]["resources"]["requests"] = {"cpu": "640"}
    large = create(workloads, "large", large_spec)
    volume = workloads.create(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}])
    far = workloads.create(nodeSelector={"zone": "mars"})
    expected = {"blind": "claim-unused", crashing.name: "gpu-unhealthy", "legacy": "extended-resource-off"}
    answers = stuck(cluster, expected | dict.fromkeys(["large", volume.name, far.name], "not-dra"))
    assert "holds gpu-0 on node1, which none of its containers can see" in detail(answers, blind)
    assert "DRAExtendedResource" in detail(answers, legacy)
    assert "cpu in all, and it requests 640" in detail(answers, large)
    assert 'persistentvolumeclaim "absent" not found' in detail(answers, volume)
    assert "It names zone=mars, and they have no label zone" in detail(answers, far)

    workloads.clear()
    chart.on_node("fake", "repair")
    example = yaml.safe_load(answers["legacy"]["causes"][0]["example"]) | {"metadata": {"name": "suggested"}}
    cluster.request("POST", workloads.claims_path.replace("resourceclaims", "resourceclaimtemplates"), example)
    for command, code in (("kubectl cordon node1", "not-dra"), ("draplugin gpu pause --node node1", "node-paused")):
        cluster.run(*command.split())
        eventually(lambda: "cordon" in command or not chart.slices(), "the GPUs to be withdrawn")  # noqa: B023
        waiting = workloads.create({"resourceClaimTemplateName": "suggested"})
        cluster.run("sh", "-c", fix(stuck(cluster, {waiting.name: code}), waiting))
        waiting.wait_until_running().delete().goes()

    for name in ("gpu-0", "gpu-1"):
        chart.on_node("fake", "mig", name, "3g.40gb" if name == "gpu-0" else "7g.80gb")
    chart.on_node("fake", "xid", "gpu-0", "48")
    eventually(lambda: list(chart.offered()) == ["gpu-1-mig-7g80gb-0-0"], "just the healthy GPU's instance")
    profile = "device.attributes['gpu.nvidia.com'].profile == '3g.40gb'"
    part = workloads.create(workloads.template(workloads.request(device_class="mig.nvidia.com", where=profile)))
    whole, misplaced = workloads.create(), workloads.create(workloads.template(workloads.request(where=profile)))
    never = dict.fromkeys([whole.name, misplaced.name], "no-matching-device")
    answers = stuck(cluster, never | {part.name: "gpu-unhealthy"})
    assert "gpu-0 on node1, the GPU of its MIG devices, is unhealthy" in detail(answers, part)
    assert "MIG mode is on for" in detail(answers, whole)
    assert "Its selectors match devices of class mig.nvidia.com" in detail(answers, misplaced)


def test_workloads_by_name(cluster, install, workloads):
    def make(kind, name, spec, **pod):
        template = {"metadata": {"labels": {"app": name}}, "spec": workloads.spec(too_many, **pod)}
        spec |= {"template": template} | ({} if kind == "jobs" else {"selector": {"matchLabels": {"app": name}}})
        path = f"/apis/{'batch' if kind == 'jobs' else 'apps'}/v1/namespaces/default/{kind}"
        cluster.request("POST", path, {"metadata": {"name": name}, "spec": spec})

    def causes(*words):
        items = ask(cluster, "why", *words)[1]["items"]
        return [(item["kind"], *(cause["code"] for cause in item["causes"])) for item in items]

    too_many, claim = workloads.template(workloads.request(count=GPUS + 1)), workloads.claim()
    make("jobs", "train", {"parallelism": 3}, restartPolicy="Never")
    make("jobs", "queued", {"suspend": True}, restartPolicy="Never")
    make("deployments", "serve", {"replicas": 2})
    make("deployments", "refused", {}, serviceAccountName="absent")
    make("jobs", "late", {"activeDeadlineSeconds": 1}, restartPolicy="Never")
    eventually(lambda: "DeadlineExceeded" in str(ask(cluster, "why", "job/late")), "the Job to fail", interval=1)
    make("statefulsets", "db", {})
    never = ("Pod", "no-matching-device")
    eventually(lambda: causes() == [never] * 6, "every pod's verdict", interval=1)
    assert causes("job/train") == causes("-l", "app in (serve,db)") == [never] * 3
    assert causes("Deployment.apps/serve", "sts/db") == [never] * 3
    assert causes("job", "queued") == [("Job", "not-dra")]
    status, text = cluster.attempt("draplugin", "why", "deploy/refused")
    assert (status, "It has 0 of 1 pods" in text, "absent" in text) == (3, True, True)
    lines = cluster.attempt("draplugin", "why", "-A")[1].splitlines()
    assert (lines[1].split()[2], lines[2]) == ("+5", "")
    assert len(yaml.safe_load(cluster.attempt("draplugin", "why", "-o", "yaml")[1])["items"]) == 6

    name = f"resourceclaim/{claim['resourceClaimName']}"
    far = workloads.create(claim, nodeSelector={"zone": "mars"})
    assert causes(name) == [("Pod", "not-dra")]
    far.delete().goes()
    workloads.running(claim)
    assert causes(name) == [("ResourceClaim",)]
    for words, code, message in (
        (["svc/a"], 2, "'svc' is not one of"),
        (["job/absent"], 1, "there is no job absent"),
        (["jobs"], 1, "write KIND/NAME"),
        (["-n", "absent"], 1, "there is no namespace absent"),
        (["-l", "a b"], 1, "is not a label selector"),
        (["-A", "job/train"], 2, "together with -l or -A"),
    ):
        status, text = cluster.attempt("draplugin", "why", *words)
        assert (status, message in text) == (code, True), text
    cluster.request("DELETE", "/apis/apps/v1/namespaces/default/statefulsets")


def test_pods_that_do_not_start_or_do_not_go(cluster, install, workloads):
    old = workloads.running(workloads.only("gpu-7"))
    # After a pod's forced deletion, the kubelet would soon unprepare its claim. After a claim's, nothing does.
    path = f"{workloads.claims_path}/{old.claims()[0]['metadata']['name']}"
    cluster.request("PATCH", path, {"metadata": {"finalizers": None}})
    cluster.request("DELETE", path)
    newcomer = workloads.create(workloads.only("gpu-7"))
    refused = workloads.create(with_config(workloads, {"kind": "NoSuchConfig"}))
    claim = workloads.claim()
    lingering, user = workloads.create(script=SLOW_TO_STOP, terminationGracePeriodSeconds=600), workloads.create(claim)
    guarded = create(workloads, "guarded", workloads.spec(), finalizers=["example.com/backup"])
    imageless = workloads.create(image="localhost/absent:never")
    for pod in (lingering, guarded):
        pod.wait_until_running().delete()
    user.wait_until_running()
    cluster.request("DELETE", f"{workloads.claims_path}/{claim['resourceClaimName']}")
    for pod, words in ((refused, "NoSuchConfig"), (newcomer, "held by claim")):
        pod.wait_for(lambda: words in str(pod.events()), "to be refused")  # noqa: B023

    expected = {
        newcomer.name: "gpu-held",
        refused.name: "prepare-failed",
        lingering.name: "grace-period",
        guarded.name: "finalizer",
        claim["resourceClaimName"]: "claim-in-use",
    }
    answers = stuck(cluster, expected)
    assert f"held by claim default/{old.name}" in detail(answers, newcomer)
    assert "NoSuchConfig" in detail(answers, refused)
    assert 30 <= answers[newcomer.name]["seconds"] < 600
    status, body = ask(cluster, "why", imageless.name)
    assert (status, body["items"][0]["causes"][0]["code"]) == (3, "not-dra")

    cluster.request("DELETE", EVENTS)
    (cause,) = ask(cluster, "why", refused.name)[1]["items"][0]["causes"]
    assert (cause["code"], "NoSuchConfig" in cause["detail"]) == ("prepare-failed", True)

    cluster.run("sh", "-c", fix(answers, guarded))
    # The test cluster has no crictl.
    assert fix(answers, lingering).startswith("crictl stop --timeout=0 ")
    let_it_stop(cluster, fix(answers, lingering).split()[-1])
    for pod in (guarded, lingering, old.delete()):
        pod.goes()
    cluster.run("sh", "-c", fix(answers, refused).replace(refused.name, newcomer.name))
    newcomer.wait_until_running()


def test_drivers_that_are_missing(cluster, install, workloads):
    with example_driver(cluster, DRIVER):
        theirs = workloads.running(workloads.template(workloads.request(device_class=DRIVER)))
    ours = workloads.running()
    job = workloads.running(script="until [ -e /done ]; do sleep 0.2; done", restartPolicy="Never")
    with install.kept_down("driver", "shim"):
        late = workloads.create()
        for pod in (theirs, ours):
            pod.delete()
        let_it_stop(cluster, container_id(job))
        answers = stuck(cluster, dict.fromkeys([theirs.name, ours.name, job.name, late.name], "driver-missing"))
        assert [answers[pod.name]["state"] for pod in (theirs, ours, job)] == ["Terminating"] * 2 + ["Finishing"]
        assert fix(answers, ours) == "draplugin rescue --driver-name gpu.nvidia.com --node node1"
        status, found = checks(cluster)
        assert (status, with_result(found, "fail")) == (3, {"install", "shim"})
        (node,) = ask(cluster, "status")[1]["nodes"]
        assert (node["driver"], node["shim"]) == ("Down", "Down")
    assert fix(answers, theirs) == f"draplugin rescue --driver-name {DRIVER} --node node1"
    cluster.run("sh", "-c", fix(answers, theirs))
    theirs.goes()
    ours.goes()
    cluster.run("kubectl", "delete", "jobs", "-n", "kube-system", "--all")
    eventually(lambda: not rescuers(cluster), "the rescue's pod to go")


@pytest.mark.repeat
def test_a_silent_kubelet_is_not_explained_until_its_node_is_known_to_be_down(cluster, install, workloads):
    pod = workloads.running()
    cluster.stop("kubelet")
    pod.delete("?gracePeriodSeconds=1")
    eventually(lambda: ask(cluster, "why", pod.name)[0] == 4, "why to say that it does not know", interval=1)
    cluster.run("kubectl", "wait", "--for=condition=Ready=Unknown", "node/node1", "--timeout=150s")
    assert "Kubelet stopped posting node status" in detail(stuck(cluster, {pod.name: "node-down"}), pod)
    status, body = ask(cluster, "status")
    assert (status, body["nodes"][0]["ready"]) == (3, False)
    cluster.start("kubelet")
    pod.goes()
    eventually(lambda: not cluster.get("/api/v1/nodes/node1")["spec"].get("taints"), "the node to be back")


@pytest.mark.gates(since=34)
def test_extended_resources_and_a_tainted_gpu(cluster, chart, workloads):
    def limited(name, count, **options):
        return create(workloads, name, workloads.limited_spec(count, **options))

    chart.install(*QUICK)
    chart.on_node("fake", "xid", "gpu-0", "48")
    eventually(lambda: chart.tainted() == ["gpu-0"], "the taint")
    holder = limited("holder", GPUS - 1, script=SLOW_TO_STOP, terminationGracePeriodSeconds=600).wait_until_running()
    waiting, broken = limited("waiting", 1), workloads.create(workloads.only("gpu-0"))
    holder.delete()
    answers = stuck(cluster, {"holder": "grace-period", "waiting": "no-free-device", broken.name: "gpu-unhealthy"})
    assert answers["holder"]["claims"] == [holder.get()["status"]["extendedResourceClaimStatus"]["resourceClaimName"]]
    assert "is held by default/holder" in detail(answers, waiting)
    let_it_stop(cluster, container_id(holder))
    waiting.wait_until_running()

    if cluster.minor > 34:
        return  # There a DeviceTaintRule has a gate of its own, which is off.
    rules = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
    rule = {"deviceSelector": {"device": "gpu-1"}, "taint": {"key": "example.com/repair", "effect": "NoSchedule"}}
    workloads.clear()
    cluster.request("POST", rules, {"metadata": {"name": "repair"}, "spec": rule})
    kept_away = workloads.create(workloads.only("gpu-1"))
    assert "has the taint example.com/repair" in detail(stuck(cluster, {kept_away.name: "device-tainted"}), kept_away)
    cluster.request("DELETE", rules)
