"""`status` on the slices that the driver really builds: states, totals, times, and tables that stay readable."""

import copy
import json
from dataclasses import astuple, replace

import pytest
import yaml

from draplugin.cli import main
from draplugin.cli import status as command
from draplugin.cluster.api import ApiError
from draplugin.cluster.features import Feature
from draplugin.driver.devices import Sharing
from draplugin.driver.publish.padding import padded
from draplugin.driver.publish.slices import SliceBuilder
from draplugin.driver.taints import Taints
from draplugin.health.model import unhealthy
from draplugin.ops.status.model import totals_by_model
from draplugin.ops.status.nodes import node_statuses, read_status
from tests.fast import objects as o
from tests.fast.driver.test_packing import snapshot_of
from tests.fast.ops.test_status import PagingApi, status

H100 = "NVIDIA H100 80GB HBM3"
FAILED = {"verdict": unhealthy("xid-79", "XID 79: fell off the bus", "reboot the node")}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return snapshot_of(tmp_path_factory.mktemp("whole"), "h100", 4)


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    return snapshot_of(tmp_path_factory.mktemp("static"), "h100", 2, ["1g.10gb", "1g.10gb", "3g.40gb"])


def published(snapshot, *, dynamic=False, shares=None, taints=True, on="n1", **changes):
    """`changes` are by GPU, as in gpu_1={"cordon": ""}."""
    gpus = [replace(gpu, **changes.get(gpu.name.replace("-", "_"), {})) for gpu in snapshot.gpus]

    def has(feature):
        return taints or feature != Feature.TAINTS

    pool = SliceBuilder(replace(snapshot, gpus=gpus), Sharing(dynamic, shares), Taints(o.DRIVER, False), has).offer()
    return [
        o.resource_slice(*each.get("devices", ()), on=on, notes=None if index else json.loads(pool.note))
        for index, each in enumerate(padded(pool, has).contents)
    ]


def instances(slices, profile):
    devices = (device["name"] for each in slices for device in each["spec"].get("devices", ()))
    return [name for name in devices if name.startswith(f"gpu-0-mig-{profile}-")]


def counted(**changes):
    """By model and kind of thing, the states that have any."""
    found = {}
    for model in totals_by_model([status(**changes)]):
        parts = {"GPUs": model.gpus, "shares": model.shares} | {each.profile: each.instances for each in model.mig}
        for name, counts in parts.items():
            if counts:
                assert counts.total == sum(astuple(counts)[1:])
                key = name if model.product == H100 else (model.product, name)
                found[key] = {state: count for state, count in vars(counts).items() if count and state != "total"}
    return found


def share(device, name, **consumed):
    return o.holding(device, name, name, shareID=name, consumedCapacity=consumed)


def test_whole_gpus_are_each_in_one_state_and_admin_access_takes_none(whole):
    slices = published(whole, gpu_1=FAILED, gpu_2={"cordon": ""})
    admin = o.holding("gpu-3", "dcgm", adminAccess=True)
    assert counted(slices=slices, claims=[admin]) == {"GPUs": {"free": 2, "failed": 1, "cordoned": 1}}
    claims = [o.holding(f"gpu-{n}", f"c{n}") for n in range(3)]
    assert counted(slices=slices, claims=claims) == {"GPUs": {"free": 1, "used": 2, "failed": 1}}


def test_nothing_is_free_on_a_node_that_takes_no_pods(whole):
    usual = {"slices": published(whole, gpu_1=FAILED), "claims": [o.holding("gpu-0")]}
    cordoned = o.node() | {"spec": {"unschedulable": True}}
    crashing = [o.our_pod("driver", state="CrashLoopBackOff")]
    for nodes in ([o.node(ready="Unknown")], []):
        assert counted(**usual, nodes=nodes) == {"GPUs": {"failed": 1, "unavailable": 3}}
    assert counted(**usual, nodes=[cordoned]) == {"GPUs": {"used": 1, "failed": 1, "cordoned": 2}}
    assert counted(**usual, our_pods=crashing) == {"GPUs": {"used": 1, "failed": 1, "unavailable": 2}}


def test_a_gpu_that_left_its_slice_has_the_model_in_its_note_and_never_its_neighbours():
    def with_note(**more):
        failed = {"gpu-1": o.note("gpu-1", "Unhealthy")["gpu-1"] | more}
        return counted(slices=[o.resource_slice(o.gpu("gpu-0"), notes=o.note("gpu-0") | failed)])

    assert with_note(product="H100") == {("H100", "GPUs"): {"free": 1, "failed": 1}}
    for damaged in ({}, {"product": ["H100"], "since": "yesterday"}):
        assert with_note(**damaged) == {("H100", "GPUs"): {"free": 1}, (None, "GPUs"): {"failed": 1}}


