"""Pods get their GPUs from a real scheduler, kubelet and container runtime."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.install import GPUS
from tests.cluster.workloads import Pod
from tests.harness import images, tools
from tests.waiting import eventually


def nodes_of(pod):
    return sorted(device.replace("gpu-", "nvidia") for device in pod.devices())


def test_a_pod_sees_its_gpu_and_the_gpu_is_free_again_after_it(install, workloads):
    pod = workloads.running()
    (device,) = pod.devices()
    published = next(d for d in install.slices()[0]["spec"]["devices"] if d["name"] == device)
    uuid = published.get("basic", published)["attributes"]["uuid"]["string"]
    assert pod.gpu_nodes() == nodes_of(pod)
    assert pod.run("nvidia-smi -L") == f"GPU 0: NVIDIA H100 80GB HBM3 (UUID: {uuid}) [fake]"
    assert "these GPUs are fake" in pod.run("nvidia-smi")
    assert pod.run("echo $NVIDIA_VISIBLE_DEVICES") == "void"
    everything = workloads.create(workloads.template(workloads.request(count=GPUS)))
    eventually(lambda: "cannot allocate all claims" in str(everything.events()), "the scheduler to find too few")
    pod.delete().goes()
    assert len(everything.wait_until_running().run("nvidia-smi -L").splitlines()) == GPUS


def test_the_example_runs_and_a_plain_image_finds_the_libraries(cluster, install, workloads):
    if cluster.minor < 34:
        pod = workloads.running(image=images.PLAIN)
    else:
        example = (tools.REPO / "examples/one-gpu.yaml").read_text().replace("debian:13-slim", images.PLAIN)
        cluster.run("kubectl", "apply", "-f", "-", input=example)
        pod = Pod(workloads, "one-gpu").wait_until_running()
        eventually(lambda: "GPU 0: NVIDIA H100" in pod.log(), "the example's output")
    # The fake's libcuda is a note, so a real library takes its place under the mounts, for the loader to find.
    fake = install.state.with_name("draplugin-fake") / "root/usr/lib64/libcuda.so.580.65.06"
    shutil.copyfile(tools.runtime() / "lib/libcrypto.so", fake)
    for name in ("libcuda.so.1", "libcuda.so"):
        assert (
            pod.run(f"""python3 -c 'import ctypes; print(ctypes.CDLL("{name}").EVP_sha256.__name__)'""") == "EVP_sha256"
        )


def test_several_claims_in_a_pod_and_a_request_for_each_container(install, workloads):
    pair = workloads.template(workloads.request("two", count=2), workloads.request("one"))
    spec = workloads.spec(pair, workloads.template())
    (main,) = spec["containers"]
    others = [
        main | {"name": "two", "resources": {"claims": [{"name": "c0", "request": "two"}]}},
        main | {"name": "none", "resources": {}},
    ]
    pod = workloads.running(**spec | {"containers": [main, *others]})
    assert pod.gpu_nodes() == nodes_of(pod)
    assert [len(pod.gpu_nodes(container)) for container in ("main", "two", "none")] == [4, 2, 0]
    pod.delete().goes()


def test_one_claim_in_several_pods(install, workloads):
    claim = workloads.claim()
    first, second = workloads.running(claim), workloads.running(claim)
    assert first.gpu_nodes() == second.gpu_nodes() == nodes_of(first)
    first.delete()
    eventually(lambda: first.get() is None, "the first pod to go")
    assert len(first.files()) == 4
    second.delete().goes()


def test_a_subrequest_reaches_the_container_that_names_its_request(cluster, install, workloads):
    if cluster.minor < 33:
        pytest.skip("subrequests came with Kubernetes 1.33")

    def choice(name, where):
        return {"name": name} | workloads.request(where=where)["exactly"]

    choices = [
        choice("big", "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('100Gi'))"),
        choice("recent", "device.attributes['gpu.nvidia.com'].cudaComputeCapability.isGreaterThan(semver('8.0.0'))"),
    ]
    spec = workloads.spec(workloads.template({"name": "gpu", "firstAvailable": choices}))
    spec["containers"][0]["resources"]["claims"][0]["request"] = "gpu"
    pod = workloads.running(**spec)
    assert pod.claims()[0]["status"]["allocation"]["devices"]["results"][0]["request"] == "gpu/recent"
    assert pod.gpu_nodes() == nodes_of(pod)


def test_a_wiped_or_edited_slice_comes_back_and_rests(cluster, install, workloads):
    (original,) = install.slices()
    path = f"/apis/{cluster.resource_api}/resourceslices/{original['metadata']['name']}"

    def restored():
        return (cluster.get(path) or {}).get("spec") == original["spec"]

    cluster.request("DELETE", path)
    eventually(restored, "the wiped slice")
    cluster.stop("apiserver")
    cluster.start("apiserver")
    cluster.request("PATCH", path, {"spec": {"devices": copy.deepcopy(original["spec"]["devices"][:1])}})
    eventually(restored, "the slice that was edited after the watch broke")
    at_rest = cluster.get(path)["metadata"]["resourceVersion"]
    workloads.running().delete().goes()
    # A new driver remembers no write, so it rests only if it spells everything as the server does.
    install.restart("driver")
    install.wait_until_ready()
    assert "published" not in install.current_log("driver")
    assert cluster.get(path)["metadata"]["resourceVersion"] == at_rest


def test_it_offers_none_beside_a_device_plugin_or_another_driver(cluster, install, workloads):
    theirs = {"metadata": {"name": "theirs"}, "spec": install.slices()[0]["spec"] | {"driver": "gpu.other.example"}}
    slices = f"/apis/{cluster.resource_api}/resourceslices"

    def advertise(count):
        resources = {"nvidia.com/gpu": count}
        cluster.request(
            "PATCH", "/api/v1/nodes/node1/status", {"status": {"capacity": resources, "allocatable": resources}}
        )

    for arrive, leave, reason in [
        (lambda: advertise("8"), lambda: advertise("0"), "a device plugin hands out this node's GPUs"),
        (
            lambda: cluster.request("POST", slices, theirs),
            lambda: cluster.request("DELETE", f"{slices}/theirs"),
            "the DRA driver gpu.other.example hands out this node's GPUs",
        ),
    ]:
        arrive()
        eventually(lambda: not install.offered(), "our slice to go")
        install.says("driver", f"offering no GPUs: {reason}")
        leave()
        eventually(install.offered, "our slice to return")


def test_pods_that_start_together_each_get_a_gpu_of_their_own(install, workloads):
    pods = workloads.several_running(GPUS)
    with ThreadPoolExecutor() as threads:
        assert sorted(threads.map(Pod.gpu_nodes, pods)) == [[f"nvidia{n}"] for n in range(GPUS)]


def test_a_node_lists_and_watches_only_what_is_its_own(install, workloads):
    workloads.running().delete().goes()
    # Other tests borrow its token for kubectl.
    own = [each for each in install.requests() if not each.get("userAgent", "").startswith("kubectl")]
    many = [each["requestURI"] for each in own if each["verb"] in ("list", "watch", "deletecollection")]
    assert many
    assert [uri for uri in many if "%3Dnode1" not in uri] == []
