"""Where the scheduler miscounts shared counters. tests/cluster/test_why_oracle.py shows that the real one does."""

import re

import pytest

from tests.fast import objects as o
from tests.fast.ops.test_why import pending, why
from tests.fast.ops.test_why_pending import asking

MIG = "mig.nvidia.com"
OF_ONE_GPU = asking(o.request(device_class=MIG, count=2), constraints=[{"matchAttribute": f"{o.DRIVER}/parentUUID"}])


def halves(gpus, **more):
    def half(gpu, side):
        takes = [{"counterSet": gpu, "counters": {side: {"value": "1"}}}]
        return o.gpu(f"{gpu}-mig-{side}", "mig", {"parentUUID": gpu}, consumesCounters=takes, **more)

    counters = [{"name": gpu, "counters": {side: {"value": "1"} for side in "ab"}} for gpu in gpus]
    return o.resource_slice(*(half(gpu, side) for gpu in gpus for side in "ab"), sharedCounters=counters)


@pytest.mark.parametrize(("minor", "named"), [(34, {"first"}), (36, {"first"}), (37, {"second"})])
def test_a_gpu_is_not_worth_freeing_behind_one_that_is_half_free(minor, named):
    claims = [OF_ONE_GPU, o.holding("gpu-0-mig-a", "first", "first"), o.holding("gpu-1-mig-a", "second", "second")]
    (cause,) = why(pending(), slices=[halves(["gpu-0", "gpu-1"])], claims=claims, server_version=(1, minor)).causes
    assert (cause.code, set(re.findall(r"held by team/(\w+)", cause.detail))) == ("no-free-device", named)


def test_the_holder_that_makes_the_scheduler_miss_a_free_gpu_is_named_with_the_bug():
    claims = [OF_ONE_GPU, o.holding("gpu-0-mig-a", "first", "first")]
    (cause,) = why(pending(), slices=[halves(["gpu-0", "gpu-1"])], claims=claims, server_version=(1, 34)).causes
    assert cause.code == "no-free-device"
    assert "(kubernetes#140436). gpu-0-mig-a on n1 is held by team/first" in cause.detail


@pytest.mark.parametrize(("minor", "code"), [(34, "no-matching-device"), (35, "no-free-device")])
def test_before_1_35_a_pod_gets_one_share_of_a_device_with_counters(minor, code):
    shares = {"shares": {"value": "2", "requestPolicy": {"default": "1"}}}
    slices = [halves(["gpu-0"], allowMultipleAllocations=True, capacity=shares)]
    holder = o.holding("gpu-0-mig-a", "theirs", "other", shareID="1", consumedCapacity={"shares": "2"})
    claims = [asking(o.request(device_class=MIG, count=3)), holder]
    assert why(pending(), slices=slices, claims=claims, server_version=(1, minor)).causes[0].code == code
