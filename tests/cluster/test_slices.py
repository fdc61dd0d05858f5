"""Every fake model's slices, in every mode, are stored whole by the real server and fit a later version's schema."""

import itertools
import json
from functools import partial
from types import SimpleNamespace

import kubernetes_validate
import pytest

from draplugin.cli.common.host import the_machine
from draplugin.cluster.features import Feature, optional_fields
from draplugin.driver.devices import DeviceNames, Sharing
from draplugin.driver.publish.padding import padded
from draplugin.driver.publish.slices import SliceBuilder
from draplugin.driver.snapshot import Facts, build_snapshot
from draplugin.driver.taints import Taints
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.fake.models import MODELS
from draplugin.gpu.scanner import scan
from draplugin.health.history import HEALTHY
from draplugin.health.model import unhealthy
from draplugin.health.monitor import HealthSnapshot
from draplugin.health.overrides import Overrides
from draplugin.paths import NodePaths
from draplugin.storage.safe_dir import SafeDir
from tests.cluster.oracle.fleet import has_feature

pytestmark = pytest.mark.gates(since=34)
DRIVER = "gpu.nvidia.com"


def board_of(model, home):
    """Two whole GPUs, one of them failed and cordoned, and a GPU with an admin's instance of each profile."""
    paths, profiles = NodePaths(home, home, DRIVER), MODELS[model].mig_profiles
    plug_in(hardware := FakeHardware(paths.fake_hardware), "node", 2 + len(profiles), model, "boot")
    _, failed, *partitioned = hardware.read().gpus
    for gpu, profile in zip(partitioned, profiles, strict=True):
        faults.partition(hardware, gpu.uuid, [profile.name])
    flags = SimpleNamespace(host_root=home, boot_id_file=home / "none")
    found, names = scan(the_machine(flags, paths, fake=True), lambda: True), DeviceNames(SafeDir(home))
    verdicts = {each.gpu.uuid: HEALTHY for each in found.gpus} | {failed.uuid: unhealthy("xid-79", "lost", "reboot")}
    health = HealthSnapshot(found, Overrides(cordons={failed.uuid: ""}), verdicts)
    return build_snapshot(Facts(health), names, {})


def slices(snapshot, has):
    for mode in itertools.product((False, True), (None, 4, "memory", "unlimited")):
        for content in padded(
            SliceBuilder(snapshot, Sharing(*mode), Taints(DRIVER, evict=True), has).offer(), has
        ).contents:
            pool = {"name": "node", "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": DRIVER, "nodeName": "node", "pool": pool} | content
            yield {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "a"}, "spec": spec}


def test_each_models_slices(cluster, tmp_path):
    for model in MODELS:
        (home := tmp_path / model).mkdir()
        snapshot = board_of(model, home)
        assert len(snapshot.gpus) == 2 + len(MODELS[model].mig_profiles)
        for sent in slices(snapshot, partial(has_feature, cluster)):
            path = f"/apis/{cluster.resource_api}/resourceslices?dryRun=All&fieldValidation=Strict"
            assert optional_fields(json.loads(cluster.request("POST", path, sent))["spec"]) == optional_fields(
                sent["spec"]
            )
        # From 1.35 the counters are in slices of their own. One slice of each shape is enough for a schema.
        later = slices(snapshot, lambda feature: feature != Feature.COUNTERS_BESIDE_DEVICES)
        shapes = {frozenset(field for _, field in optional_fields(each["spec"])): each for each in later}
        for each in shapes.values():
            assert kubernetes_validate.validate(each, "1.37", strict=True) == "1.37"
