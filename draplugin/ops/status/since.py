"""Since when something has been as it is, from the times that API objects carry. None where they do not tell."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import cast

from draplugin.cluster.types import JsonObject, Node, Pod, ResourceClaim
from draplugin.health.model import Health
from draplugin.ops.view.components import Component, ComponentState
from draplugin.ops.view.devices import Device, key_of
from draplugin.ops.view.objects import condition, status_of


def earliest(times: Iterable[object]) -> str | None:
    """Whatever is not a time is skipped, since some come from annotations."""
    parsed = [moment for each in times if (moment := _parse(each))]
    return min(parsed).isoformat(timespec="seconds").replace("+00:00", "Z") if parsed else None


def not_ready_since(found: Node | Pod) -> str | None:
    ready = condition(found, "Ready")
    if ready.get("status") == "True":
        return None
    return earliest([ready.get("lastTransitionTime") or found["metadata"].get("creationTimestamp")])


def component_since(component: Component) -> str | None:
    if component.pod is None:
        return None
    if component.state != ComponentState.DRAINING:
        return not_ready_since(component.pod)
    # A deletionTimestamp is the end of the grace period, and ours lasts a year.
    metadata = cast(JsonObject, component.pod["metadata"])
    end, grace = _parse(metadata["deletionTimestamp"]), timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
    return earliest([(end - grace).isoformat()]) if end else None


def health_since(device: Device) -> str | None:
    if device.health == Health.HEALTHY:
        return None
    taint = f"{device.driver}/{device.health.lower()}"
    status = {Health.UNHEALTHY: "False", Health.UNKNOWN: "Unknown"}.get(device.health)
    in_claims = (
        each.get("lastTransitionTime")
        for holder in device.holders
        for entry in status_of(holder.claim).get("devices") or []
        if key_of(entry) == device.key
        for each in entry.get("conditions") or []
        if (each["type"], each.get("status")) == ("Healthy", status)
    )
    return earliest([device.note.get("since")]) or earliest([*_tainted_at(device, taint), *in_claims])


def cordon_since(device: Device) -> str | None:
    return earliest([device.note.get("cordonSince"), *_tainted_at(device, f"{device.driver}/cordoned")])


def allocated_at(claim: ResourceClaim) -> str | None:
    """Only some clusters stamp an allocation. All note when each client, here the scheduler, last wrote its fields."""
    allocation = cast(JsonObject, status_of(claim).get("allocation") or {})
    writes = cast(JsonObject, claim["metadata"]).get("managedFields") or []
    allocating = (each for each in writes if "f:allocation" in (each.get("fieldsV1") or {}).get("f:status", {}))
    return earliest([allocation.get("allocationTimestamp"), *(each.get("time") for each in allocating)])


def _tainted_at(device: Device, key: str) -> list[str | None]:
    return [each.get("timeAdded") for each in (device.published or {}).get("taints") or [] if each["key"] == key]


def _parse(text: object) -> datetime | None:
    try:
        return datetime.fromisoformat(text).astimezone(UTC) if isinstance(text, str) else None
    except (ValueError, OverflowError):
        return None