def test_static_instances_are_counted_beside_their_gpu(static):
    slices = published(static)
    (model,) = totals_by_model([status(slices=slices)])
    assert (model.gpus.free, model.free_as_mig) == (2, 1)
    assert counted(slices=slices, claims=[o.holding(instances(slices, "1g10gb")[0])]) == {
        "GPUs": {"free": 1, "used": 1},
        "1g.10gb": {"free": 1, "used": 1},
        "3g.40gb": {"free": 1},
    }
    failed = published(static, gpu_0=FAILED)
    assert counted(slices=failed)["1g.10gb"] == {"failed": 2}
    left = status(slices=published(static, taints=False, gpu_0=FAILED)).gpus
    assert sorted(gpu.profile for gpu in left if gpu.parent and gpu.state == "Failed") == ["1g.10gb"] * 2 + ["3g.40gb"]
    assert status(slices=failed).troubles == ["gpu-0 is Unhealthy"]


@pytest.mark.parametrize("taints", [True, False])
def test_a_gpu_with_a_dynamic_instance_is_used(whole, taints):
    first, second, *_ = instances(published(whole, dynamic=True), "1g10gb-19")
    slices = published(whole, dynamic=True, taints=taints, gpu_1=FAILED)
    claims = [o.holding(first, "a"), o.holding(second, "b"), o.holding("gpu-2-monitor", "dcgm", adminAccess=True)]
    assert counted(slices=slices, claims=claims) == {
        "GPUs": {"free": 2, "used": 1, "failed": 1},
        "1g.10gb": {"used": 2},
    }


@pytest.mark.parametrize("shares", [None, 4])
def test_what_is_dropped_while_reading_changes_nothing(whole, static, shares):
    for gpus in (whole, static):
        slices = published(gpus, dynamic=True, shares=shares, gpu_1=FAILED)
        claims = [o.holding(instances(slices, "1g10gb")[-1])]
        pods = [o.our_pod("driver"), o.our_pod("shim")]
        api = PagingApi(nodes=[o.node()], resourceslices=copy.deepcopy(slices), resourceclaims=claims, pods=pods)
        assert read_status(api, o.DRIVER, None) == [status(slices=slices, claims=claims)]


def test_a_held_instance_counts_its_gpu_when_the_slices_are_gone():
    assert counted(slices=[], claims=[o.holding("gpu-0-mig-1c3g40gb-9-4-0")]) == {
        (None, "GPUs"): {"used": 1},
        (None, "1c.3g.40gb"): {"used": 1},
    }


def test_shares_are_counted_as_the_scheduler_counts_them(whole):
    admin = o.holding("gpu-1", "dcgm", adminAccess=True, shareID="x", consumedCapacity={"shares": "1"})
    claims = [share("gpu-0", "a", shares="1"), share("gpu-0", "b", shares="2"), share("gpu-2", "c", shares="1"), admin]
    assert counted(slices=published(whole, shares=4, gpu_2={"cordon": ""}, gpu_3=FAILED), claims=claims) == {
        "GPUs": {"free": 1, "used": 2, "failed": 1},
        "shares": {"free": 5, "used": 4, "cordoned": 3, "failed": 4},
    }


def test_a_gpu_that_was_allocated_before_shares_were_on_has_none_to_spare(whole):
    assert counted(slices=published(whole, shares=4), claims=[o.holding("gpu-0")]) == {
        "GPUs": {"free": 3, "used": 1},
        "shares": {"free": 12},
    }


def test_times_come_from_nodes_pods_taints_claims_and_notes():
    def since(seconds):
        return o.ago(seconds).replace("+00:00", "Z")

    taint = {"key": f"{o.DRIVER}/unhealthy", "effect": "NoSchedule", "timeAdded": o.ago(10)}
    notes = o.note("gpu-0", "Unhealthy") | o.note("gpu-1", "Unhealthy") | o.note("gpu-2", "Unhealthy")
    notes["gpu-2"]["since"] = o.ago(30)
    claim = o.holding("gpu-1")
    ill = {"type": "Healthy", "status": "False", "lastTransitionTime": o.ago(20)}
    claim["status"]["devices"] = [{"driver": o.DRIVER, "pool": "n1", "device": "gpu-1", "conditions": [ill]}]
    shim = o.our_pod("shim")
    shim["metadata"] |= {"deletionTimestamp": o.ago(40 - 31_536_000), "deletionGracePeriodSeconds": 31_536_000}
    node = status(
        nodes=[o.node(ready="False")],
        slices=[o.resource_slice(o.gpu("gpu-0", taints=[taint]), notes=notes | o.note("gpu-3", "Unhealthy"))],
        claims=[claim],
        our_pods=[o.our_pod("driver"), shim],
    )
    assert [each.since for each in node.trouble_details] == [
        *map(since, (600, 40)),
        None,
        *map(since, (10, 20, 30)),
        None,
    ]


def test_a_holder_is_dated_by_the_schedulers_write():
    claim = o.holding("gpu-0")
    claim["metadata"]["managedFields"] = [
        {"time": "2026-01-01T00:00:00Z", "fieldsV1": {"f:spec": {}}},
        {"time": "2026-01-02T00:00:00Z", "fieldsV1": {"f:status": {"f:allocation": {}}}},
        {"time": "2026-01-03T00:00:00Z", "fieldsV1": {"f:status": {"f:devices": {}}}},
    ]
    (node,) = read_status(PagingApi(nodes=[o.node()], resourceclaims=[claim]), o.DRIVER, None)
    assert node.gpus[0].state_since == node.gpus[0].holders[0].since == "2026-01-02T00:00:00Z"


