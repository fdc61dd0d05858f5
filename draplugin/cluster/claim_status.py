"""Sets conditions on a claim whose status the server will not update through JSON.

A claim's allocation must stay the same byte for byte, opaque parameters included. The server keeps those as their
author spelled them, and drops their spaces and reorders their keys whenever it goes through JSON, even for a patch.
Its protobuf encoding leaves them alone.
"""

from datetime import datetime

from draplugin.cluster.api import Api
from draplugin.cluster.types import Condition, DeviceStatus
from draplugin.kubelet.wire import claim_status_pb2 as wire

_MAGIC = b"k8s\0"


def set_conditions(api: Api, claim_path: str, devices: list[DeviceStatus], condition_type: str) -> None:
    """`devices` are entries of status.devices. Of each, only the condition of this type is written."""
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
