"""What the kernel's log and the slow queries tell, new grades, and whether the pod or the GPU is at fault."""

import json
import os

from draplugin.demo.node import NODE_NAME
from draplugin.gpu.fake import faults
from draplugin.health.timeline import Timeline
from draplugin.names import FAULTY_WORKLOAD, PROGRAM_ERROR
from draplugin.storage.checksummed import ChecksummedFile
from draplugin.storage.safe_dir import SafeDir
from tests.fast.helpers import QUICK
from tests.node.test_faults_are_kept import out
from tests.node.test_resets import row
from tests.waiting import eventually

GONE = str(1 << 22)


def reasons(node):
    return [gpu.reason for gpu in node.report().gpus]


def history(node, gpu):
    return Timeline(SafeDir(node.paths.history)).entries(row(node, gpu).uuid)


def told(node, reason):
    return sorted(event["involvedObject"]["name"] for event in node.api.items("events") if event["reason"] == reason)


def start(node, name, gpu, owner=None):
    owners = [{"uid": name, "name": owner, "controller": True}] if owner else []
    spec = {"nodeName": NODE_NAME, "resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}
    node.api.put("pods", {"metadata": {"namespace": "default", "name": name, "ownerReferences": owners}, "spec": spec})
    return node.running(name, gpu)


def crash(node, command, name, gpu):
    command("fake", "xid", gpu, "31", "--pid", GONE, "--process", "\n: 79, x")
    eventually(lambda: name in told(node, PROGRAM_ERROR), "the pod to be told")


def test_wear_and_what_only_the_kernels_log_tells(node, command):
    node.driver("--poll-seconds=1", gpus=6)
    words = {
        "pcie-lanes": "8 of 16 PCIe lanes",
        "pcie-replays": "resend",
        "ecc-flood": "corrected memory errors",
        "few-spare-rows": "spare rows",
        "sram-threshold": "SRAM",
        "nvswitch-link": "SXid 20034",
    }
    for index, fault in enumerate(words):
        command("fake", "fault", f"gpu-{index}", fault)
    eventually(lambda: all(map(str.__contains__, reasons(node), words.values())), "each fault")
    assert out(node) == {}
    command("fake", "fault", "gpu-5", "off-the-bus")
    eventually(lambda: "XID 79" in row(node, "gpu-5").reason, "the GPU to be missed")
    command("fake", "fault", "gpu-0", "nvswitch-failed")
    eventually(lambda: list(out(node).values()).count("nvswitch") == 5, "the other GPUs to be out")


def test_a_new_grade_lifts_only_its_own_verdicts_also_those_of_the_first_release(node, command):
    driver = node.driver(*QUICK, gpus=3)
    for gpu, xid in (("gpu-0", "74"), ("gpu-1", "74"), ("gpu-1", "119"), ("gpu-2", "74"), ("gpu-2", "95")):
        command("fake", "xid", gpu, xid)
    eventually(lambda: "xid-95" in (node.paths.state / "health.json").read_text(), "the faults")
    driver.kill()
    file = ChecksummedFile(SafeDir(node.paths.state), "health.json", has_spare=True)
    gpus = json.loads(json.dumps(file.read()["gpus"]))
    del gpus[row(node, "gpu-2").uuid]["all_faults"]
    file.update(gpus=gpus, kernel_log=None)
    node.driver("--xids=74=ignore", gpus=3)
    eventually(lambda: out(node) == {"gpu-1": "xid-119", "gpu-2": "xid-95"}, "the new grade")
    assert row(node, "gpu-0").health == "Healthy"


def test_a_workload_is_told_and_a_gpu_is_suspected_only_by_unrelated_ones(node, command):
    driver = node.driver(*QUICK, gpus=3)
    for index in (0, 1):
        claim = start(node, f"train-{index}", f"gpu-{index}", owner=f"train-2900000{index}")
        crash(node, command, f"train-{index}", f"gpu-{index}")
    eventually(lambda: told(node, FAULTY_WORKLOAD) == ["train-0", "train-1"], "the workload to be told")
    (entry,) = history(node, "gpu-0")
    assert (entry.event, entry.code, entry.pods) == ("XID", "xid-31", ("default/train-0",))
    assert f"process {GONE}" in entry.message

    # A process outside any pod is not the holder's.
    faults.raise_xid(node.hardware, row(node, "gpu-0").uuid, 13, pid=os.getpid())
    eventually(lambda: len(history(node, "gpu-0")) == 2, "the entry")
    assert history(node, "gpu-0")[1].pods == ()

    for name in ("one", "two", "three"):
        assert {gpu.health for gpu in node.report().gpus} == {"Healthy"}
        node.unprepare(claim)
        claim = start(node, name, "gpu-1")
        crash(node, command, name, "gpu-1")
    eventually(lambda: "unrelated" in (node.paths.state / "health.json").read_text(), "the suspicion")
    driver.kill()
    node.driver(*QUICK, gpus=3)
    eventually(lambda: [gpu.health for gpu in node.report().gpus] == ["Healthy", "Degraded", "Healthy"], "the verdict")
