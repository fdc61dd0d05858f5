"""What `why` concludes in clusters that one test node cannot be. tests/cluster causes the rest for real."""

import pytest

from draplugin.cli.why import exit_code
from draplugin.ops.text import duration
from draplugin.ops.why.answers import grouped
from draplugin.ops.why.availability import Availability
from draplugin.ops.why.context import PodContext
from draplugin.ops.why.explain import explain, explain_all
from tests.fast import objects as o

CANNOT = "0/2 nodes are available: 2 cannot allocate all claims. still not schedulable, preemption: no help"
STOPPED = {"terminated": {"finishedAt": o.ago(500)}}
FAILED = "FailedPrepareDynamicResources"


def pod(spec=None, metadata=None, **status):
    usual = {"containers": [{}], "resourceClaims": [{"name": "c", "resourceClaimTemplateName": "t"}]}
    status = {"phase": "Pending", "resourceClaimStatuses": [{"name": "c", "resourceClaimName": "claim"}]} | status
    return {"metadata": o.meta("pod", **metadata or {}), "spec": usual | (spec or {}), "status": status}


def pending(verdict=CANNOT, **spec):
    return pod(spec, conditions=[{"type": "PodScheduled", "status": "False", "message": verdict}])


def starting(seconds=600, **status):
    return pod(
        {"nodeName": "n1"}, conditions=[{"type": "PodScheduled", "lastTransitionTime": o.ago(seconds)}], **status
    )


def terminating(state=STOPPED, grace=30, finalizers=None, **status):
    metadata = {"deletionTimestamp": o.ago(500 - grace), "deletionGracePeriodSeconds": grace, "finalizers": finalizers}
    status = {"phase": "Running", "containerStatuses": [{"name": "main", "state": state}]} | status
    return pod({"nodeName": "n1"}, metadata, **status)


def why(found, log=None, **changes):
    snapshot = o.snapshot(**{"claims": [o.holding("gpu-0") if "nodeName" in found["spec"] else o.wanting()]} | changes)
    return explain(PodContext(found, snapshot, log), Availability(snapshot))


def codes(answer):
    return [cause.code for cause in answer.causes]


@pytest.mark.parametrize(
    "request_",
    [o.request(), {"exactly": o.request()}, {"firstAvailable": [o.request(), o.request(count=1)]}],
    ids=["v1beta1", "v1", "alternatives"],
)
def test_a_held_gpu_in_every_shape_of_request(request_):
    device = {"name": "gpu-0", "basic": {"attributes": o.gpu("gpu-0")["attributes"]}}
    claims = [o.wanting(request_), o.holding("gpu-0", "theirs", by="other")]
    (cause,) = why(pending(), claims=claims, slices=[o.resource_slice(device)]).causes
    assert (cause.code, "held by team/other" in cause.detail) == ("no-free-device", True)


def test_with_devices_to_spare_it_blames_none():
    watcher = o.holding("gpu-0", "watch", by="other", adminAccess=True)
    either = o.wanting({"firstAvailable": [o.request(count=2), o.request()]})
    answer = why(pending(), claims=[either, watcher])
    assert (codes(answer), exit_code([answer])) == (["unknown"], 4)
    assert codes(why(pending("0/1 nodes are available: 1 Insufficient cpu. no new claims to deallocate"))) == [
        "not-dra"
    ]


def test_free_gpus_count_only_on_one_node_that_the_pod_may_use():
    slices = [o.resource_slice(o.gpu("gpu-0"), on=name) for name in ("n1", "n2")]
    nodes = [o.node(), o.node("n2", taints=[{"key": "reserved", "effect": "NoSchedule"}])]
    two = o.wanting({"exactly": o.request()}, {"exactly": o.request()})
    assert "no node has more than 1" in why(pending(), claims=[two], slices=slices).causes[0].detail
    held = {"claims": [o.wanting(), o.holding("gpu-0", "theirs", by="other")], "slices": slices, "nodes": nodes}
    assert codes(why(pending(), **held)) == ["no-free-device"]
    assert codes(why(pending(tolerations=[{"operator": "Exists"}]), **held)) == ["unknown"]
    assert "n2 has the taint reserved" in why(pending(), slices=slices[1:], nodes=nodes).causes[0].detail
    assert codes(why(pending(), nodes=[o.node(ready="Unknown")])) == ["node-down"]
    assert codes(why(pending(), slices=[])) == ["driver-missing"]


def test_a_mig_device_takes_its_gpu_and_leaves_its_sibling():
    half = o.holding("gpu-0-mig-3g40gb-9-0", "half", by="other")
    (cause,) = why(pending(), claims=[o.wanting(), half], slices=o.partitioned()).causes
    assert "gpu-0-mig-3g40gb-9-0 on n1, which it would overlap, is held by team/other" in cause.detail
    other_half = o.wanting({"exactly": o.request(device_class="mig.nvidia.com")})
    assert codes(why(pending(), claims=[other_half, half], slices=o.partitioned())) == ["unknown"]


