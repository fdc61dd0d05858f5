"""The opaque config of a claim or class, as NVIDIA's DRA driver defines it. Nothing in it is ever ignored."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from draplugin.claims.model import AllocatedDevice
from draplugin.cluster.claims import Allocation
from draplugin.driver.devices import gpu_of
from draplugin.errors import Problem

INTERVALS = ("Default", "Short", "Medium", "Long")
_API_VERSION = "resource.nvidia.com/v1beta1"
_FOR_GPUS, _FOR_MIG = "GpuConfig", "MigDeviceConfig"
_NOT_SUPPORTED = {
    "VfioDeviceConfig": "VFIO passthrough",
    "ComputeDomainChannelConfig": "A ComputeDomain",
    "ComputeDomainDaemonConfig": "A ComputeDomain",
}
_MOST_SHOWN = 80
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class _ParsedConfig:
    kind: str
    mps: bool = False
    time_slice: int = 0


def configured(allocation: Allocation) -> tuple[AllocatedDevice, ...]:
    """The allocated devices with their time slices. Each takes the last config that applies, with no merging."""
    if len(repr(allocation.configs)) > _MOST_BYTES:
        raise Problem(f"the claim's configs have more than {_MOST_BYTES} bytes: remove some")
    configs = [(_parse(config.parameters), config.requests) for config in allocation.configs]

    def apply(allocated: AllocatedDevice) -> AllocatedDevice:
        kind = _FOR_GPUS if gpu_of(allocated.device) == allocated.device else _FOR_MIG
        for parsed, requests in reversed(configs):
            is_named = allocated.request in requests or allocated.request.partition("/")[0] in requests
            if is_named and parsed.kind != kind:
                raise Problem(
                    f"request {allocated.request!r} got {allocated.device}, which takes a {kind} and not a "
                    f"{parsed.kind}"
                )
            if is_named or (not requests and parsed.kind == kind):
                if parsed.mps:
                    raise Problem("sharing.strategy MPS is not supported: use TimeSlicing, or a MIG instance")
                return allocated if allocated.admin_access else replace(allocated, time_slice=parsed.time_slice)
        return allocated

    allocated_devices = tuple(map(apply, allocation.allocated_devices))
    settings: dict[str, int] = {}
    for allocated in allocated_devices:
        if (
            not allocated.admin_access
            and settings.setdefault(allocated.device, allocated.time_slice) != allocated.time_slice
        ):
            raise Problem(
                f"two requests share {allocated.device} and ask for different time slices: give both the same"
            )
    return allocated_devices


def _parse(parameters: object) -> _ParsedConfig:
    kind = parameters.get("kind") if isinstance(parameters, dict) else None
    if isinstance(kind, str) and kind in _NOT_SUPPORTED:
        raise Problem(f"{_NOT_SUPPORTED[kind]} is not supported: remove the {kind} from the claim or its DeviceClass")
    config = _fields(parameters, "", ("apiVersion", "kind", "sharing"))
    kind = _choice(config, "", "kind", (_FOR_GPUS, _FOR_MIG))
    _choice(config, "", "apiVersion", [_API_VERSION])
    if "sharing" not in config:
        return _ParsedConfig(kind)
    known = ["strategy", "mpsConfig", *(["timeSlicingConfig"] if kind == _FOR_GPUS else [])]
    sharing = _fields(config["sharing"], "sharing.", known)
    if _choice(sharing, "sharing.", "strategy", ("TimeSlicing", "MPS"), shown="TimeSlicing") == "MPS":
        return _ParsedConfig(kind, mps=True)
    if "mpsConfig" in sharing:
        raise Problem("the config field sharing.mpsConfig does not go with the strategy TimeSlicing: remove it")
    where = "sharing.timeSlicingConfig."
    slicing = {"interval": "Default"} | _fields(sharing.get("timeSlicingConfig", {}), where, ["interval"])
    return _ParsedConfig(kind, time_slice=INTERVALS.index(_choice(slicing, where, "interval", INTERVALS)))


def _fields(value: object, where: str, allowed: Collection[str]) -> dict[str, Any]:
    """Those that are not null."""
    if not isinstance(value, dict):
        what = f"config field {where[:-1]}" if where else "config"
        raise Problem(f"the {what} is {_shown(value)}, and must be an object with the fields {', '.join(allowed)}")
    for name in (name for name in value if name not in allowed):
        raise Problem(f"the config field {_shown(f'{where}{name}')} is unknown; allowed there: {', '.join(allowed)}")
    return {name: content for name, content in value.items() if content is not None}


def _choice(fields: Mapping[str, Any], where: str, name: str, allowed: Collection[str], shown: str = "") -> str:
    if (value := fields.get(name)) not in allowed:
        found = "missing" if value is None else _shown(value)
        raise Problem(f"the config field {where}{name} is {found}; allowed: {shown or ', '.join(allowed)}")
    return str(value)


def _shown(value: object) -> str:
    return text if len(text := repr(value)) <= _MOST_SHOWN else text[:_MOST_SHOWN] + "..."
