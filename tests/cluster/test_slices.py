"""Every fake model's slices, in every mode, are stored whole by the real server and fit a later release's schema."""

import itertools
import json
from types import SimpleNamespace

import kubernetes_validate
import pytest

from draplugin.claims.folder import Folder
from draplugin.cli.host import the_machine
from draplugin.cluster.features import Feature, optional_fields
from draplugin.driver.board import draw_board
from draplugin.driver.naming import Names
from draplugin.driver.offer import Offering, Sharing
from draplugin.driver.taints import Taints
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware
from draplugin.gpu.fake.install import plug_in
from draplugin.gpu.fake.models import MODELS
from draplugin.gpu.scanner import scan
from draplugin.health.findings import unhealthy
from draplugin.health.history import HEALTHY
from draplugin.health.monitor import Judgement
from draplugin.health.orders import Orders
from draplugin.paths import NodePaths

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
    found, names = scan(the_machine(flags, paths, fake=True), lambda: True), Names(Folder(home))
    verdicts = {each.gpu.uuid: HEALTHY for each in found.gpus} | {failed.uuid: unhealthy("xid-79", "lost")}
    judgement = Judgement(found, Orders(cordons={failed.uuid: ""}), verdicts)
    return draw_board(judgement, names.uuids(found), names.catalog(found), {}, {}, None, None)


def slices(board, has):
    for mode in itertools.product((False, True), (None, 4, "memory", "unlimited")):
        for content in Offering(board, Sharing(*mode), Taints(DRIVER, evict=True), has).offer().contents:
            pool = {"name": "node", "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": DRIVER, "nodeName": "node", "pool": pool} | content
            yield {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "a"}, "spec": spec}


def test_each_models_slices(cluster, tmp_path):
    for model in MODELS:
        (home := tmp_path / model).mkdir()
        board = board_of(model, home)
        assert len(board.gpus) == 2 + len(MODELS[model].mig_profiles)
        for sent in slices(board, lambda _: True):
            path = f"/apis/{cluster.resource_api}/resourceslices?dryRun=All&fieldValidation=Strict"
            assert optional_fields(json.loads(cluster.request("POST", path, sent))["spec"]) == optional_fields(
                sent["spec"]
            )
        # From 1.35 the counters are in slices of their own. One slice of each shape is enough for a schema.
        later = slices(board, lambda feature: feature != Feature.COUNTERS_BESIDE_DEVICES)
        shapes = {frozenset(field for _, field in optional_fields(each["spec"])): each for each in later}
        for each in shapes.values():
            assert kubernetes_validate.validate(each, "1.37", strict=True) == "1.37"
