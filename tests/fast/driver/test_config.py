"""NVIDIA's opaque config: what wins, and how a mistake is named."""

import re

import pytest

from draplugin.claims.model import AllocatedDevice, Claim
from draplugin.cluster.claims import ClaimReader
from draplugin.driver.mps.config import MpsSettings, parse_mps_config, under_settings
from draplugin.driver.prepare.config import configured
from draplugin.errors import Problem
from tests.fast.driver.configs import UUID, mps

GRANTS = (
    AllocatedDevice("a/big", "gpu-0"),
    AllocatedDevice("b", "gpu-2"),
    AllocatedDevice("c", "gpu-1-mig-1g10gb-19-0"),
)


def gpu_config(interval=None, **more):
    sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing} | more


def time_slices(*configs, allocated_devices=GRANTS):
    results = [
        {"request": g.request, "device": g.device, "adminAccess": g.admin_access, "driver": "d", "pool": "n"}
        for g in allocated_devices
    ]
    entries = [
        {"source": source, "requests": requests, "opaque": {"driver": "d", "parameters": p}}
        for source, requests, p in configs
    ]
    claim = {"metadata": {"uid": "u"}, "status": {"allocation": {"devices": {"results": results, "config": entries}}}}
    return [allocated.time_slice for allocated in configured(ClaimReader(None, "d", "n")._parse(Claim("u"), claim))]


def test_the_claim_beats_the_class_and_later_beats_earlier_with_no_merging():
    of_class = ("FromClass", [], gpu_config("Long"))
    assert time_slices(of_class) == [3, 3, 0]
    assert time_slices(("FromClaim", ["a"], gpu_config("Short")), of_class) == [1, 3, 0]
    assert time_slices(("FromClaim", ["a/big"], gpu_config("Short")), ("FromClaim", [], gpu_config("Medium"))) == [
        2,
        2,
        0,
    ]
    assert time_slices(of_class, ("FromClaim", ["b"], gpu_config(sharing=None))) == [3, 0, 0]
    assert (
        time_slices(("FromClass", [], gpu_config(sharing={"strategy": "MPS"})), ("FromClaim", [], gpu_config()))
        == [0] * 3
    )
    assert (
        time_slices(("FromClaim", ["c"], gpu_config(kind="MigDeviceConfig", sharing={"strategy": "TimeSlicing"})))
        == [0] * 3
    )
    assert time_slices(of_class, allocated_devices=[AllocatedDevice("a", "gpu-0", admin_access=True)]) == [0]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (gpu_config("long"), "sharing.timeSlicingConfig.interval is 'long'; allowed: Default, Short, Medium, Long"),
        (gpu_config(shareing={}), "field 'shareing' is unknown; allowed there: apiVersion, kind, sharing"),
        (gpu_config(sharing={"strategy": "TimeSlicing", "interval": 1}), "field 'sharing.interval' is unknown"),
        (gpu_config(sharing={}), "sharing.strategy is missing; allowed: TimeSlicing"),
        (gpu_config(sharing="TimeSlicing"), "field sharing is 'TimeSlicing', and must be an object"),
        (gpu_config(sharing={"strategy": "TimeSlicing", "mpsConfig": {}}), "mpsConfig does not go with"),
        (gpu_config(kind="Gpuconfig"), "kind is 'Gpuconfig'; allowed: GpuConfig, MigDeviceConfig"),
        (gpu_config(apiVersion="v1"), "apiVersion is 'v1'; allowed: resource.nvidia.com/v1beta1"),
        pytest.param({"x": "x" * (1 << 20)}, "have more than 1048576 bytes", id="huge"),
        (None, "the config is None, and must be an object"),
        (gpu_config(sharing={"strategy": "MPS", "timeSlicingConfig": {}}), "timeSlicingConfig does not go with"),
        (mps(defaultActiveThreadPercentage="50%"), "Percentage is '50%'; allowed: a whole number from 0 to 100"),
        (mps(defaultPinnedDeviceMemoryLimit="10GB"), "MemoryLimit is '10GB'; allowed: a quantity such as 10Gi"),
        (mps(defaultPerDevicePinnedMemoryLimit={"gpu-0": "1Gi"}), "has the key 'gpu-0'; allowed: an index or a UUID"),
        (mps(multiuser=True), "field 'sharing.mpsConfig.multiuser' is unknown"),
        ({"kind": "VfioDeviceConfig", "iommu": {}}, "VFIO passthrough is not supported"),
        ({"kind": "ComputeDomainChannelConfig", "domainID": "x"}, "ComputeDomain is not supported"),
        (
            gpu_config(kind="MigDeviceConfig", sharing=None),
            "got gpu-0, which takes a GpuConfig and not a MigDeviceConfig",
        ),
    ],
)
def test_a_mistake_is_named_with_what_is_allowed(parameters, message):
    with pytest.raises(Problem, match=re.escape(message)):
        time_slices(("FromClaim", ["a"], parameters))


def test_a_devices_own_mps_limit_beats_the_default_and_must_name_a_device_of_the_claim():
    limits = {
        "defaultPinnedDeviceMemoryLimit": "1.5Gi",
        "defaultPerDevicePinnedMemoryLimit": {"2": "2G", UUID: 1 << 20},
    }
    config = parse_mps_config(limits)
    assert config.memory_limits([UUID, "GPU-b", "GPU-c"]) == [1, 1536, 1907]
    with pytest.raises(Problem, match=rf"names 2, but the config applies to 0 \({UUID}\)$"):
        config.memory_limits([UUID])


def test_the_mps_settings_bear_only_on_new_claims():
    share, with_mps = AllocatedDevice("a", "gpu-0", share="s", memory=1 << 30), AllocatedDevice("a", "gpu-0", mps="{}")
    enforcing, off = MpsSettings(enabled=True, enforce_shares=True), MpsSettings()
    assert [bool(each.mps) for each in under_settings((share, *GRANTS), (), enforcing)] == [True, False, False, False]
    assert under_settings((share,), (share,), enforcing) == (share,)
    assert under_settings((with_mps,), (with_mps,), off) == (with_mps,)
    with pytest.raises(Problem, match=r"MPS is off on this node: set the chart value mps\.enabled"):
        under_settings((with_mps,), (), off)
