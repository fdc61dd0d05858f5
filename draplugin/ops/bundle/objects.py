"""Turns the cluster's objects into a bundle's files, with only the fields that are allowed. All of it is pure."""

import platform
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from draplugin import __version__
from draplugin.cluster.types import ApiObject, JsonObject
from draplugin.ops.bundle import allowed
from draplugin.ops.bundle.allowed import Rule, select, strings_in
from draplugin.ops.bundle.archive import File
from draplugin.ops.bundle.cluster import ClusterObjects
from draplugin.ops.bundle.scrub import Scrubber, pods_secrets
from draplugin.ops.doctor.releases import flag_of, installed_releases
from draplugin.ops.view.objects import node_info


def object_files(cluster: ClusterObjects, scrub: Scrubber) -> Iterator[File]:
    yield File.of_json(("versions.json",), _versions(cluster))
    yield File.of_json(("releases.json",), _releases(cluster))
    kinds: dict[str, tuple[Sequence[ApiObject], Rule]] = {
        "nodes": (cluster.nodes, allowed.node(scrub)),
        "daemonsets": (cluster.daemonsets, allowed.daemonset(scrub)),
        "pods": (cluster.our_pods, allowed.our_pod(scrub)),
        "workloads": (cluster.workloads, allowed.workload()),
        "deviceclasses": (cluster.classes, allowed.device_class(cluster.our_drivers)),
        "resourceslices": (cluster.slices, allowed.SLICE),
        "resourceclaims": (cluster.claims, allowed.claim(cluster.our_drivers, scrub)),
        "events": (cluster.events, allowed.event(scrub)),
    }
    for name, (objects, rule) in kinds.items():
        # An empty list would say that there are none.
        if objects or cluster.knows("pods" if name == "workloads" else name):
            yield File.of_json(("cluster", f"{name}.json"), [select(found, rule) for found in objects])


def secrets_of_our_pods(cluster: ClusterObjects) -> set[str]:
    """Values that our logs might quote. One that is a name or a setting here, too, is no secret."""
    secrets = {secret for pod in cluster.pods_and_templates for secret in pods_secrets(pod)}
    return secrets - {*strings_in(_releases(cluster)), *cluster.node_names}


def secrets_of_claims(cluster: ClusterObjects) -> set[str]:
    """The opaque parameters that are left out. A driver that refuses one may quote it in an Event."""
    secrets: set[str] = set()
    for objects, rule in (
        (cluster.claims, allowed.claim(cluster.our_drivers, str)),
        (cluster.classes, allowed.device_class(cluster.our_drivers)),
    ):
        for each in objects:
            secrets |= set(_parameters_in(each)) - set(strings_in(select(each, rule)))
    return secrets


def _parameters_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from strings_in(each) if key == "parameters" else _parameters_in(each)
    elif isinstance(value, list):
        for each in value:
            yield from _parameters_in(each)


def _releases(cluster: ClusterObjects) -> list[JsonObject]:
    return [
        {
            **release.identity,
            "components": list(release.daemonsets),
            "settings": {flag_of(name): value for name in allowed.SETTINGS if (value := release.setting(name))},
        }
        for release in installed_releases(cluster.daemonsets)
    ]


def _versions(cluster: ClusterObjects) -> JsonObject:
    def on_nodes(field: str) -> dict[str, int]:
        return _counted(node_info(node, field) for node in cluster.nodes)

    devices = (device for device in cluster.devices.values() if device.driver in cluster.our_drivers)
    attributes = ((device.published or {}).get("attributes") or {} for device in devices)
    return {
        "draplugin": __version__,
        "python": platform.python_version(),
        "kubernetes": cluster.git_version,
        "resource_api": cluster.resource_api,
        "pods_by_image": _counted(pod["spec"]["containers"][0].get("image", "") for pod in cluster.our_pods),
        "nodes_by_kubelet": on_nodes("kubeletVersion"),
        "nodes_by_runtime": on_nodes("containerRuntimeVersion"),
        "nodes_by_kernel": on_nodes("kernelVersion"),
        "nodes_by_os": on_nodes("osImage"),
        "devices_by_nvidia_driver": _counted(table.get("driverVersion", {}).get("version", "") for table in attributes),
    }


def _counted(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(filter(None, values)).most_common())
