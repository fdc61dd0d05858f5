"""Writes that only inform: Events, a condition on the Node, and conditions on a claim's devices."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

from draplugin.claims.model import Claim
from draplugin.cluster.api import Api, ApiError, Object
from draplugin.cluster.claim_status import set_conditions

_MAX_MESSAGE = 1024


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class News:
    reason: str
    message: str
    is_warning: bool
    # When it was first due, which makes a retry the same Event.
    at: float


@dataclass(frozen=True)
class Notices:
    api: Api
    driver_name: str
    node_name: str

    def event(self, about: Object, news: News) -> None:
        """`about` is a reference to the object."""
        digest = hashlib.sha256(f"{about['uid']}{news}".encode()).hexdigest()[:16]
        body = {
            "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{digest}"},
            "involvedObject": {"apiVersion": "v1"} | about,
            "reason": news.reason,
            "message": news.message[:_MAX_MESSAGE],
            "type": "Warning" if news.is_warning else "Normal",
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

    def node_event(self, news: News) -> None:
        # The kubelet, too, puts the name in place of the UID, and `kubectl describe node` looks for that.
        self.event({"kind": "Node", "name": self.node_name, "uid": self.node_name}, news)

    def pod_events(self, claim: Claim, news: News) -> None:
        for consumer in ((self._claim(claim) or {}).get("status") or {}).get("reservedFor") or []:
            if consumer["resource"] == "pods":
                pod = {"kind": "Pod", "namespace": claim.namespace, "name": consumer["name"], "uid": consumer["uid"]}
                self.event(pod, news)

    def node_condition(self, node: Object, wanted: Object) -> None:
        conditions = (node.get("status") or {}).get("conditions") or []
        if (updated := _with_condition(conditions, wanted)) != conditions:
            body = {"status": {"conditions": [updated[-1] | {"lastHeartbeatTime": timestamp()}]}}
            self.api.request("PATCH", f"/api/v1/nodes/{self.node_name}/status", body)

    def claim_conditions(self, claim: Claim, wanted: Mapping[str, Object]) -> None:
        """One condition for each device, by name. Whatever others wrote there stays."""
        found = self._claim(claim) or {}
        status = found.get("status") or {}
        before = status.get("devices") or []
        entries = {(entry["driver"], entry["pool"], entry["device"], entry.get("shareID")): entry for entry in before}
        for result in ((status.get("allocation") or {}).get("devices") or {}).get("results") or []:
            key = (result["driver"], result["pool"], result["device"], result.get("shareID"))
            if key[:2] == (self.driver_name, self.node_name) and result["device"] in wanted:
                entry = entries.get(key) or {
                    n: result[n] for n in ("driver", "pool", "device", "shareID") if n in result
                }
                entries[key] = entry | {"conditions": _with_condition(entry.get("conditions") or [], wanted[key[2]])}
        if (after := list(entries.values())) != before:
            self._write_devices(claim, found["metadata"]["resourceVersion"], after, wanted)

    def _write_devices(self, claim: Claim, version: str, devices: list[Object], wanted: Mapping[str, Object]) -> None:
        patch = {"metadata": {"resourceVersion": version}, "status": {"devices": devices}}
        try:
            self.api.request("PATCH", f"{self._path(claim)}/status", patch)
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            here = (self.driver_name, self.node_name)
            ours = [each for each in devices if (each["driver"], each["pool"]) == here and each["device"] in wanted]
            set_conditions(self.api, self._path(claim), ours, next(iter(wanted.values()))["type"])

    def _path(self, claim: Claim) -> str:
        claim.check()
        return f"/apis/{self.api.resource_api()}/namespaces/{claim.namespace}/resourceclaims/{claim.name}"

    def _claim(self, claim: Claim) -> Object | None:
        found = self.api.find(self._path(claim))
        return found if found and found["metadata"]["uid"] == claim.uid else None


def _with_condition(conditions: list[Object], wanted: Object) -> list[Object]:
    """The same list if it already says so; otherwise the new condition comes last."""
    wanted = wanted | {"message": wanted["message"][:_MAX_MESSAGE]}
    old = next((each for each in conditions if each["type"] == wanted["type"]), {})
    if wanted.items() <= old.items():
        return conditions
    since = old["lastTransitionTime"] if old.get("status") == wanted["status"] else timestamp()
    return [*(each for each in conditions if each is not old), wanted | {"lastTransitionTime": since}]
