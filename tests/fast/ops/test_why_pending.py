"""What `why` says of Pending pods. Whether its causes are right is for tests/cluster/test_why_oracle.py to judge."""

import re
from collections import Counter

import pytest

from draplugin.cli.why import say_answers
from draplugin.ops.why.answers import grouped
from draplugin.ops.why.explain import explain_all
from draplugin.ops.why.requests import extended_requests
from draplugin.ops.why.scheduler.node_filters import requests_of_pod
from tests.fast import objects as o
from tests.fast.ops.test_why import CANNOT, codes, pending, why

OWN = f"device.attributes['{o.DRIVER}']"
ROOM = {"allocatable": {"cpu": "8", "pods": "110"}}


def gpus(count, on="n1", **more):
    return o.resource_slice(*(o.gpu(f"gpu-{n}", **more) for n in range(count)), on=on)


def holders(count, on="n1"):
    return [o.holding(f"gpu-{n}", f"{on}-{n}", f"job-{on}-{n}", on=on) for n in range(count)]


def asking(*requests, **devices):
    claim = o.wanting(*({"name": f"r{n}", "exactly": each} for n, each in enumerate(requests)))
    claim["spec"]["devices"] |= devices
    return claim


def with_cpu(cpu, verdict):
    return pending(verdict, containers=[{"resources": {"requests": {"cpu": cpu}}}])


@pytest.mark.parametrize(
    ("claim", "words"),
    [
        (asking(o.request(f"{OWN}.productName.matches('(?i).*b200.*')")), "productName is 'H100'"),
        (asking(o.request(f"{OWN}.productname == 'H100'")), f"the nearest is {OWN}.productName"),
        (asking(o.request(f"{OWN}.memory == 'x'")), f"it is device.capacity['{o.DRIVER}'].memory"),
        (asking(o.request(f"{OWN}.profile == '1g.10gb'")), "only MIG devices have it"),
        (asking(o.request(), constraints=[{"matchAttribute": f"{o.DRIVER}/UUID"}]), f"nearest is {o.DRIVER}/uuid"),
        (asking(o.request(count=2), constraints=[{"matchAttribute": f"{o.DRIVER}/uuid"}]), "at most 1 have the same"),
        (asking(o.request(count=3), o.request(count=3)), "3 + 3 = 6 on one node, where no node has more than 4"),
        (asking(o.request(capacity={"requests": {"memory": "200Gi"}})), "can give is memory 80Gi"),
        (asking(o.request(device_class="mig.nvidia.com")), "dynamicMig"),
    ],
)
def test_on_a_full_node_no_holder_is_blamed_for_what_could_never_fit(claim, words):
    full = {"slices": [gpus(4, capacity={"memory": {"value": "80Gi"}})], "claims": [claim, *holders(4)]}
    (cause,) = why(pending(), **full).causes
    assert (cause.code, "team/job" in cause.detail) == ("no-matching-device", False)
    assert words in cause.detail


def test_it_names_just_the_holders_that_must_go():
    claims = [asking(o.request(count=3), o.request(count=3)), *holders(4)]
    (cause,) = why(pending(), slices=[gpus(8)], claims=claims).causes
    assert "3 + 3 = 6 on one node. The nearest is n1, with 4 of 8 free" in cause.detail
    assert cause.detail.count("is held by") == 2


@pytest.mark.parametrize(("count", "named"), [(1, {"small"}), (2, {"large"}), (8, {"small", "large"})])
def test_it_spares_the_largest_holders_that_it_can(count, named):
    large = o.holding("gpu-0", "large", "large")
    large["status"]["allocation"]["devices"]["results"] += [
        {"driver": o.DRIVER, "pool": "n1", "device": f"gpu-{n}"} for n in range(1, 7)
    ]
    claims = [asking(o.request(count=count)), large, o.holding("gpu-7", "small", "small")]
    (cause,) = why(pending(priority=1000), slices=[gpus(8)], claims=claims).causes
    assert set(re.findall(r"held by team/(\w+)", cause.detail)) == named
    assert ("does not preempt" in cause.detail, "overlap" in cause.detail) == (True, False)


def test_an_alternative_that_is_reached_only_because_of_a_fault_can_still_fit():
    devices = [o.gpu(f"gpu-{n}", attributes={"rack": rack}) for n, rack in enumerate("aab")]
    devices[2]["taints"] = [{"key": "broken", "effect": "NoSchedule"}]
    claim = o.wanting({"name": "r", "firstAvailable": [o.request(allocationMode="All"), o.request()]})
    claim["spec"]["devices"]["constraints"] = [{"matchAttribute": f"{o.DRIVER}/rack"}]
    answer = why(pending(), slices=[o.resource_slice(*devices)], claims=[claim, *holders(2)])
    assert codes(answer) == ["no-free-device"]


def test_its_own_claim_is_no_holder_that_could_go():
    found = pending(resourceClaims=[{"name": "a", "resourceClaimName": "claim"}, {"resourceClaimName": "own"}])
    found["spec"]["resourceClaims"][1]["name"] = "b"
    assert codes(why(found, claims=[o.wanting(), o.holding("gpu-0", "own", by="sibling")])) == ["no-matching-device"]


