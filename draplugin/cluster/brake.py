"""What nodes, the retirer and the operator tell each other about the fleet's brake.

A node with a failed GPU asks in a Lease of its own, and the retirer answers there. The brake's state is in a ConfigMap,
which no node may read or write.
"""

from dataclasses import dataclass, field
from typing import Self, TypeVar

import msgspec

from draplugin.cluster.pods import PodName
from draplugin.cluster.types import JsonObject

# On the ConfigMap and the Leases, with the brake's name as its value.
LABEL = "draplugin/brake"
REQUEST, GRANTED = "draplugin/request", "draplugin/granted"
# In the ConfigMap. The operator releases the brake by giving the second any new value.
STATE, RELEASE = "state", "release"
_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class BrakeName:
    namespace: str
    name: str

    @property
    def config_maps(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/configmaps"

    @property
    def leases(self) -> str:
        return f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases"

    @property
    def of_its_leases(self) -> dict[str, str]:
        return {"labelSelector": f"{LABEL}={self.name}"}

    def lease_name(self, node: str) -> str:
        return f"{self.name}-{node}"


@dataclass(frozen=True)
class Request:
    # How many the node has.
    gpus: int = 0
    # UUIDs.
    failed: tuple[str, ...] = ()
    # No policy can confine the right to evict to one node's pods, so the retirer has it, and not the nodes.
    evict: tuple[PodName, ...] = ()
    # Those of `failed` that were granted in an earlier Lease, which has gone with its driver's pod.
    granted_before: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeLease:
    node: str
    request: Request
    granted: frozenset[str]

    @classmethod
    def of(cls, brake: BrakeName, lease: JsonObject) -> Self:
        name, annotations = lease["metadata"]["name"], lease["metadata"].get("annotations") or {}
        request = _decoded(annotations.get(REQUEST), Request, Request())
        granted = _decoded(annotations.get(GRANTED), frozenset[str], frozenset())
        return cls(name.removeprefix(brake.lease_name("")), request, granted)

    @property
    def waiting(self) -> list[str]:
        return [uuid for uuid in self.request.failed if uuid not in self.granted]


@dataclass(frozen=True)
class BrakeState:
    # Why; empty if it is not.
    engaged: str = ""
    # By a digest of node and UUID: when each failure was let through, and how many GPUs its node has.
    recent: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The value of RELEASE that has been acted on.
    released: str = ""

    @classmethod
    def of(cls, config_map: JsonObject) -> "BrakeState":
        stored = (config_map.get("data") or {}).get(STATE, "{}")
        return _decoded(stored, BrakeState, BrakeState("its state cannot be read"))


def _decoded(text: str | None, kind: type[_Kind], otherwise: _Kind) -> _Kind:
    try:
        return msgspec.json.decode(text or "", type=kind)
    except (msgspec.DecodeError, RecursionError):
        return otherwise