@pytest.fixture
def shown(monkeypatch, capsys):
    """Runs the command on a cluster, and returns its exit code and output."""
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("DRAPLUGIN_NODE_NAME", raising=False)

    def run(*flags, slices, claims=(), nodes=None):
        pods = [o.our_pod(role, each) for role in ("driver", "shim") for each in ("n1", "n2")]
        nodes = [o.node("n1"), o.node("n2")] if nodes is None else nodes
        api = PagingApi(nodes=nodes, resourceslices=slices, resourceclaims=claims, pods=pods)
        monkeypatch.setattr(command, "Api", lambda *_: api)
        return main(["status", *flags]), capsys.readouterr().out

    return run


@pytest.mark.parametrize("columns", [80, 120])
def test_rows_fit_the_terminal_and_wide_has_everything(whole, shown, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    names = [f"a-{'very-' * 30}long-name-{n}" for n in range(50)]
    reason = "XID 79: " + "it fell off the bus, " * 30
    cluster = {
        "slices": published(whole, shares=50, gpu_1={"verdict": unhealthy("xid-79", reason, "reboot the node")}),
        "claims": [share("gpu-0", name, shares="1") for name in names],
    }
    for flags in ([], ["--trouble"]):
        assert max(map(len, shown(*flags, **cluster)[1].splitlines())) <= columns
    table = shown(**cluster)[1]
    assert all(part in table for part in ("team/a-very", "... +49", "XID 79: it fell", "publish none: n2."))
    assert ("50/50 shares" in table) == (columns == 120)
    wide = shown("-o", "wide", **cluster)[1]
    assert all(part in wide for part in (*names, reason.strip()))


def test_the_table_says_how_much_of_a_gpu_is_used(whole, static, shown):
    def state(slices, *claims):
        return next(line for line in shown(slices=slices, claims=claims)[1].splitlines() if " gpu-0 " in line)

    assert " 30/79" in state(published(whole, shares="memory"), share("gpu-0", "a", memory="30Gi"))
    assert " 2 shares" in state(published(whole, shares="unlimited"), share("gpu-0", "a"), share("gpu-0", "b"))
    slices = published(static)
    assert " 1/3 MIG" in state(slices, o.holding(instances(slices, "3g40gb")[0]))
    slices, admin = published(whole, dynamic=True), o.holding("gpu-0-monitor", by="dcgm", adminAccess=True)
    line = state(slices, o.holding(instances(slices, "3g40gb")[0]), admin)
    assert (" 1 MIG" in line, "team/dcgm (admin)" in line) == (True, True)


def test_trouble_alone(whole, shown):
    assert shown("--trouble", slices=published(whole, gpu_2={"cordon": ""})) == (0, "No node needs attention.\n")
    cluster = {"slices": published(whole, gpu_1=FAILED), "claims": [o.holding("gpu-1")]}
    code, table = shown("--trouble", **cluster)
    assert (code, table.splitlines()[1:]) == (
        3,
        ["n1    -    team/pod  gpu-1 is Unhealthy: XID 79: fell off the bus; reboot the node"],
    )
    (node,) = json.loads(shown("--trouble", "-ojson", **cluster)[1])["nodes"]
    assert [gpu["name"] for gpu in node["gpus"]] == ["gpu-1"]


def test_yaml_is_the_same_data_as_json(whole, shown):
    slices = published(whole, shares=4, gpu_1=FAILED)
    body = json.loads(shown("-ojson", slices=slices)[1])
    assert yaml.safe_load(shown("-o=YAML", slices=slices)[1]) == body
    assert body["totals"][0]["gpus"]["failed"] == 1


def test_a_selector_leaves_out_the_nodes_that_the_server_did_not_list(whole, shown):
    slices = [*published(whole), *published(whole, on="n2")]
    code, output = shown("-l", "a=b", "-ojson", slices=slices, nodes=[o.node("n2")])
    assert (code, [node["name"] for node in json.loads(output)["nodes"]]) == (0, ["n2"])
    assert json.loads(output)["totals"][0]["gpus"]["total"] == 4
    assert "No node with the labels a=b" in shown("-l", "a=b", slices=slices, nodes=[])[1]


def test_a_bad_selector_is_named(monkeypatch, capsys):
    class Refusing(PagingApi):
        def request(self, *_, **__):
            raise ApiError("unable to parse requirement", 400)

    monkeypatch.setattr(command, "Api", lambda *_: Refusing())
    assert main(["status", "-l", "a in b"]) == 1
    assert "-l 'a in b' is not a label selector (unable to parse" in capsys.readouterr().err


def test_an_age_is_no_change_to_watch_for(whole):
    def at(now):
        return node_statuses(
            replace(o.snapshot(nodes=[o.node(ready="False")], slices=published(whole)), now=now), o.DRIVER
        )

    assert at(o.NOW) == at(o.NOW + 60)
