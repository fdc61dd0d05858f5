"""The little that the driver keeps of each pod on its node, and how it evicts one."""

import posixpath
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from draplugin.cluster.api import Api, unless_gone
from draplugin.cluster.types import JsonObject

_ALWAYS_READ_ONLY = {"configMap", "secret", "projected", "downwardAPI", "image"}
# Every pod has this one, and nothing of ours goes there.
_TOKEN = "/run/secrets/kubernetes.io/serviceaccount"
# The name of its pod or image. AMD's image is called k8s-device-plugin too.
_NVIDIAS_PLUGIN = re.compile(r"nvidia-(gpu-)?device-plugin|nvidia/k8s-device-plugin")
_FEATURE_DISCOVERY = "gpu-feature-discovery"


@dataclass(frozen=True)
class ReadOnlyMounts:
    """The runtime cannot mount a file into a read-only volume, and fails the container if asked to."""

    # Each as its namespace and name.
    claims: frozenset[tuple[str, str]]
    # In those of its containers that may have a device.
    paths: frozenset[str]

    @classmethod
    def of(cls, pod: JsonObject) -> Self:
        spec, status = pod["spec"], pod.get("status") or {}
        references = [
            *(spec.get("resourceClaims") or []),
            *(status.get("resourceClaimStatuses") or []),
            status.get("extendedResourceClaimStatus") or {},
        ]
        names = filter(None, (reference.get("resourceClaimName") for reference in references))
        volumes = {volume["name"] for volume in spec.get("volumes") or [] if _is_read_only(volume)}
        paths = {
            _resolved(mount["mountPath"])
            for container in (*(spec.get("initContainers") or []), *(spec.get("containers") or []))
            if _may_have_a_device(container.get("resources") or {})
            for mount in container.get("volumeMounts") or []
            if mount.get("readOnly") or mount["name"] in volumes
        }
        return cls(frozenset((pod["metadata"]["namespace"], name) for name in names), frozenset(paths - {_TOKEN}))

    def covers(self, path: str) -> bool:
        directories = tuple(f"{directory.rstrip('/')}/" for directory in self.paths)
        return path.startswith(directories) or _resolved(path).startswith(directories)


@dataclass(frozen=True, order=True)
class PodName:
    namespace: str
    name: str
    uid: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"

    def evict(self, api: Api) -> None:
        """Raises an ApiError with the status 429 while its PodDisruptionBudget does not allow that."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": self.name, "namespace": self.namespace},
            "deleteOptions": {"preconditions": {"uid": self.uid}},
        }
        with unless_gone():
            api.request("POST", f"{self.path}/eviction", eviction)


@dataclass(frozen=True)
class NodePod:
    uid: str
    # Both are empty for a pod that only the kubelet knows.
    namespace: str = ""
    name: str = ""
    # What the kubelet calls it, which for a static pod is not its mirror's UID.
    kubelet_uid: str = ""
    # On the wall clock.
    started_at: float | None = None
    has_ended: bool = False
    is_nvidias_device_plugin: bool = False
    is_feature_discovery: bool = False
    is_terminating: bool = False
    is_unready: bool = False
    # Of its controller; empty if it has none.
    owner_uid: str = ""
    # The same for each run of one program, as in "team/train".
    workload: str = ""
    # Whether it is meant to run for good, and its controller makes another when it is deleted.
    is_replaced: bool = False
    # The keys of its nodeSelector.
    selects_on: frozenset[str] = frozenset()
    read_only: ReadOnlyMounts = ReadOnlyMounts(frozenset(), frozenset())

    @classmethod
    def of(cls, pod: JsonObject) -> Self:
        metadata, status = pod["metadata"], pod.get("status") or {}
        owner: JsonObject = next((ref for ref in metadata.get("ownerReferences") or [] if ref.get("controller")), {})
        owner_uid = owner.get("uid", "")
        return cls(
            uid=metadata["uid"],
            namespace=metadata["namespace"],
            name=metadata["name"],
            kubelet_uid=(metadata.get("annotations") or {}).get("kubernetes.io/config.mirror", metadata["uid"]),
            started_at=datetime.fromisoformat(status["startTime"]).timestamp() if status.get("startTime") else None,
            has_ended=status.get("phase") in ("Succeeded", "Failed"),
            is_nvidias_device_plugin=_is_nvidias_device_plugin(pod),
            is_feature_discovery=_is_feature_discovery(pod),
            is_terminating="deletionTimestamp" in metadata,
            is_unready=any(c["type"] == "Ready" and c["status"] == "False" for c in status.get("conditions") or []),
            owner_uid=owner_uid,
            workload=_workload(metadata, owner),
            is_replaced=bool(owner_uid) and pod["spec"].get("restartPolicy", "Always") == "Always",
            selects_on=frozenset(pod["spec"].get("nodeSelector") or ()),
            read_only=ReadOnlyMounts.of(pod),
        )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


def _workload(metadata: JsonObject, owner: JsonObject) -> str:
    """A Deployment adds a hash to the name of each ReplicaSet, and a CronJob the minute to that of each Job."""
    name = owner.get("name") or metadata.get("generateName") or metadata["name"]
    name = name.removesuffix((metadata.get("labels") or {}).get("pod-template-hash", ""))
    return f"{metadata['namespace']}/{re.sub(r'-[0-9]{8}$', '', name).rstrip('-')}"


def _is_nvidias_device_plugin(pod: JsonObject) -> bool:
    """GPU Feature Discovery and the MPS daemon have the same image, and do not mount the kubelet's directory."""
    names = [
        pod["metadata"]["name"],
        *(container.get("image", "") for container in pod["spec"].get("containers") or []),
    ]
    mounts = ((volume.get("hostPath") or {}).get("path", "") for volume in pod["spec"].get("volumes") or [])
    return any(map(_NVIDIAS_PLUGIN.search, names)) and any(
        path.rstrip("/").endswith("/device-plugins") for path in mounts
    )


def _is_feature_discovery(pod: JsonObject) -> bool:
    """NVIDIA's charts and GPU Operator all name its container so. Its pod's name may be cut short."""
    return any(
        _FEATURE_DISCOVERY in word
        for container in pod["spec"].get("containers") or []
        for word in (container.get("name", ""), container.get("image", ""), *(container.get("command") or [])[:1])
    )


def _is_read_only(volume: JsonObject) -> bool:
    sources = (source for source in volume.values() if isinstance(source, dict))
    return not _ALWAYS_READ_ONLY.isdisjoint(volume) or any(source.get("readOnly") for source in sources)


def _may_have_a_device(resources: JsonObject) -> bool:
    return bool(resources.get("claims")) or any("/" in name for name in resources.get("limits") or {})


def _resolved(path: str) -> str:
    """In nearly every image, /var/run is a link to /run."""
    return re.sub(r"^/var/run(?=/|$)", "/run", posixpath.normpath(f"/{path.lstrip('/')}"))
