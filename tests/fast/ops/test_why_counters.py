"""Where older schedulers depart from the rule, `why` promises nothing, and names no holder."""

import re
from collections import Counter

import pytest

from tests.fast import objects as o
from tests.fast.ops.test_why import codes, pending, why
from tests.fast.ops.test_why_pending import ROOM, asking, gpus, holders, with_cpu

MIG = "mig.nvidia.com"
SAME_GPU = [{"matchAttribute": f"{o.DRIVER}/parentUUID"}]
OF_ONE_GPU = asking(o.request(device_class=MIG, count=2), constraints=SAME_GPU)


def halves(names):
    def half(gpu, side):
        takes = [{"counterSet": gpu, "counters": {side: {"value": "1"}}}]
        return o.gpu(f"{gpu}-mig-{side}", "mig", {"parentUUID": gpu}, consumesCounters=takes)

    counters = [{"name": gpu, "counters": {side: {"value": "1"} for side in "ab"}} for gpu in names]
    return o.resource_slice(*(half(gpu, side) for gpu in names for side in "ab"), sharedCounters=counters)


def cause_on(minor, slices, *claims):
    (cause,) = why(pending(), slices=[slices], claims=list(claims), server_version=(1, minor)).causes
    return cause


@pytest.mark.parametrize(
    ("minor", "code", "named"), [(34, "unknown", []), (36, "unknown", []), (37, "no-free-device", ["second"])]
)
def test_holders_are_named_only_to_a_scheduler_that_counts_right(minor, code, named):
    held = [o.holding("gpu-0-mig-a", "first", "first"), o.holding("gpu-1-mig-a", "second", "second")]
    cause = cause_on(minor, halves(["gpu-0", "gpu-1"]), OF_ONE_GPU, *held)
    assert (cause.code, re.findall(r"held by team/(\w+)", cause.detail)) == (code, named)


@pytest.mark.parametrize(("minor", "names_the_bug"), [(36, True), (37, False)])
def test_with_a_free_gpu_the_bug_is_a_possibility_only_where_it_is_not_mended(minor, names_the_bug):
    cause = cause_on(minor, halves(["gpu-0", "gpu-1"]), OF_ONE_GPU, o.holding("gpu-0-mig-a", "first", "first"))
    assert (cause.code, "may miss" in cause.detail) == ("unknown", names_the_bug)


@pytest.mark.parametrize(
    ("claim", "code"),
    [
        (asking(o.request(device_class=MIG, count=2)), "no-free-device"),
        (asking(o.request(device_class=MIG), constraints=SAME_GPU), "no-free-device"),
        (asking(o.request(device_class=MIG, count=3), constraints=SAME_GPU), "no-matching-device"),
    ],
)
def test_what_the_miscounting_cannot_touch_is_still_answered(claim, code):
    held = [o.holding(f"gpu-0-mig-{side}", side, side) for side in "ab"]
    assert cause_on(34, halves(["gpu-0"]), claim, *held).code == code


@pytest.mark.parametrize(
    ("minor", "has_counters", "code"),
    [(35, False, "no-free-device"), (36, False, "no-matching-device"), (34, True, "unknown")],
)
def test_before_1_36_a_count_is_met_with_shares_of_one_device(minor, has_counters, code):
    shared = halves(["gpu-0"])
    for device in shared["spec"]["devices"]:
        capacity = {"shares": {"value": "2", "requestPolicy": {"default": "1"}}}
        device |= {"allowMultipleAllocations": True, "capacity": capacity}
        if not has_counters:
            del device["consumesCounters"]
    holder = o.holding("gpu-0-mig-a", "theirs", "other", shareID="1", consumedCapacity={"shares": "2"})
    assert cause_on(minor, shared, asking(o.request(device_class=MIG, count=3)), holder).code == code


@pytest.mark.parametrize("wanted", [{"count": 2}, {"allocationMode": "All"}])
@pytest.mark.parametrize(("minor", "code"), [(34, "unknown"), (35, "no-matching-device")])
def test_before_1_35_a_distinct_attribute_may_be_ignored(minor, code, wanted):
    claim = asking(o.request(**wanted), constraints=[{"distinctAttribute": f"{o.DRIVER}/productName"}])
    assert cause_on(minor, gpus(2), claim, *holders(2)).code == code


def test_a_crowded_node_is_not_the_whole_story_beside_one_that_is_in_doubt():
    static = [o.gpu(f"gpu-0-mig-{side}", "mig", {"parentUUID": "gpu-0"}) for side in "ab"]
    answer = why(
        with_cpu("4", "0/2 nodes are available: 1 Insufficient cpu, 1 cannot allocate all claims."),
        nodes=[o.node(**ROOM), o.node("n2", **ROOM)],
        slices=[halves(["gpu-0"]), o.resource_slice(*static, on="n2")],
        claims=[OF_ONE_GPU],
        requests_by_node={"n2": {"uid-web": Counter(cpu=7000)}},
        server_version=(1, 36),
    )
    assert codes(answer) == ["not-dra", "unknown"]