@pytest.mark.parametrize(("sharers", "code"), [(1, "unknown"), (2, "no-free-device")])
def test_a_shared_gpu_is_free_until_its_shares_are_gone(sharers, code):
    capacity = {"shares": {"value": "2", "requestPolicy": {"default": "1"}}}
    slices = [o.resource_slice(o.gpu("gpu-0", allowMultipleAllocations=True, capacity=capacity))]
    shares = [o.holding("gpu-0", f"s{n}", f"p{n}", shareID=n, consumedCapacity={"shares": "1"}) for n in range(sharers)]
    assert codes(why(pending(), claims=[o.wanting(), *shares], slices=slices)) == [code]


@pytest.mark.parametrize(("product", "code"), [("H100", "gpu-unhealthy"), ("B200", "no-matching-device")])
def test_a_withdrawn_gpu_is_taken_to_be_like_its_siblings(product, code):
    slices = [o.resource_slice(o.gpu("gpu-0"), notes=o.note("gpu-1", "Unhealthy", "XID 79"))]
    claim = o.wanting({"exactly": o.request(f"device.attributes['{o.DRIVER}'].productName == '{product}'", count=2)})
    assert codes(why(pending(), claims=[claim], slices=slices)) == [code]


def test_with_no_events_what_lasts_still_tells():
    sick = [o.resource_slice(notes=o.note("gpu-0", "Unhealthy", "XID 79"))]
    assert codes(why(starting(), slices=sick)) == ["gpu-unhealthy"]
    assert codes(why(starting(), slices=sick, claims=[o.holding("gpu-0", adminAccess=True)])) == ["unknown"]
    assert codes(why(starting(), our_pods=[o.our_pod("driver", state="CrashLoopBackOff")])) == ["driver-missing"]
    assert codes(why(starting(), claims=[o.holding("gpu-0"), o.holding("gpu-0", "twin", "other")])) == ["gpu-held"]
    assert codes(why(starting(seconds=5))) == ["in-progress"]


def test_the_drivers_last_word_on_a_claim_counts():
    refusal = "WARNING cannot prepare claim team/claim (uid-claim): gpu-0 is held by claim a/b (u) [reason=DeviceHeld]"
    prepared = "INFO prepared claim team/claim (uid-claim) with gpu-0 [reason=Prepared]"
    assert why(starting()).causes[0].fix == "draplugin why pod -n team"
    assert codes(why(starting(), log=[refusal])) == ["gpu-held"]
    assert codes(why(starting(), log=[refusal, prepared])) == ["unknown"]


def test_a_live_pod_on_an_overlapping_device_is_not_taken_for_one_that_was_forced_out():
    events = [o.event("pod", FAILED, "gpu-0 is still held by claim team/twin (uid-twin) [reason=DeviceHeld]")]
    twin = o.holding("gpu-0-mig-1g10gb-19-0", "twin", "other")
    assert "by force" in why(starting(), events=events).causes[0].detail
    assert "overlaps" in why(starting(), events=events, claims=[o.holding("gpu-0"), twin]).causes[0].detail


@pytest.mark.parametrize("state", [{"waiting": {"reason": "CrashLoopBackOff"}}, {"terminated": {"exitCode": 1}}])
def test_a_crash_loop_is_told_at_every_moment_of_it(state):
    crashing = starting(phase="Running", containerStatuses=[{"name": "main", "state": state}])
    assert codes(why(crashing)) == ["not-dra", "claim-unused"]
    sick = [o.resource_slice(notes=o.note("gpu-0", "Unhealthy", "XID 79"))]
    assert codes(why(crashing, slices=sick))[0] == "gpu-unhealthy"


def test_the_newest_event_counts():
    events = [o.event("pod", FAILED, "disk full", 90), o.event("pod", "FailedMount", "no secret", 10)]
    assert codes(why(starting(), events=events)) == ["not-dra"]
    assert codes(why(starting(), events=[events[0], o.event("pod", "Pulling", "a large image")])) == ["not-dra"]
    assert "(1m30s ago): disk full" in why(starting(), events=events[:1]).causes[0].detail


@pytest.mark.parametrize(
    "error", ["DRA driver x.io is not registered", "plugin name x.io not found in the list of registered DRA plugins"]
)
def test_another_vendors_driver_is_missing_although_its_slice_is_there(error):
    theirs = {"claims": [o.holding("a", driver="x.io")], "slices": [o.resource_slice(driver="x.io", ours=False)]}
    (cause,) = why(starting(), events=[o.event("pod", FAILED, error)], our_pods=[], **theirs).causes
    assert cause.fix == "draplugin rescue --driver-name x.io --node n1 --image DRAPLUGIN_IMAGE"
    (cause,) = why(terminating(), **theirs).causes
    assert (cause.code, cause.fix) == ("unknown", "draplugin rescue --driver-name x.io --node n1")