def test_a_selector_that_fails_on_some_devices_is_no_reason_to_wait():
    slices = [o.resource_slice(o.gpu("gpu-0"), o.gpu("gpu-1", attributes={"color": "green"}))]
    claims = [asking(o.request(f"{OWN}.color == 'green'")), *holders(2)]
    assert codes(why(pending(), slices=slices, claims=claims)) == ["scheduler-error"]


def test_a_selector_that_cannot_be_evaluated_is_not_guessed_at():
    assert codes(why(pending(), claims=[asking(o.request("isURL('x')")), *holders(1)])) == ["unknown"]


@pytest.mark.parametrize(("freed", "code"), [(6000, "no-free-device"), (1000, "not-dra")])
def test_a_holder_is_worth_waiting_for_only_if_it_frees_enough_cpu_too(freed, code):
    requests = {"n1": {"uid-job-n1-0": Counter(cpu=freed), "uid-web": Counter(cpu=7000 - freed)}}
    found = with_cpu("4", "0/1 nodes are available: 1 Insufficient cpu.")
    answer = why(found, nodes=[o.node(**ROOM)], claims=[o.wanting(), *holders(1)], requests_by_node=requests)
    assert codes(answer) == [code]
    assert code != "not-dra" or "n1 has 1 of 8 cpu left, and it requests 4" in answer.causes[0].detail


def test_a_pod_requests_its_sidecars_its_largest_init_container_and_its_overhead():
    def container(cpu, **more):
        return {"resources": {"requests": {"cpu": cpu}}} | more

    init = [container("1", restartPolicy="Always"), container("4")]
    spec = {"initContainers": init, "containers": [container("2"), container("500m")], "overhead": {"cpu": "100m"}}
    assert requests_of_pod({"spec": spec}) == {"cpu": 5100, "pods": 1000}


def test_holders_are_not_blamed_where_another_rule_may_be_what_keeps_it_away():
    verdict = "0/2 nodes are available: 1 cannot allocate all claims, 1 node(s) had volume node affinity conflict."
    cluster = {"nodes": [o.node(), o.node("n2")], "claims": [o.wanting(), *holders(1), *holders(1, "n2")]}
    assert codes(why(pending(verdict), **cluster)) == ["unknown"]
    cluster["slices"] = [gpus(1), gpus(1, "n2")]
    (cause,) = why(pending(verdict), **cluster).causes
    assert (cause.code, "held by" in cause.detail) == ("no-free-device", False)
    on_n2 = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]}]}
    with_volume = pending(verdict, volumes=[{"persistentVolumeClaim": {"claimName": "data"}}])
    (cause,) = why(with_volume, volume_selectors={"team/data": on_n2}, **cluster).causes
    assert "gpu-0 on n2 is held by" in cause.detail


def test_on_a_node_with_a_device_plugin_an_extended_resource_is_a_plain_one():
    classes = [o.device_class() | {"spec": o.device_class()["spec"] | {"extendedResourceName": "nvidia.com/gpu"}}]
    wants = {"nvidia.com/gpu": "3"}
    found = pending("1 Insufficient nvidia.com/gpu.", containers=[{"resources": {"limits": wants, "requests": wants}}])
    found["spec"]["resourceClaims"] = found["status"]["resourceClaimStatuses"] = []
    cluster = {"nodes": [o.node(allocatable={"nvidia.com/gpu": "4", "pods": "9"})], "classes": classes, "claims": []}
    (cause,) = why(found, requests_by_node={"n1": {"uid": Counter({"nvidia.com/gpu": 3000})}}, **cluster).causes
    assert "n1 has 1 of 4 nvidia.com/gpu left, and it requests 3" in cause.detail


def test_it_tells_first_of_the_nodes_that_the_pod_has_chosen():
    cluster = {"nodes": [o.node(labels={"pool": "a"}), o.node("n2")], "slices": [gpus(2), gpus(4, "n2")]}
    answer = why(pending(nodeSelector={"pool": "a"}), claims=[asking(o.request(count=3))], **cluster)
    assert codes(answer) == ["no-matching-device", "not-dra"]
    assert "on the nodes that it may use (n1), no node has more than 2" in answer.causes[0].detail


def test_a_pod_that_has_preempted_others_is_on_its_way():
    found = pending("1 Insufficient cpu.")
    found["status"]["nominatedNodeName"] = "n1"
    assert codes(why(found)) == ["in-progress"]


def test_a_tenant_learns_that_claims_which_it_cannot_see_hold_the_devices():
    assert codes(why(pending(), forbidden=frozenset({"resourceclaims"}))) == ["no-free-device"]


def test_a_tenant_learns_that_its_own_claim_is_missing():
    tenant = {"claims": [], "forbidden": frozenset({"resourceclaims"}), "claims_namespace": "team"}
    assert codes(why(pending(""), **tenant)) == ["claim-missing"]


def test_a_claim_that_a_pod_names_twice_needs_its_devices_twice():
    twice = pending(resourceClaims=[{"name": name, "resourceClaimName": "claim"} for name in "ab"])
    assert codes(why(twice, claims=[o.wanting(), *holders(1)])) == ["no-matching-device"]


