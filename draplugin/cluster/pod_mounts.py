"""Where a pod has read-only volumes. The runtime cannot mount a file into one, and fails the container if asked to."""

import posixpath
import re
from dataclasses import dataclass
from typing import Self

from draplugin.cluster.types import JsonObject

_ALWAYS_READ_ONLY = {"configMap", "secret", "projected", "downwardAPI", "image"}
# Every pod has this one, and nothing of ours goes there.
_TOKEN = "/run/secrets/kubernetes.io/serviceaccount"


@dataclass(frozen=True)
class ReadOnlyMounts:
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


def _is_read_only(volume: JsonObject) -> bool:
    sources = (source for source in volume.values() if isinstance(source, dict))
    return not _ALWAYS_READ_ONLY.isdisjoint(volume) or any(source.get("readOnly") for source in sources)


def _may_have_a_device(resources: JsonObject) -> bool:
    return bool(resources.get("claims")) or any("/" in name for name in resources.get("limits") or {})


def _resolved(path: str) -> str:
    """In nearly every image, /var/run is a link to /run."""
    return re.sub(r"^/var/run(?=/|$)", "/run", posixpath.normpath(f"/{path.lstrip('/')}"))