def test_nvidias_driver_under_our_name_is_not_taken_for_ours():
    assert codes(why(starting(), our_pods=[], slices=[o.resource_slice(o.gpu("gpu-0"), ours=False)])) == ["unknown"]


def test_a_terminating_pod_is_told_all_that_it_will_wait_for_in_order():
    dead = [o.our_pod("shim", state="ErrImagePull", KUBELET_DIR="/var/lib/k0s/kubelet")]
    answer = why(terminating({"running": {}}, grace=3600, finalizers=["a.io/b"]), our_pods=dead)
    assert (codes(answer), answer.seconds) == (["grace-period", "driver-missing", "finalizer"], 500)
    assert "51m40s left" in answer.causes[0].detail
    assert answer.causes[1].fix.endswith("--kubelet-dir /var/lib/k0s/kubelet")


def test_a_shim_is_enough_to_unprepare_so_something_else_is_wrong():
    shim = {"our_pods": [o.our_pod("shim")], "slices": []}
    assert codes(why(terminating(), **shim)) == ["unknown"]
    assert codes(why(terminating(), nodes=[o.node(kubelet="v1.34.1-gke.5")], **shim)) == ["kubelet-bug"]
    assert "#139772" in why(terminating(resourceClaimStatuses=None), **shim).causes[0].detail
    assert why(terminating(), nodes=[]).causes[0].detail.startswith("Node n1 no longer exists")


def test_what_may_not_be_listed_is_not_taken_to_be_missing():
    blind = {"nodes": [], "slices": [], "our_pods": [], "classes": []}
    forbidden = frozenset({"nodes", "resourceslices", "pods", "deviceclasses"})
    for found in (pending(), starting(), terminating()):
        assert codes(why(found, forbidden=forbidden, **blind)) == ["unknown"]


@pytest.mark.parametrize(
    ("message", "listed"), [("unresolvable CDI devices", [["cdi-failed"]]), ("no such secret", [])]
)
def test_the_list_has_only_what_waits_for_a_claim(message, listed):
    state = {"waiting": {"reason": "CreateContainerError", "message": message}}
    found = starting(containerStatuses=[{"name": "main", "state": state}])
    assert [codes(answer) for answer in explain_all([found], [], o.snapshot(claims=[o.holding("gpu-0")]))] == listed


def groups_of(make, **changes):
    """Two such pods, each with its own name, node, claim and GPU."""
    answers = []
    for n, age in enumerate((600, 700)):
        found = make(n)
        found["metadata"] |= o.meta(f"pod-{n}")
        found["spec"]["nodeName"] = f"n{n}"
        found["status"]["resourceClaimStatuses"][0]["resourceClaimName"] = f"claim-{n}"
        cluster = {
            "nodes": [o.node(f"n{n}")],
            "slices": [o.resource_slice(o.gpu(f"gpu-{n}"), on=f"n{n}")],
            "claims": [o.holding(f"gpu-{n}", f"claim-{n}", f"pod-{n}", on=f"n{n}")],
            "our_pods": [o.our_pod("driver", f"n{n}")],
        }
        answers.append(why(found, **cluster | {name: change(n, age) for name, change in changes.items()}))
    assert answers[0].causes[0].detail != answers[1].causes[0].detail
    return len(grouped(answers))


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (lambda n: starting(), {"nodes": lambda n, _: [o.node(f"n{n}", ready="False")]}),
        (lambda n: starting(), {"claims": lambda *_: []}),
        (lambda n: starting(), {"our_pods": lambda n, _: [o.our_pod("driver", f"n{n}", "ErrImagePull")]}),
        (lambda n: starting(), {"events": lambda n, age: [o.event(f"pod-{n}", FAILED, f"claim-{n}: gpu-{n}", age)]}),
        (lambda n: starting(phase="Running"), {}),
        (lambda n: terminating({"running": {}}, grace=3600 + n), {}),
        (lambda n: terminating({"terminated": {"finishedAt": o.ago(400 + n)}}), {}),
        (lambda n: terminating(), {"our_pods": lambda *_: []}),
    ],
)
def test_pods_are_one_group_although_each_has_its_own_node_gpu_and_age(make, changes):
    assert groups_of(make, **changes) == 1


def test_pods_with_one_code_and_different_failures_are_kept_apart():
    def failed(n, _):
        return [o.event(f"pod-{n}", FAILED, ["disk full", "no such config"][n])]

    def sick(n, _):
        return [o.resource_slice(notes=o.note(f"gpu-{n}", "Unhealthy", f"XID {48 + n}"), on=f"n{n}")]

    assert groups_of(lambda n: starting(), events=failed) == groups_of(lambda n: starting(), slices=sick) == 2


def test_a_cause_has_the_documented_keys():
    (cause,) = why(terminating()).as_json()["causes"]
    assert list(cause) == ["code", "detail", "fix", "example"]


def test_durations():
    assert [duration(seconds) for seconds in (-3, 59, 60, 3661, 273600)] == ["0s", "59s", "1m", "1h1m", "3d4h"]
