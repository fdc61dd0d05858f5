"""The opaque config of a claim or class, as NVIDIA's DRA driver defines it. Nothing in it is ever ignored.

The chart's config-policy.yaml has the same rules, so that a mistake shows before the claim is allocated.
"""

from dataclasses import dataclass, replace

from draplugin.claims.model import AllocatedDevice
from draplugin.cluster.claims import Allocation
from draplugin.driver.devices import gpu_of
from draplugin.driver.mps.config import parse_mps_config
from draplugin.driver.prepare.config_fields import choice, fields_of, shown
from draplugin.errors import Problem
from draplugin.gpu.direct import KINDS, GpuDirect
from draplugin.names import GPU_DIRECT_ANNOTATION

INTERVALS = ("Default", "Short", "Medium", "Long")
_API_VERSION = "resource.nvidia.com/v1beta1"
_FOR_GPUS, _FOR_MIG = "GpuConfig", "MigDeviceConfig"
_NOT_SUPPORTED = {
    "VfioDeviceConfig": "VFIO passthrough",
    "ComputeDomainChannelConfig": "A ComputeDomain",
    "ComputeDomainDaemonConfig": "A ComputeDomain",
}
_EXTENDED_RESOURCE_CLAIM = "resource.kubernetes.io/extended-resource-claim"
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class _ParsedConfig:
    kind: str
    mps: str = ""
    time_slice: int = 0


def configured(allocation: Allocation) -> tuple[AllocatedDevice, ...]:
    """The allocated devices with their time slices or MPS. Each takes the last config that applies, with no merging."""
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
                shared = replace(allocated, time_slice=parsed.time_slice, mps=parsed.mps)
                return allocated if allocated.admin_access else shared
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


def with_gpu_direct(
    allocation: Allocation, earlier: tuple[AllocatedDevice, ...], gpu_direct: GpuDirect | None
) -> Allocation:
    """A claim that was prepared `earlier` keeps what it has, whatever its annotation and the settings have become."""
    if earlier or gpu_direct is None:
        kinds = earlier[0].gpu_direct if earlier else ""
    else:
        # The scheduler makes such a claim for a pod that was written for the device plugin.
        unasked = gpu_direct.unasked() if _EXTENDED_RESOURCE_CLAIM in allocation.annotations else set()
        kinds = ",".join(sorted(unasked | _asked(allocation.annotations.get(GPU_DIRECT_ANNOTATION, ""), gpu_direct)))
    if not kinds:
        return allocation
    devices = tuple(replace(allocated, gpu_direct=kinds) for allocated in allocation.allocated_devices)
    return replace(allocation, allocated_devices=devices)


def _asked(annotation: str, gpu_direct: GpuDirect) -> set[str]:
    names = set(annotation.lower().replace(",", " ").replace(";", " ").split())
    for name in sorted(names):
        if name not in KINDS:
            raise Problem(f"the annotation {GPU_DIRECT_ANNOTATION} has {shown(name)}; allowed: {', '.join(KINDS)}")
        if not gpu_direct.nodes(name):
            raise Problem(
                f"the claim asks for {name}, and this node has no /dev/{KINDS[name].nodes[0]}: load its kernel module, "
                f"or take {name} out of the annotation {GPU_DIRECT_ANNOTATION}"
            )
    return names


def _parse(parameters: object) -> _ParsedConfig:
    kind = parameters.get("kind") if isinstance(parameters, dict) else None
    if isinstance(kind, str) and kind in _NOT_SUPPORTED:
        raise Problem(f"{_NOT_SUPPORTED[kind]} is not supported: remove the {kind} from the claim or its DeviceClass")
    config = fields_of(parameters, "", ("apiVersion", "kind", "sharing"))
    kind = choice(config, "", "kind", (_FOR_GPUS, _FOR_MIG))
    choice(config, "", "apiVersion", [_API_VERSION])
    if "sharing" not in config:
        return _ParsedConfig(kind)
    known = ["strategy", "mpsConfig", *(["timeSlicingConfig"] if kind == _FOR_GPUS else [])]
    sharing = fields_of(config["sharing"], "sharing.", known)
    if choice(sharing, "sharing.", "strategy", ("TimeSlicing", "MPS")) == "MPS":
        if "timeSlicingConfig" in sharing:
            raise Problem("the config field sharing.timeSlicingConfig does not go with the strategy MPS: remove it")
        return _ParsedConfig(kind, mps=parse_mps_config(sharing.get("mpsConfig", {})).encode())
    if "mpsConfig" in sharing:
        raise Problem("the config field sharing.mpsConfig does not go with the strategy TimeSlicing: remove it")
    where = "sharing.timeSlicingConfig."
    slicing = {"interval": "Default"} | fields_of(sharing.get("timeSlicingConfig", {}), where, ["interval"])
    return _ParsedConfig(kind, time_slice=INTERVALS.index(choice(slicing, where, "interval", INTERVALS)))
