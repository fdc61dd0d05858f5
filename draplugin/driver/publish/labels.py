"""Gives the Node the labels of GPU Feature Discovery (GFD), with its values, while GFD itself does not run there."""

import logging
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING

from draplugin.cluster.api import ApiError
from draplugin.driver.devices import Catalog, Device
from draplugin.gpu.host_files.root import Root, text_of
from draplugin.gpu.model import Gpu
from draplugin.gpu.scanner import Scan
from draplugin.logs import ChangeLogger
from draplugin.loops import UNTIL_WOKEN
from draplugin.plugin.node_labels import label_patch
from draplugin.timing import Backoff, Deadline

if TYPE_CHECKING:  # `draplugin switch` imports this module, and needs no driver.
    from draplugin.driver.observer import NodeObserver
    from draplugin.driver.state import NodeState

log = logging.getLogger(__name__)

# The chart's admission policy has the same pattern.
KEYS = (
    "nvidia[.]com/("
    "(gpu|mig-[0-9][a-z0-9.-]*)[.](product|count|memory|replicas|sharing-strategy|multiprocessors|slices[.](gi|ci)|"
    "engines[.](copy|decoder|encoder|jpeg|ofa))|"
    "gpu[.](family|machine|mode|clique|compute[.](major|minor))|"
    "cuda[.](driver[.](major|minor|rev)|runtime[.](major|minor)|"
    "driver-version[.](major|minor|revision|full)|runtime-version[.](major|minor|full))|"
    "mig[.](capable|strategy)|mps[.]capable|vgpu[.]present|gfd[.]timestamp)"
)
_TIMESTAMP = "nvidia.com/gfd.timestamp"
_FAMILIES = {1: "tesla", 2: "fermi", 3: "kepler", 5: "maxwell", 6: "pascal", 7: "volta", 8: "ampere", 9: "hopper"}
_FAMILIES |= {10: "blackwell", 12: "blackwell", 13: "rubin"}
_LATE_FAMILIES = {(7, 5): "turing", (8, 9): "ada-lovelace"}
_MODES = {"0x0300": "graphics", "0x0302": "compute"}
_ENGINES = {"copy": "copyEngines", "decoder": "decoders", "encoder": "encoders", "jpeg": "jpegEngines"}
_ENGINES |= {"ofa": "ofaEngines"}

_Labels = dict[str, object]


def is_written(key: str) -> bool:
    """Whether `nodeLabels.enabled` gives this label to a node that it applies to."""
    return re.fullmatch(KEYS, key) is not None


