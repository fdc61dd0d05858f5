"""An API server that refuses, throttles or hangs."""

import threading

import pytest

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.informer import Informer
from draplugin.loops import Signal
from draplugin.ops.workloads import workloads_of
from tests.fast.helpers import QUICK, free_port, mode_becomes, probe, says
from tests.waiting import eventually


def refusing(*rules):
    """Each rule is a status, a method, and a piece of the path."""
    return lambda method, path: next((status for status, verb, part in rules if verb == method and part in path), None)


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ([(400, "POST", "dryRun")], ["gpu-0"]),
        ([(500, "POST", "dryRun")], ["gpu-0"]),
        ([(422, "PUT", "resourceslices"), (422, "POST", "resourceslices")], []),
        ([(403, "PUT", "resourceslices"), (403, "POST", "resourceslices")], []),
    ],
    ids=["no dry runs", "a webhook that is down", "invalid", "forbidden"],
)
def test_a_dead_gpu_leaves_the_slice_whatever_else_fails(node, command, rules, left):
    node.driver(*QUICK, gpus=2)
    node.api.interfere = refusing(*rules)
    command("fake", "xid", "gpu-1", "79")
    eventually(lambda: list(node.offered()) == left, "the GPU to leave")
    node.api.interfere = refusing()
    command("fake", "repair")
    eventually(lambda: len(node.offered()) == 2, "both GPUs")


def test_a_loop_that_keeps_failing_shows_in_readiness(node, command):
    port = free_port()
    node.driver(*QUICK, "--patience=1", f"--probe-port={port}", gpus=2)
    node.api.interfere = refusing((403, "POST", "events"))
    command("fake", "fault", "gpu-1", "thermal")
    failing = "reporting to the API server keeps failing: the API server answered 403"
    eventually(lambda: failing in probe(port, "/readyz")[1], "the reason")
    assert probe(port, "/healthz")[0] == 200
    node.api.interfere = refusing()
    eventually(lambda: probe(port, "/readyz") == (200, "ok"), "readiness")


def test_a_refused_token_makes_the_driver_unready_and_the_shim_withdraws_its_slices(node):
    port = free_port()
    node.driver(f"--probe-port={port}", gpus=1)
    node.shim("--patience=1")
    # The shim has a token of its own, and makes only this one request.
    node.api.interfere = lambda method, path: None if method == "DELETE" and "labelSelector" in path else 401
    claim = node.allocate("job", "gpu-0")
    assert "401" in node.prepare(claim, seconds=2).error
    assert "delete the pod" in mode_becomes(node, "NoAPIServer").why
    assert "refuses this pod's token" in probe(port, "/readyz")[1]
    eventually(lambda: not node.offered(), "the slices to go")
    node.api.interfere = refusing()
    eventually(lambda: node.offered() and probe(port, "/readyz") == (200, "ok"), "the driver to be back")


def test_a_repeated_prepare_asks_a_hanging_server_once(node):
    driver = node.driver(gpus=1)
    claim, asked, answer = node.running("job", "gpu-0"), [], threading.Event()
    driver.kill()
    node.api.interfere = lambda _, path: asked.append(path) or (answer.wait() and None)
    says(node.start("serve", "--fake-gpus=1"), "is now the active driver")
    # Less than an ordinary request may take, such as the one that finds the API's version.
    assert node.prepare(claim, seconds=9).error == ""
    answer.set()


def test_a_request_that_timed_out_is_not_sent_again(node):
    asked, answer = [], threading.Event()
    node.api.interfere = lambda _, path: asked.append(path) or (answer.wait() and None)
    with pytest.raises(ApiError, match="timed out"):
        Api(node.kubeconfig).find("/api/v1/nodes/a", seconds=0.5)
    answer.set()
    eventually(lambda: asked, "the request")
    assert len(asked) == 1


def test_a_command_waits_out_throttling_but_not_a_disruption_budget(node):
    answers, api = iter([429, 429, None, 429]), Api(node.kubeconfig)
    node.api.interfere = lambda *_: next(answers)
    assert len(list(api.items("/api/v1/nodes"))) == 1
    with pytest.raises(ApiError, match="429"):
        api.request("POST", "/api/v1/namespaces/default/pods/a/eviction", {})


def test_a_watch_that_ends_in_an_error_is_a_failure_unless_it_has_only_expired():
    class Server:
        def watch(self, path, query):
            yield {"type": "ERROR", "object": {"code": int(path), "message": "no"}}

    informer = Informer(api=Server(), what="things", path=str, query={}, changed=Signal())
    assert informer._watch("410", {}, "1") is None
    with pytest.raises(ApiError, match="ended a watch with 500"):
        informer._watch("500", {}, "1")


def test_gpu_pods_are_found_in_a_few_requests_also_through_a_pod_group(node):
    def pod(name, claim):
        spec = {"nodeName": "n1", "resourceClaims": [{"name": "gpu", "resourceClaimName": claim}]}
        return node.api.put("pods", {"metadata": {"namespace": "team", "name": name}, "spec": spec, "status": {}})

    def claim(name, resource, uid):
        results = [{"driver": "gpu.nvidia.com"}]
        status = {"allocation": {"devices": {"results": results}}, "reservedFor": [{"resource": resource, "uid": uid}]}
        node.api.put("resourceclaims", {"metadata": {"namespace": "team", "name": name}, "status": status})

    for number in range(200):
        claim(f"c{number}", "pods", pod(f"p{number}", f"c{number}")["metadata"]["uid"])
    claim("of-the-group", "podgroups", "group")
    pod("member", "of-the-group")
    pod("bystander", "of-another-driver")
    requests = []
    node.api.interfere = lambda _, path: requests.append(path)
    names = {workload.name for workload in workloads_of(Api(node.kubeconfig), "gpu.nvidia.com")}
    assert (len(names), "member" in names, "bystander" in names, len(requests)) == (201, True, False, 3)


@pytest.mark.parametrize(("status", "method", "part"), [(429, "POST", "dryRun"), (409, "PUT", "resourceslices")])
def test_a_dead_gpu_leaves_also_behind_an_error_that_usually_passes(node, command, status, method, part):
    node.driver(*QUICK, gpus=2)
    node.api.interfere = refusing((status, method, part))
    command("fake", "xid", "gpu-1", "79")
    eventually(lambda: node.offered().get("gpu-1", {"taints": True}).get("taints"), "the GPU to leave or be tainted")
