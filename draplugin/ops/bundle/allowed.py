"""The fields of each kind that a bundle may have. Any other is left out, so a field that Kubernetes adds is too.

A rule is a dict of rules, for an object or for each in a list of objects, or else a function that gives the
value to keep.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

from draplugin.cluster.types import JsonObject
from draplugin.names import (
    FAKE_ANNOTATION,
    GPU_DIRECT_ANNOTATION,
    GPUS_ANNOTATION,
    METADATA_ANNOTATION,
    NODE_ANNOTATION,
    RESOURCE_NAME_ANNOTATION,
    TOLERATION_ANNOTATION,
)

Rule: TypeAlias = "Callable[[Any], Any] | Mapping[str, Rule]"
Scrub = Callable[[str], str]

# The driver's flags, by the names of their variables. They are all that a bundle has of any pod's environment.
SETTINGS = (
    *("DRIVER_NAME", "KUBELET_DIR", "CDI_DIR", "DRIVER_ROOT", "HOST_ROOT", "BOOT_ID_FILE", "CDI_HOOK", "MPS_SHM_DIR"),
    *("PROBE_PORT", "METRICS_PORT", "LOG_FORMAT", "LOG_LEVEL", "PATIENCE", "NVML_SECONDS", "DEVICE_METADATA"),
    *("NODE_GROUPS", "FAKE_GPUS", "FAKE_MODEL", "EXCLUDE_GPUS", "XIDS", "UNKNOWN_XIDS", "POLL_SECONDS"),
    "TEST_IDLE",
    *("SETTLE_SECONDS", "FABRIC_SECONDS", "REQUIRE_FABRIC", "EVICT", "AUTO_RESET", "NODE_CONDITION"),
    *(
        "DYNAMIC_MIG",
        "CONSUMABLE_SHARES",
        "MPS",
        "MPS_ENFORCE_SHARES",
        "HOOK_DIR",
        "DEVICE_PLUGINS_DIR",
        "BRAKE",
        "DRY_RUN",
        "BRAKE_PERCENT",
        "BRAKE_SECONDS",
        "WATCH_MPS",
        "WATCH_ROLLOUTS",
    ),
    *("NODE_LABELS", "MIG_STRATEGY", "SHARES_RENAMED", "GDRCOPY", "GDS", "MOFED"),
)


def select(value: Any, rule: Rule) -> Any:
    if callable(rule):
        return rule(value)
    if isinstance(value, list):
        return [select(each, rule) for each in value]
    if isinstance(value, dict):
        return {key: select(each, rule[key]) for key, each in value.items() if key in rule and each is not None}
    return None


def _whole(value: Any) -> Any:
    return value


def _keep(names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), _whole)


_LABELS = _keep(
    "app.kubernetes.io/name app.kubernetes.io/instance app.kubernetes.io/component app.kubernetes.io/version "
    "app.kubernetes.io/managed-by controller-revision-hash pod-template-generation"
)
_ANNOTATIONS = _keep(
    f"{GPUS_ANNOTATION} {NODE_ANNOTATION} {TOLERATION_ANNOTATION} {METADATA_ANNOTATION} "
    f"{RESOURCE_NAME_ANNOTATION} {FAKE_ANNOTATION} {GPU_DIRECT_ANNOTATION} "
    "meta.helm.sh/release-name meta.helm.sh/release-namespace helm.sh/resource-policy "
    "resource.kubernetes.io/pod-claim-name resource.kubernetes.io/extended-resource-claim"
)
_METADATA = _keep(
    "name namespace uid generation creationTimestamp deletionTimestamp deletionGracePeriodSeconds finalizers "
    "ownerReferences"
) | {"labels": _LABELS, "annotations": _ANNOTATIONS}
_CONDITION = _keep("type status reason lastTransitionTime lastHeartbeatTime observedGeneration")
_PLACEMENT = _keep(
    "nodeName nodeSelector tolerations priorityClassName schedulerName schedulingGates runtimeClassName "
    "restartPolicy terminationGracePeriodSeconds resourceClaims"
) | {"affinity": _keep("nodeAffinity")}
_CONFIG_TYPE = _keep("apiVersion kind")
_MPS_CONFIG = _keep(
    "defaultActiveThreadPercentage defaultPinnedDeviceMemoryLimit defaultPerDevicePinnedMemoryLimit multiUser"
)
_OUR_CONFIG = _CONFIG_TYPE | {
    "sharing": _keep("strategy") | {"timeSlicingConfig": _keep("interval"), "mpsConfig": _MPS_CONFIG}
}

SLICE: Rule = {"metadata": _METADATA, "spec": _whole}


def node(scrub: Scrub) -> Rule:
    info = _keep("kubeletVersion containerRuntimeVersion kernelVersion osImage operatingSystem architecture bootID")
    return {
        # Selectors, node groups and `doctor` go by any of a node's labels.
        "metadata": _METADATA | _keep("labels"),
        "spec": _keep("taints unschedulable"),
        "status": _keep("capacity allocatable") | {"nodeInfo": info, "conditions": _CONDITION | {"message": scrub}},
    }


def our_pod(scrub: Scrub) -> Rule:
    container = _keep("name image imagePullPolicy resources securityContext volumeMounts")
    spec = _PLACEMENT | _keep("serviceAccountName") | {"containers": container, "initContainers": container}
    return {
        "metadata": _METADATA,
        "spec": spec | {"volumes": _keep("name hostPath emptyDir")},
        "status": _pod_status(_keep("image imageID"), {"message": scrub}),
    }


def workload() -> Rule:
    """With no message, since a container's can be the end of its log."""
    container = _keep("name resources")
    return {
        "metadata": _METADATA,
        "spec": _PLACEMENT | {"containers": container, "initContainers": container},
        "status": _pod_status({}, {}),
    }


