"""How partitioned GPUs are laid out in slices, for the servers before 1.35 and those from it."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from draplugin.cli.common.host import the_machine
from draplugin.cluster.features import Feature
from draplugin.driver.devices import DeviceNames, Sharing, gpu_of
from draplugin.driver.publish.counters import counters_of, essential
from draplugin.driver.publish.offer_cache import OfferCache
from draplugin.driver.publish.slices import SliceBuilder
from draplugin.driver.snapshot import Facts, build_snapshot
from draplugin.driver.taints import Taints
from draplugin.gpu.changes import Changes, OurInstance
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.scanner import scan
from draplugin.health.history import HEALTHY
from draplugin.health.monitor import HealthSnapshot
from draplugin.health.overrides import Overrides
from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir

DRIVER = "gpu.nvidia.com"


def snapshot_of(home, model, count, static=()):
    """With `static`, the admin has made that instance on the first GPU."""
    paths = NodePaths(home, home, DRIVER)
    plug_in(hardware := FakeHardware(paths.fake_hardware), "node", count, model, "boot")
    if static:
        faults.partition(hardware, hardware.read().gpus[0].uuid, list(static))
    flags = SimpleNamespace(host_root=home, boot_id_file=home / "none")
    found, names = scan(the_machine(flags, paths, fake=True), lambda: True), DeviceNames(SafeDir(home))
    health = HealthSnapshot(found, Overrides(), {each.gpu.uuid: HEALTHY for each in found.gpus})
    return build_snapshot(Facts(health), names, {})


def slices(snapshot, *, beside, shares=None):
    def has(feature):
        return beside or feature != Feature.COUNTERS_BESIDE_DEVICES

    _monitors, *rest = SliceBuilder(snapshot, Sharing(True, shares), Taints(DRIVER, False), has).offer().contents
    return rest


def named(content, part):
    return [device["name"] for device in content.get("devices", []) if part in device["name"]]


@pytest.mark.parametrize(("model", "static"), [("h100", ()), ("a100-40", ["1g.5gb"]), ("rtx-pro-6000", ["1g.24gb+me"])])
def test_the_essential_counters_allow_exactly_what_all_of_them_do(tmp_path, model, static):
    def allowed(counters, left, chosen=()):
        yield chosen
        for name, needs in counters.needs.items():
            if (not chosen or name > chosen[-1]) and all(count <= left[key] for key, count in needs.items()):
                yield from allowed(counters, {key: n - needs.get(key, 0) for key, n in left.items()}, (*chosen, name))

    devices = snapshot_of(tmp_path, model, 1, static).catalog.by_gpu["gpu-0"]
    full = counters_of(devices)
    few = essential(full, devices)
    assert set(allowed(few, few.totals)) == set(allowed(full, full.totals))
    assert len(few.totals) <= 8 < len(full.totals)


def test_before_1_35_four_gpus_share_a_slice_and_one_with_instances_comes_first(tmp_path):
    snapshot = snapshot_of(tmp_path, "h100", 8)
    first, second = slices(snapshot, beside=True)
    assert named(first, "-19-") == [f"gpu-{n}-mig-1g10gb-19-{start}" for n in range(4) for start in range(6, -1, -1)]
    assert [device["name"] for device in second["devices"][:4]] == ["gpu-7", "gpu-6", "gpu-5", "gpu-4"]
    in_use = {snapshot.gpus[2].uuid: Changes(True, (OurInstance("gpu-2-mig-1g10gb-19-6", 19, 6, (1, 0)),))}
    reordered, same = slices(replace(snapshot, changes=in_use), beside=True)
    assert (gpu_of(named(reordered, "-19-")[0]), same) == ("gpu-2", second)
    assert len(slices(snapshot, beside=True, shares=2)) == 8


@pytest.mark.parametrize("count", [8, 16])
def test_from_1_35_a_profile_is_in_as_few_slices_as_hold_it(tmp_path, count):
    snapshot = snapshot_of(tmp_path, "h100", count)
    contents = slices(snapshot, beside=False)
    for profile in snapshot.scan.gpus[0].gpu.mig_profiles:
        holders = [[n for n in named(content, "-mig-") if n.split("-")[-2] == str(profile.id)] for content in contents]
        assert len(list(filter(None, holders))) == -(-count * len(profile.starts) // 64)
        order = [gpu for gpu, _ in itertools.groupby(map(gpu_of, itertools.chain(*holders)))]
        assert order == [f"gpu-{n}" for n in range(count)]
    assert max(len(content.get("devices", [])) for content in contents) <= 64
    assert [len(content["sharedCounters"]) for content in contents if "devices" not in content] == [8] * (count // 8)


def test_slices_are_built_anew_only_for_a_change_that_can_alter_them(tmp_path):
    snapshot, cache, sharing = snapshot_of(tmp_path, "h100", 2), OfferCache(Taints(DRIVER, False)), Sharing(True)

    def offer(instances, has=lambda _: True):
        made = tuple(OurInstance(f"gpu-1-mig-1g10gb-19-{start}", 19, start) for start in range(instances))
        return cache.offer(replace(snapshot, changes={snapshot.gpus[1].uuid: Changes(True, made)}), sharing, has)

    none, one = offer(0), offer(1)
    assert none.pool != one.pool
    assert offer(2) is one
    assert offer(2, lambda feature: feature != Feature.COUNTERS).missing_features == {Feature.COUNTERS}
