"""`draplugin bundle` on a cluster with a secret planted wherever one can hide, and with parts that cannot be read."""

import json
import stat
import tarfile

from tests.cluster.install import NAMESPACE
from tests.cluster.workloads import UNTIL_STOPPED, Pod
from tests.waiting import eventually

CANARY = "canary"


def bundle(cluster, *flags):
    """What it printed, and the archive's files by their paths under its directory."""
    archive = cluster.home / "bundle.tar.gz"
    status, printed = cluster.attempt("draplugin", "bundle", "-o", archive, "--force", *flags)
    assert (status, stat.S_IMODE(archive.stat().st_mode)) == (0, 0o600), printed
    with tarfile.open(archive) as opened:
        files = {each.name.partition("/")[2]: opened.extractfile(each).read().decode() for each in opened}
    assert [line for text in (printed, *files.values()) for line in text.splitlines() if CANARY in line] == []
    return printed, files


def plant_in_a_workload(cluster, workloads):
    time_slices = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
    ours = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": time_slices}
    configs = [
        {"opaque": {"driver": "gpu.nvidia.com", "parameters": ours}},
        {"opaque": {"driver": "nic.example.com", "parameters": {"kind": "NicConfig", "psk": f"{CANARY}-parameter"}}},
    ]
    metadata = {"name": "holder", "annotations": {"note": f"{CANARY}-annotation"}, "labels": {"a": f"{CANARY}-label"}}

    def apply(api_version, kind, spec):
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
        cluster.run("kubectl", "apply", f"--field-manager={CANARY}-manager", "-f", "-", input=json.dumps(manifest))

    apply(cluster.resource_api, "ResourceClaim", {"devices": {"requests": [workloads.request()], "config": configs}})
    spec = workloads.spec(
        {"resourceClaimName": "holder"}, script=f"echo {CANARY}-command | tee /dev/termination-log; {UNTIL_STOPPED}"
    )
    probe = {"exec": {"command": ["sh", "-c", "echo $KEY; false"]}, "periodSeconds": 1}
    spec["containers"][0] |= {"env": [{"name": "KEY", "value": f"{CANARY}-env"}], "readinessProbe": probe}
    apply("v1", "Pod", spec)
    pod = Pod(workloads, "holder")
    pod.wait_for(lambda: f"{CANARY}-env" in str(pod.events()), "to fail its probe")

    if cluster.minor >= 33:
        (status,) = eventually(lambda: pod.claims()[0]["status"].get("devices"), "the claim to have a status")
        body = {"status": {"devices": [status | {"data": {"key": f"{CANARY}-data"}}]}}
        assert f"{CANARY}-data" in cluster.request("PATCH", f"{workloads.claims_path}/holder/status", body)
    cluster.run("kubectl", "annotate", "--overwrite", "node/node1", "deviceclass/mig.nvidia.com", f"note={CANARY}-note")


def test_it_has_what_a_maintainer_needs_and_no_secret_and_names_what_it_lacks(cluster, chart, workloads):
    planted = (
        "extraEnv[0].name=DRAPLUGIN_LICENCE",
        f"extraEnv[0].value={CANARY}-extra-env",
        f"podAnnotations.note={CANARY}-pod-annotation",
    )
    chart.install(*planted)
    plant_in_a_workload(cluster, workloads)
    waiting = workloads.create(workloads.template(workloads.request(device_class="typo")))
    # The new driver refuses this flag, and quotes it. The old one stays.
    chart.upgrade(*planted, f"extraArgs[0]=--licence={CANARY}-argument")

    def restarts():
        return [each["restartCount"] for pod in chart.pods() for each in pod["status"].get("containerStatuses", [])]

    eventually(lambda: any(restarts()), "the new driver to crash")
    assert f"{CANARY}-argument" in chart.log("driver")

    printed, files = bundle(cluster, "--node=Node1")
    assert "the journal" not in printed
    assert "device-class" in files["doctor.txt"]
    assert all(words in files["status.txt"] for words in ("hostname in (node1)", "default/holder"))
    assert waiting.name in files["why.txt"]
    assert json.loads(files["versions.json"])["kubernetes"] == f"v{cluster.version}"
    assert json.loads(files["releases.json"])[0]["settings"]["fake-gpus"] == "8"
    assert "prepared" in files["nodes/node1/gpu.nvidia.com/journal.jsonl"]
    assert json.loads(files["nodes/node1/gpu.nvidia.com/status.json"])["claims"][0]["state"] == "prepared"
    assert any(name.endswith(".previous.log") for name in files)
    assert any("--licence=[redacted]" in text for name, text in files.items() if name.endswith(".log"))
    assert all(word in files["cluster/resourceclaims.json"] for word in ('"Long"', "NicConfig", "typo"))
    assert "gpu-7" in files["cluster/resourceslices.json"]
    assert {"FailedScheduling", "Started"} <= {each["reason"] for each in json.loads(files["cluster/events.json"])}

    namespace = ("kubectl", "-n", NAMESPACE, "create")
    cluster.run(*namespace, "role", "logs", "--verb=get,list", "--resource=pods,pods/log")
    cluster.run(*namespace, "rolebinding", "logs", "--role=logs", f"--serviceaccount={NAMESPACE}:default")
    config = json.loads((cluster.home / "admin.conf").read_text())
    config["users"][0]["user"] = {"token": (token := cluster.run(*namespace, "token", "default").strip())}
    (cluster.home / "reader.conf").write_text(json.dumps(config))
    printed, files = bundle(cluster, "-n", NAMESPACE, f"--kubeconfig={cluster.home}/reader.conf", "--tail=1")
    cluster.run("kubectl", "-n", NAMESPACE, "delete", "role/logs", "rolebinding/logs")
    for text in (printed, files["README.txt"]):
        assert all(words in text for words in ("ResourceSlices: ", "the journal of node node1: ", '"pods/exec"')), text
    (shim_log,) = (text for name, text in files.items() if "-shim-" in name)
    assert (shim_log.count("\n"), token in str(files)) == (1, False)
