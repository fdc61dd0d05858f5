"""Prepare and unprepare through a real driver process. The tests share one, and each leaves it as it was."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from draplugin.claims.model import Claim
from draplugin.errors import NoAnswer
from draplugin.kubelet.protocol import DRA_VERSIONS
from tests.fast.helpers import TestNode, read_only
from tests.waiting import eventually


@pytest.fixture(scope="module")
def shared_node():
    # Any kubelet directory works, whatever its name means to a URL or a shell.
    with TestNode(kubelet_dir="k 1%41#?$x") as node:
        node.driver()
        yield node


@pytest.fixture
def node(shared_node):
    yield shared_node
    shared_node.api.interfere = lambda *_: None
    shared_node.kubelet.unprepare(*shared_node.held())
    eventually(lambda: not [*shared_node.paths.claims.iterdir(), *shared_node.paths.cdi_dir.iterdir()], "no files")


def gpu_nodes(spec):
    return [node["path"] for device in spec["devices"] for node in device["containerEdits"]["deviceNodes"]]


@pytest.mark.parametrize("version", DRA_VERSIONS)
def test_a_claim_is_prepared_and_unprepared(node, version):
    claim = node.allocate("one", "gpu-2")
    with node.kubelet.connect(version) as plugin:
        (device,) = plugin.prepare([claim])[claim.uid].devices
        spec = node.spec(claim)
        assert (device.requests, device.pool, device.device) == (("gpu",), "demo-node", "gpu-2")
        assert device.cdi_ids == (f"{spec['kind']}={spec['devices'][0]['name']}",)
        assert claim.uid in device.cdi_ids[0]
        assert gpu_nodes(spec) == ["/dev/nvidia2"]
        assert plugin.unprepare([claim]) == {claim.uid: ""}
    assert list(node.paths.cdi_dir.iterdir()) == []
    eventually(lambda: not node.files_of(claim), "the record to go")


def test_several_devices_subrequests_and_other_drivers_results(node):
    claim = node.allocate("mixed", "gpu-0", "gpu-3")

    def change(devices):
        devices["results"][1]["request"] = "best/small"
        devices["results"].append({"request": "nic", "driver": "nic.example.com", "pool": "rack", "device": "gpu-1"})
        devices["config"] = [{"opaque": {"driver": "nic.example.com", "parameters": {"mtu": 9000}}}]

    node.edit_claim(claim, change)
    assert [(d.requests, d.device) for d in node.prepare(claim).devices] == [(("gpu",), "gpu-0"), (("best",), "gpu-3")]
    assert gpu_nodes(node.spec(claim)) == ["/dev/nvidia0", "/dev/nvidia3"]


def test_one_claims_error_does_not_fail_the_others(node):
    first, unknown, last = node.allocate("a", "gpu-0"), node.allocate("b", "gpu-9"), node.allocate("c", "gpu-1")
    outcomes = node.kubelet.prepare(first, unknown, Claim("../x", "default", "d"), last)
    assert {uid: bool(outcome.error) for uid, outcome in outcomes.items()} == {
        first.uid: False,
        unknown.uid: True,
        "../x": True,
        last.uid: False,
    }


def test_pods_that_share_a_claim_may_prepare_it_at_once(node):
    claim = node.allocate("shared", "gpu-0")
    with ThreadPoolExecutor(8) as threads:
        (outcome,) = set(threads.map(node.prepare, [claim] * 8))
    assert outcome.devices[0].device == "gpu-0"


def test_of_claims_that_race_for_a_gpu_one_wins(node):
    claims = [node.allocate(f"racer-{n}", "gpu-0") for n in range(6)]
    with ThreadPoolExecutor(6) as threads:
        errors = list(threads.map(lambda claim: node.prepare(claim, seconds=4).error, claims))
    winner = claims[errors.index("")]
    assert sum(f"gpu-0 is still held by claim default/{winner.name}" in error for error in errors) == 5
    assert [claim for claim in claims if node.leftovers(claim)] == [winner]


def test_a_prepare_waits_for_the_gpus_unprepare(node):
    old, new = node.running("old", "gpu-0"), node.allocate("new", "gpu-0")
    asked = threading.Event()
    node.api.interfere = lambda _, path: asked.set() if "/new" in path else None
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(node.prepare, new)
        asked.wait()
        assert not node.leftovers(new)
        node.unprepare(old)
        assert waiting.result().error == ""
    eventually(lambda: node.files_of(old) == [], "the old claim's files to go")


def test_admin_access_neither_waits_nor_blocks(node):
    node.running("owner", "gpu-0")
    monitor = node.allocate("monitor", "gpu-0", "gpu-1")
    node.edit_claim(monitor, lambda devices: [result.update(adminAccess=True) for result in devices["results"]])
    assert node.prepare(monitor).error == ""
    node.running("later", "gpu-1")


@pytest.mark.parametrize("status", [401, 403, 429, 500])
def test_a_repeated_prepare_rewrites_the_spec_with_no_api_server(node, status):
    claim = node.running("again", "gpu-1")
    before = node.spec(claim)
    next(node.paths.cdi_dir.iterdir()).unlink()
    node.api.interfere = lambda *_: status
    assert node.prepare(claim).error == ""
    assert node.spec(claim) == before
    node.unprepare(claim)


def test_a_first_prepare_outlasts_a_short_api_outage(node):
    failures = iter([500, 429])
    node.api.interfere = lambda _, path: next(failures, None) if "resourceclaims" in path else None
    node.running("patient", "gpu-0")
    assert next(failures, None) is None


@pytest.mark.parametrize("unprepared", [True, False])
def test_a_reallocated_claim_gets_its_new_gpu(node, unprepared):
    claim = node.running("moved", "gpu-0")
    if unprepared:
        node.unprepare(claim)
    node.edit_claim(claim, lambda devices: devices["results"][0].update(device="gpu-1"))
    assert [device.device for device in node.prepare(claim).devices] == ["gpu-1"]
    node.running("next", "gpu-0")


def test_a_prepare_that_loses_to_an_unprepare_leaves_nothing(node):
    claim = node.allocate("late", "gpu-0")
    asked, go_on = threading.Event(), threading.Event()
    node.api.interfere = lambda _, path: ("/late" in path and (asked.set() or not go_on.wait())) or None
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(node.prepare, claim)
        asked.wait()
        node.unprepare(claim)
        go_on.set()
        assert "was released" in hanging.result().error
    assert node.files_of(claim) == []
    assert node.prepare(claim).error == ""


@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        (Claim("../../escape", "default", "x"), "'../../escape' is not a claim UID: send"),
        (Claim("", "default", "x"), "'' is not a claim UID"),
        (Claim("a\n", "default", "x"), r"'a\n' is not a claim UID"),
        (Claim("u1", "default", "../../secrets/x"), "'../../secrets/x' is not a claim name: send"),
        (Claim("u1", "a/b", "x"), "'a/b' is not a claim namespace: send"),
    ],
)
def test_a_path_in_a_claims_identity_is_refused_and_touches_nothing(node, claim, cause):
    assert cause in node.prepare(claim).error
    assert [*node.paths.claims.iterdir(), *node.paths.cdi_dir.iterdir(), *node.home.rglob("escape*")] == []
    node.unprepare(claim)


def test_an_unprepare_with_a_path_in_its_uid_deletes_nothing(node):
    (bystander := node.paths.state / "bystander.hold").touch()
    node.unprepare(Claim("../bystander"))
    assert bystander.exists()


def config(**parameters):
    plain = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
    return lambda devices: devices.update(
        config=[{"opaque": {"driver": "gpu.nvidia.com", "parameters": plain | parameters}}]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda d: d["results"][1].update(device="gpu-7"),
            "no device 'gpu-7', only gpu-0, gpu-1, gpu-2, gpu-3: delete",
        ),
        (lambda d: d["results"][1].update(pool="elsewhere"), "of node elsewhere, and this is demo-node: run the pod"),
        (lambda d: d["results"].clear(), "has no device of gpu.nvidia.com: check its DeviceClass"),
        (config(sharing={"strategy": "MPS"}), "sharing.strategy MPS is off on this node"),
    ],
)
def test_a_bad_allocation_is_refused_and_leaves_nothing(node, change, cause):
    claim = node.allocate("bad", "gpu-0", "gpu-1")
    node.edit_claim(claim, change)
    assert cause in node.prepare(claim).error
    assert node.leftovers(claim) == []
    node.running("good", "gpu-0")


def test_a_config_that_asks_for_nothing_is_accepted(node):
    claim = node.allocate("plain", "gpu-0")
    node.edit_claim(claim, config(sharing=None))
    assert node.prepare(claim).error == ""


def test_a_claim_that_is_missing_unallocated_or_replaced_is_refused(node):
    node.api.put("resourceclaims", {"metadata": {"namespace": "default", "name": "pending", "uid": "u1"}})
    for claim, cause in [
        (Claim("u1", "default", "pending"), "default/pending is not allocated: let the scheduler"),
        (Claim("u2", "default", "pending"), "has UID u1, not u2: the claim was replaced, so create the pod again"),
        (Claim("u3", "default", "absent"), "default/absent does not exist: create it"),
    ]:
        assert cause in node.prepare(claim).error
        assert node.leftovers(claim) == []


@pytest.mark.parametrize(("directory", "flag"), [("cdi_dir", "--cdi-dir"), ("claims", "--kubelet-dir")])
def test_an_unwritable_directory_is_named_and_the_gpu_stays_free(node, directory, flag):
    claim, directory = node.allocate("blocked", "gpu-0"), getattr(node.paths, directory)
    with read_only(directory):
        error = node.prepare(claim).error
    assert f"cannot write to {directory}" in error
    assert flag in error
    assert node.leftovers(claim) == []
    node.running("next", "gpu-0")


def test_an_unprepare_succeeds_on_a_read_only_disk_and_is_finished_later(node):
    claim = node.running("stubborn", "gpu-0")
    with read_only(node.paths.claims), read_only(node.paths.cdi_dir):
        node.unprepare(claim)
        assert len(node.files_of(claim)) == 4
    eventually(lambda: not node.files_of(claim), "the unprepare to be finished")


def test_a_removed_cdi_directory_is_made_again(node):
    shutil.rmtree(node.paths.cdi_dir)
    assert gpu_nodes(node.spec(node.running("after", "gpu-0"))) == ["/dev/nvidia0"]


def test_a_call_past_the_limits_is_refused_whole(node):
    with node.kubelet.connect() as plugin:
        with pytest.raises(NoAnswer, match="at most 256 claims"):
            plugin.prepare([Claim(f"u{n}", "default", "x") for n in range(257)])
        with pytest.raises(NoAnswer, match="larger than max"):
            plugin.prepare([Claim("u", "default", "x" * (1 << 20))])
        assert len(plugin.unprepare([Claim(f"u{n}") for n in range(1000)])) == 1000
    assert node.held() == []