def test_pods_that_a_quota_refuses_are_one_group():
    pods = [pending("") | {"metadata": o.meta(name)} for name in ("a", "b")]
    refusal = 'create ResourceClaim: resourceclaims "{}-c-x7{}" is forbidden: exceeded quota: gpus'
    events = [o.event(name, "FailedResourceClaimCreation", refusal.format(name, name)) for name in ("a", "b")]
    for pod in pods:
        del pod["status"]["resourceClaimStatuses"]
    snapshot = o.snapshot(events=events, templates=[{"metadata": o.meta("t")}])
    (group,) = grouped(explain_all(pods, [], snapshot))
    assert (len(group), "exceeded quota" in group[0].causes[0].detail) == (2, True)


@pytest.mark.parametrize(("noted", "command"), [({"withdrawn": {"gpu-1": None}}, "clear"), ({}, "history")])
def test_a_failed_gpu_is_named_beside_the_holders_and_a_lost_one_is_not_to_be_cleared(noted, command):
    notes = {"gpu-1": o.note("gpu-1", "Unhealthy", "XID")["gpu-1"] | noted}
    slices = [o.resource_slice(o.gpu("gpu-0"), notes=notes)]
    (cause,) = why(pending(), slices=slices, claims=[o.wanting(), *holders(1)]).causes
    assert (cause.code, "gpu-1 on n1 is unhealthy" in cause.detail) == ("no-free-device", True)
    (cause,) = why(pending(), slices=slices, claims=[asking(o.request(count=2))]).causes
    assert cause.fix == f"draplugin gpu {command} gpu-1 --node n1"


def test_a_device_taint_rule_counts_although_no_slice_shows_it():
    rule = {"spec": {"deviceSelector": {"pool": "n1"}, "taint": {"key": "repair", "effect": "NoSchedule"}}}
    assert codes(why(pending(), claims=[o.wanting(), *holders(1)], taint_rules=[rule])) == ["device-tainted"]


def test_a_gpu_that_is_withdrawn_for_a_shared_mig_device_is_held():
    notes = {"gpu-0": o.note("gpu-0")["gpu-0"] | {"withdrawn": {"gpu-0": None}}}
    counters, devices = o.partitioned(notes)
    devices["spec"]["devices"] = devices["spec"]["devices"][1:]
    share = o.holding("gpu-0-mig-3g40gb-9-0", "half", by="other", shareID="s")
    (cause,) = why(pending(), slices=[counters, devices], claims=[o.wanting(), share]).causes
    assert (cause.code, "held by team/other" in cause.detail) == ("no-free-device", True)


def test_three_thousand_pods_on_a_thousand_nodes_read_like_their_three_causes(capsys):
    names = [f"n{n}" for n in range(1000)]
    kinds = [o.request(), o.request(count=9), o.request(f"{OWN}.productName == 'B200'")]
    pods, claims = [], [holder for name in names for holder in holders(8, name)]
    for n in range(3000):
        pods.append(pending(CANNOT.replace("2", "1000")) | {"metadata": o.meta(f"pod-{n}")})
        pods[-1]["status"]["resourceClaimStatuses"][0]["resourceClaimName"] = f"claim-{n}"
        claims.append(asking(kinds[n % 3]) | {"metadata": o.meta(f"claim-{n}")})
    snapshot = o.snapshot(nodes=list(map(o.node, names)), slices=[gpus(8, name) for name in names], claims=claims)
    say_answers(explain_all(pods, [], snapshot))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2] for line in lines[1:4]] == ["+999"] * 3
    assert len(lines) < 30


def test_an_answer_is_wrapped_to_the_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    pod = pending(CANNOT)
    snapshot = o.snapshot(nodes=[o.node("node")], slices=[gpus(8, "node")], claims=[asking(o.request(count=9))])
    say_answers(explain_all([pod], [], snapshot))
    prose = [line for line in capsys.readouterr().out.splitlines() if re.match(r"  \S", line)]
    assert len(prose) > 1
    assert max(map(len, prose)) <= 60


@pytest.mark.parametrize(
    ("inits", "containers", "before_1_35", "needed"),
    [([1], [1], 2, 1), ([4, 3], [1, 1], 9, 4), (["sidecar", 2], [1], 4, 3), ([2, "sidecar"], [1], 4, 2)],
)
def test_an_init_container_reuses_the_devices_of_those_after_it_from_1_35(inits, containers, before_1_35, needed):
    def container(count):
        sidecar = {"restartPolicy": "Always"} if count == "sidecar" else {}
        return sidecar | {"resources": {"limits": {"nvidia.com/gpu": "1" if sidecar else str(count)}}}

    pod = {"spec": {"initContainers": list(map(container, inits)), "containers": list(map(container, containers))}}
    taken = [
        sum(request.count for request in extended_requests(pod, {"nvidia.com/gpu": o.DRIVER}, version))
        for version in ((1, 34, 3), (1, 35, 0))
    ]
    assert taken == [before_1_35, needed]