def _pod_status(image: dict[str, Rule], message: dict[str, Rule]) -> Rule:
    detail = _keep("reason exitCode signal startedAt finishedAt") | message
    state = dict.fromkeys(("waiting", "running", "terminated"), detail)
    container = _keep("name containerID ready started restartCount allocatedResourcesStatus") | image
    container |= {"state": state, "lastState": state}
    return _keep("phase reason startTime qosClass resourceClaimStatuses extendedResourceClaimStatus") | {
        "conditions": _CONDITION | message,
        "containerStatuses": container,
        "initContainerStatuses": container,
    }


def daemonset(scrub: Scrub) -> Rule:
    counts = _keep(
        "observedGeneration desiredNumberScheduled currentNumberScheduled updatedNumberScheduled numberMisscheduled "
        "numberReady numberAvailable numberUnavailable"
    )
    return {"metadata": _METADATA, "spec": _keep("updateStrategy") | {"template": our_pod(scrub)}, "status": counts}


def event(scrub: Scrub) -> Rule:
    fields = _keep("involvedObject type reason count firstTimestamp lastTimestamp eventTime series reportingComponent")
    return fields | {"metadata": _keep("name namespace creationTimestamp"), "source": _whole, "message": scrub}


def device_class(our_drivers: Collection[str]) -> Rule:
    return {"metadata": _METADATA, "spec": _keep("selectors extendedResourceName") | {"config": _config(our_drivers)}}


def claim(our_drivers: Collection[str], scrub: Scrub) -> Rule:
    def device_statuses(statuses: list[JsonObject]) -> list[JsonObject]:
        def rule(status: JsonObject) -> Rule:
            message: dict[str, Rule] = {"message": scrub} if status.get("driver") in our_drivers else {}
            return _keep("driver pool device shareID") | {"conditions": _CONDITION | message}

        return [select(status, rule(status)) for status in statuses]

    config = {"config": _config(our_drivers)}
    allocation = _keep("nodeSelector allocationTimestamp") | {"devices": _keep("results") | config}
    return {
        "metadata": _METADATA,
        "spec": {"devices": _keep("requests constraints") | config},
        "status": _keep("reservedFor") | {"allocation": allocation, "devices": device_statuses},
    }


def _config(our_drivers: Collection[str]) -> Rule:
    def opaque(config: JsonObject) -> Any:
        parameters = _OUR_CONFIG if config.get("driver") in our_drivers else _CONFIG_TYPE
        return select(config, _keep("driver") | {"parameters": parameters})

    return _keep("source requests") | {"opaque": opaque}


def strings_in(value: object) -> Iterator[str]:
    """The values, at any depth, and not the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings_in(each)