class NodeLabeller:
    def __init__(self, state: "NodeState", observer: "NodeObserver") -> None:
        self._context = context = state.context
        self._observer = observer
        # Fake GPUs must not attract the pods that are meant for the release's real ones.
        self._strategy = None if context.is_fake_beside_real else context.labels.mig_strategy
        self._latest: tuple[Scan, dict[str, str]] | None = None
        # Writes that follow each other come ever more slowly, in case some other program keeps undoing them.
        self._backoff, self._pause = Backoff(300, first=1), Deadline(0)
        self._state_log = ChangeLogger(log)

    def step(self) -> float:
        cache, driver_name = self._context.cache, self._context.settings.paths.driver_name
        if (node := cache.node) is None or self._pause.remaining():
            return self._pause.remaining() or UNTIL_WOKEN
        wanted = self._wanted(node["metadata"].get("labels") or {}) if self._strategy else {}
        if wanted is None or not (patch := label_patch(node["metadata"], driver_name, wanted)):
            self._backoff.reset()
            return UNTIL_WOKEN
        try:
            cache.api.request("PATCH", f"/api/v1/nodes/{node['metadata']['name']}", patch)
            log.info("%s the node's GPU labels", "wrote" if wanted else "removed")
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                self._state_log.say(f"cannot change the node's GPU labels: {error}")
        self._pause = Deadline(self._backoff.next())
        return self._pause.remaining()

    def _wanted(self, present: Mapping[str, str]) -> dict[str, str] | None:
        """None to leave them as they are: they are GFD's business, or NVML does not tell them at the moment."""
        cache, snapshot = self._context.cache, self._observer.snapshot()
        if not cache.knows_all_pods or any(pod.is_feature_discovery and not pod.has_ended for pod in cache.pods):
            return None
        if snapshot is None or not any(usable.gpu.product for usable in snapshot.scan.gpus):
            return None
        if self._latest is None or self._latest[0] is not snapshot.scan:
            labels = _of_node(snapshot.scan, self._context.machine.host) | self._of_devices(snapshot.catalog)
            self._latest = snapshot.scan, {f"nvidia.com/{key}": _valid(value) for key, value in labels.items()}
        return self._latest[1] | {_TIMESTAMP: present.get(_TIMESTAMP) or str(int(time.time()))}

    def _of_devices(self, catalog: Catalog) -> _Labels:
        gpus = [usable.gpu for usable in catalog.gpus.values() if usable.gpu.product]
        whole, counts = [gpu for gpu in gpus if not gpu.mig.enabled], Counter(gpu.product for gpu in gpus)
        # Of several models GFD takes any, and prefers one that is not in MIG mode.
        gpu = max(whole or gpus, key=lambda gpu: counts[gpu.product])
        labels = self._of_resource("gpu", gpu.product, counts[gpu.product], is_offered=bool(whole)) | _of_model(gpu)
        labels |= {"mig.strategy": self._strategy, "mps.capable": self._sharing()[1] == "mps"}
        profiles: dict[str, list[Device]] = {}
        for device in (device for device in catalog.devices.values() if device.static):
            profiles.setdefault(str(device.profile_name).replace("+", "."), []).append(device)
        if self._strategy == "mixed":
            for profile, devices in profiles.items():
                labels |= self._of_instances(f"mig-{profile}", profile, devices)
        elif not whole and len(profiles) == 1 and all(gpu.mig.instances for gpu in gpus):
            labels |= self._of_instances("gpu", *profiles.popitem())
        elif in_mig_mode := next((gpu for gpu in gpus if gpu.mig.enabled), None):
            labels |= self._of_resource("gpu", f"{in_mig_mode.product} MIG INVALID", 0, is_offered=False)
            labels |= {"gpu.memory": 0, "gpu.sharing-strategy": ""}
        return labels

    def _of_instances(self, resource: str, name: str, devices: Sequence[Device]) -> _Labels:
        first = devices[0]
        assert first.profile
        assert first.static
        capacities, compute = first.profile.capacities, first.static[1]
        facts = {"memory": capacities["memory"] >> 20, "multiprocessors": compute.multiprocessors}
        facts |= {"slices.gi": first.profile.compute_slices, "slices.ci": compute.compute_slices}
        facts |= {f"engines.{engine}": capacities[capacity] for engine, capacity in _ENGINES.items()}
        labels = self._of_resource(resource, f"{first.usable.gpu.product} MIG {name}", len(devices))
        return labels | {f"{resource}.{key}": value for key, value in facts.items()}

    def _of_resource(self, resource: str, product: str, count: int, *, is_offered: bool = True) -> _Labels:
        replicas, strategy = self._sharing() if is_offered else (0, "none")
        suffix = " SHARED" if replicas > 1 and not self._context.labels.shares_are_renamed else ""
        facts = {"product": product + suffix, "count": count, "replicas": replicas, "sharing-strategy": strategy}
        return {f"{resource}.{key}": value for key, value in facts.items()}

    def _sharing(self) -> tuple[int, str]:
        """A count of shares is what the device plugin calls replicas."""
        if isinstance(shares := self._context.sharing.shares, int) and shares > 1:
            return shares, "mps" if self._context.mps.enabled else "time-slicing"
        return 1, "none"


def _of_model(gpu: Gpu) -> _Labels:
    labels: _Labels = {"gpu.memory": gpu.memory_bytes >> 20} if gpu.memory_bytes and not gpu.has_no_memory else {}
    if gpu.compute_capability:
        major, minor = map(int, gpu.compute_capability.split("."))
        family = _LATE_FAMILIES.get((major, minor)) or _FAMILIES.get(major, "undefined")
        labels |= {"gpu.compute.major": major, "gpu.compute.minor": minor, "gpu.family": family}
    return labels


def _of_node(scan: Scan, host: Root) -> _Labels:
    gpus = [usable.gpu for usable in scan.gpus]
    classes = (text_of(host.local(f"/sys/bus/pci/devices/{gpu.pci_bus_id}/class")) for gpu in gpus)
    modes = {_MODES.get(pci_class[:6], "unknown") for pci_class in classes}
    labels: _Labels = {
        "gpu.machine": text_of(host.local("/sys/class/dmi/id/product_name"), "unknown"),
        "gpu.mode": modes.pop() if len(modes) == 1 else "unknown",
        "mig.capable": any(gpu.mig_profiles or gpu.mig.enabled for gpu in gpus),
        "vgpu.present": any(gpu.is_vgpu for gpu in gpus),
    }
    if len(cliques := {gpu.clique for gpu in gpus if gpu.clique}) == 1:
        labels["gpu.clique"] = cliques.pop()
    for name, version in (("driver", scan.driver_version), ("runtime", scan.cuda_version)):
        major, minor, revision, *_ = *version.split("."), "", ""
        labels[f"cuda.{name}-version.full"] = version
        for prefix in (f"cuda.{name}", f"cuda.{name}-version"):
            labels |= {f"{prefix}.major": major, f"{prefix}.minor": minor}
        if name == "driver":
            labels |= {"cuda.driver.rev": revision, "cuda.driver-version.revision": revision}
    return labels


def _valid(value: object) -> str:
    """As GFD spells it. It is also cut to what a label may have, since one bad value would cost all the others."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split())[:63].strip("-_.")
