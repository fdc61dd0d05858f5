"""Names in the Kubernetes API that the driver, the shim and the chart must agree on."""

from collections.abc import Mapping
from enum import StrEnum

DEFAULT_DRIVER_NAME = "gpu.nvidia.com"
# Most preferred first.
RESOURCE_API_VERSIONS = ("v1", "v1beta2", "v1beta1")
# On the slices that we publish.
OUR_LABEL = {"app.kubernetes.io/managed-by": "draplugin"}
# On a node's first slice, as JSON. Their shapes are in driver/reports.py.
GPUS_ANNOTATION = "draplugin/gpus"
NODE_ANNOTATION = "draplugin/node"
# On a ResourceClaim: how long its pods may stay on an unhealthy GPU. It needs no feature gate, as a toleration does.
TOLERATION_ANNOTATION = "draplugin/tolerate-unhealthy"
# On a ResourceClaim: "false" for no device metadata file.
METADATA_ANNOTATION = "draplugin/device-metadata"
# On a ResourceClaim: which of gdrcopy, gds and mofed its containers get.
GPU_DIRECT_ANNOTATION = "draplugin/gpu-direct"
NODE_CONDITION = "GPUUnhealthy"
# The reasons of Events on a pod: it has had XID 13 or 31, and its workload has had them on several of a node's GPUs.
PROGRAM_ERROR = "GPUProgramError"
FAULTY_WORKLOAD = "GPUFaultyWorkload"
# This file is in the node's state directory for as long as the driver may have tainted the Node.
NODE_TAINT_FILE = "node-taint"
# On a DeviceClass: the extendedResourceName that the chart meant it to have, since a server may drop that.
RESOURCE_NAME_ANNOTATION = "draplugin/extended-resource-name"
# On a DeviceClass that selects only fake GPUs.
FAKE_ANNOTATION = "draplugin/fake-gpus"
# A device's attribute, by which the classes that have an extended resource leave it out.
NO_EXTENDED_RESOURCES = "noExtendedResources"


class NoExtendedResources(StrEnum):
    """Why a pod that asks for nvidia.com/gpu, or the like, must not get a device."""

    KUBELET = "kubelet"
    # The GPU is fake, and the release has real ones too.
    FAKE = "fake"


def evicting_taint_key(driver_name: str) -> str:
    return f"{driver_name}/evicting"


def draining_taint_key(driver_name: str, gpu: str = "") -> str:
    return f"{driver_name}/draining-{gpu}"


def selector(wanted: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in wanted.items())
