"""Writes that only inform: Events, a condition on the Node, and conditions on a claim's devices."""

import hashlib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

from draplugin.claims.model import Claim
from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.claims import consumers_of, results_of
from draplugin.cluster.pods import NodePod, PodName
from draplugin.cluster.types import (
    AllocationResult,
    Condition,
    DeviceIdentity,
    DeviceStatus,
    Node,
    ObjectReference,
    ResourceClaim,
)
from draplugin.kubelet.wire import claim_status_pb2 as wire

_MAX_MESSAGE = 1024
_MAGIC = b"k8s\0"


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    is_warning: bool
    # When it first happened. This is part of its name, so that a retry does not make a second Event.
    at: float


@dataclass(frozen=True)
class EventRecorder:
    api: Api
    driver_name: str
    node_name: str

    def event(self, about: ObjectReference, event: Event) -> None:
        """`about` is a reference to the object."""
        digest = hashlib.sha256(f"{about['uid']}{event}".encode()).hexdigest()[:16]
        body = {
            "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{digest}"},
            "involvedObject": {"apiVersion": "v1"} | about,
            "reason": event.reason,
            "message": event.message[:_MAX_MESSAGE],
            "type": "Warning" if event.is_warning else "Normal",
            "source": {"component": self.driver_name, "host": self.node_name},
            "count": 1,
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
        }
        try:
            self.api.request("POST", f"/api/v1/namespaces/{about.get('namespace', 'default')}/events", body)
        except ApiError as error:
            # It is there already, or its namespace is on the way out.
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND) and "being terminated" not in str(error):
                raise

    def node_event(self, event: Event) -> None:
        # The kubelet, too, puts the name in place of the UID, and `kubectl describe node` looks for that.
        self.event({"kind": "Node", "name": self.node_name, "uid": self.node_name}, event)

    def pod_event(self, pod: NodePod | PodName, event: Event) -> None:
        self.event({"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}, event)

    def pod_events(self, claim: Claim, event: Event) -> None:
        for pod in consumers_of(self._claim(claim) or {}):
            self.event({"kind": "Pod", "namespace": claim.namespace, "name": pod["name"], "uid": pod["uid"]}, event)

    def node_condition(self, node: Node, wanted: Condition) -> None:
        conditions = (node.get("status") or {}).get("conditions") or []
        if (updated := _with_condition(conditions, wanted)) != conditions:
            body = {"status": {"conditions": [updated[-1] | {"lastHeartbeatTime": timestamp()}]}}
            self.api.request("PATCH", f"/api/v1/nodes/{self.node_name}/status", body)

    def remove_node_condition(self, node: Node, kind: str, reasons: Container[str | None]) -> None:
        conditions = (node.get("status") or {}).get("conditions") or []
        if any(each["type"] == kind and each.get("reason") in reasons for each in conditions):
            body = {"status": {"conditions": [{"type": kind, "$patch": "delete"}]}}
            try:
                self.api.request("PATCH", f"/api/v1/nodes/{self.node_name}/status", body)
            except ApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:  # With no admission policy, the chart gives no such right.
                    raise

    def claim_conditions(self, claim: Claim, wanted: Mapping[str, Condition]) -> None:
        """Set one condition on each of these devices, by name. Whatever others wrote there stays."""
        found = self._claim(claim) or {}
        before = (found.get("status") or {}).get("devices") or []
        entries = {_key(entry): entry for entry in before}
        for result in filter(self._is_ours, results_of(found)):
            if condition := wanted.get(result["device"]):
                entry = entries.get(_key(result)) or _empty_status(result)
                entries[_key(result)] = entry | {
                    "conditions": _with_condition(entry.get("conditions") or [], condition)
                }
        if (after := list(entries.values())) != before:
            self._write_devices(claim, found["metadata"]["resourceVersion"], after, wanted)

    def _is_ours(self, device: DeviceIdentity) -> bool:
        return (device["driver"], device["pool"]) == (self.driver_name, self.node_name)

    def _write_devices(
        self, claim: Claim, version: str, devices: list[DeviceStatus], wanted: Mapping[str, Condition]
    ) -> None:
        patch = {"metadata": {"resourceVersion": version}, "status": {"devices": devices}}
        try:
            self.api.request("PATCH", f"{self._path(claim)}/status", patch)
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            ours = [each for each in devices if self._is_ours(each) and each["device"] in wanted]
            _set_by_protobuf(self.api, self._path(claim), ours, next(iter(wanted.values()))["type"])

    def _path(self, claim: Claim) -> str:
        claim.check()
        return f"/apis/{self.api.resource_api()}/namespaces/{claim.namespace}/resourceclaims/{claim.name}"

    def _claim(self, claim: Claim) -> ResourceClaim | None:
        found: ResourceClaim | None = self.api.find(self._path(claim))
        return found if found and found["metadata"]["uid"] == claim.uid else None


def _key(device: DeviceIdentity) -> tuple[str | None, ...]:
    return device["driver"], device["pool"], device["device"], device.get("shareID")


def _empty_status(result: AllocationResult) -> DeviceStatus:
    status = DeviceStatus(driver=result["driver"], pool=result["pool"], device=result["device"])
    return status | {"shareID": result["shareID"]} if "shareID" in result else status


def _with_condition(conditions: list[Condition], wanted: Condition) -> list[Condition]:
    """The same list if it already says so; otherwise the new condition comes last."""
    wanted = wanted | {"message": wanted["message"][:_MAX_MESSAGE]}
    old = next((each for each in conditions if each["type"] == wanted["type"]), Condition())
    if wanted.items() <= old.items():
        return conditions
    since = old["lastTransitionTime"] if old.get("status") == wanted["status"] else timestamp()
    return [*(each for each in conditions if each is not old), wanted | {"lastTransitionTime": since}]


def _set_by_protobuf(api: Api, claim_path: str, devices: list[DeviceStatus], condition_type: str) -> None:
    """For a claim whose status the server will not update through JSON. Of `devices`, only this condition is written.

    A claim's allocation must stay the same byte for byte, opaque parameters included. The server keeps those as their
    author spelled them, and drops their spaces and reorders their keys whenever it goes through JSON, even for a patch.
    """
    envelope = wire.Envelope.FromString(api.protobuf("GET", claim_path).removeprefix(_MAGIC))
    stored = envelope.claim.status.devices
    for device in devices:
        key = {"driver": device["driver"], "pool": device["pool"], "device": device["device"]}
        key |= {"share_id": device["shareID"]} if "shareID" in device else {}
        matching = (each for each in stored if all(getattr(each, name) == value for name, value in key.items()))
        entry = next(matching, None) or stored.add(**key)
        others = [each for each in entry.conditions if each.type != condition_type]
        ours = [_encoded(each) for each in device["conditions"] if each["type"] == condition_type]
        del entry.conditions[:]
        entry.conditions.extend([*others, *ours])
    api.protobuf("PUT", f"{claim_path}/status", _MAGIC + envelope.SerializeToString())


def _encoded(condition: Condition) -> wire.Condition:
    since = wire.Time(seconds=int(datetime.fromisoformat(condition["lastTransitionTime"]).timestamp()))
    return wire.Condition(
        type=condition["type"],
        status=condition["status"],
        reason=condition["reason"],
        message=condition["message"],
        last_transition_time=since,
    )
