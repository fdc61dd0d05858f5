"""The fields of Kubernetes objects that we use, so that mypy can tell one kind from another.

These are plain dicts at run time. They also carry the fields that are not listed here, so a write loses none. Every
field is optional, since the API server leaves out those that are empty.
"""

from typing import Any, Generic, TypedDict, TypeVar

# For a manifest that is only built and sent, and for JSON whose shape is not ours to know.
JsonObject = dict[str, Any]

Spec = TypeVar("Spec")
Status = TypeVar("Status")


class Metadata(TypedDict, total=False):
    name: str
    namespace: str
    uid: str
    resourceVersion: str
    generation: int
    creationTimestamp: str
    deletionTimestamp: str
    deletionGracePeriodSeconds: int
    labels: dict[str, str]
    annotations: dict[str, str]
    finalizers: list[str]
    ownerReferences: list[JsonObject]
    managedFields: list[JsonObject]


class ApiObject(TypedDict, total=False):
    """Any kind."""

    apiVersion: str
    kind: str
    metadata: Metadata


class WithSpec(ApiObject, Generic[Spec, Status], total=False):
    spec: Spec
    status: Status


class ObjectReference(TypedDict, total=False):
    apiVersion: str
    kind: str
    namespace: str
    name: str
    uid: str


class Condition(TypedDict, total=False):
    type: str
    status: str
    reason: str
    message: str
    lastTransitionTime: str
    lastHeartbeatTime: str


class Taint(TypedDict, total=False):
    key: str
    value: str
    effect: str
    timeAdded: str


class Toleration(TypedDict, total=False):
    key: str
    operator: str
    value: str
    effect: str
    tolerationSeconds: int


# Nodes


class NodeSpec(TypedDict, total=False):
    taints: list[Taint]
    unschedulable: bool


class NodeStatus(TypedDict, total=False):
    allocatable: dict[str, str]
    capacity: dict[str, str]
    conditions: list[Condition]
    nodeInfo: dict[str, str]


class Node(WithSpec[NodeSpec, NodeStatus]):
    pass


# Pods


class Container(TypedDict, total=False):
    name: str
    image: str
    imagePullPolicy: str
    args: list[str]
    env: list[dict[str, str]]
    ports: list[dict[str, int]]
    resources: "Resources"
    # Always, for an init container that is a sidecar.
    restartPolicy: str


class Resources(TypedDict, total=False):
    requests: dict[str, str]
    limits: dict[str, str]
    claims: list[dict[str, str]]


class PodClaim(TypedDict, total=False):
    name: str
    resourceClaimName: str
    resourceClaimTemplateName: str


class PodSpec(TypedDict, total=False):
    nodeName: str
    nodeSelector: dict[str, str]
    affinity: JsonObject
    tolerations: list[Toleration]
    schedulerName: str
    schedulingGates: list[dict[str, str]]
    priorityClassName: str
    priority: int
    serviceAccountName: str
    imagePullSecrets: list[dict[str, str]]
    restartPolicy: str
    containers: list[Container]
    initContainers: list[Container]
    resources: Resources
    overhead: dict[str, str]
    topologySpreadConstraints: list[JsonObject]
    volumes: list[JsonObject]
    resourceClaims: list[PodClaim]


class ContainerStateDetail(TypedDict, total=False):
    reason: str
    message: str
    exitCode: int
    startedAt: str
    finishedAt: str


class ContainerState(TypedDict, total=False):
    waiting: ContainerStateDetail
    running: ContainerStateDetail
    terminated: ContainerStateDetail


class ContainerStatus(TypedDict, total=False):
    name: str
    containerID: str
    ready: bool
    started: bool
    state: ContainerState


class PodStatus(TypedDict, total=False):
    phase: str
    message: str
    podIP: str
    nominatedNodeName: str
    conditions: list[Condition]
    initContainerStatuses: list[ContainerStatus]
    containerStatuses: list[ContainerStatus]
    resourceClaimStatuses: list[PodClaim]
    extendedResourceClaimStatus: PodClaim


class Pod(WithSpec[PodSpec, PodStatus]):
    pass


class DaemonSetSpec(TypedDict, total=False):
    template: Pod


class DaemonSetStatus(TypedDict, total=False):
    observedGeneration: int
    desiredNumberScheduled: int
    currentNumberScheduled: int
    updatedNumberScheduled: int
    numberMisscheduled: int
    numberReady: int


class DaemonSet(WithSpec[DaemonSetSpec, DaemonSetStatus]):
    pass


class QuotaSpec(TypedDict, total=False):
    scopes: list[str]
    scopeSelector: JsonObject


class QuotaStatus(TypedDict, total=False):
    hard: dict[str, str]
    used: dict[str, str]


class ResourceQuota(WithSpec[QuotaSpec, QuotaStatus]):
    pass


class CoreEvent(ApiObject, total=False):
    """An Event of the core API group."""

    involvedObject: ObjectReference
    source: dict[str, str]
    reason: str
    message: str
    lastTimestamp: str
    eventTime: str
    series: dict[str, str]


# ResourceSlices, in the shape of v1


class CounterSet(TypedDict, total=False):
    # A slice defines a set under `name`, and a device refers to it by `counterSet`.
    name: str
    counterSet: str
    counters: dict[str, dict[str, str]]


class SliceDevice(TypedDict, total=False):
    name: str
    nodeName: str
    nodeSelector: JsonObject
    attributes: dict[str, JsonObject]
    capacity: dict[str, JsonObject]
    taints: list[Taint]
    consumesCounters: list[CounterSet]
    allowMultipleAllocations: bool
    # In v1beta1, all but the name is in here.
    basic: "SliceDevice"


class Pool(TypedDict, total=False):
    name: str
    generation: int
    resourceSliceCount: int


class SliceSpec(TypedDict, total=False):
    driver: str
    nodeName: str
    nodeSelector: JsonObject
    pool: Pool
    devices: list[SliceDevice]
    sharedCounters: list[CounterSet]


class ResourceSlice(ApiObject, total=False):
    spec: SliceSpec


class DeviceTaintRuleSpec(TypedDict, total=False):
    deviceSelector: JsonObject
    taint: Taint


class DeviceTaintRule(ApiObject, total=False):
    spec: DeviceTaintRuleSpec


# DeviceClasses and ResourceClaims


class HasSelectors(TypedDict, total=False):
    selectors: list[dict[str, dict[str, str]]]


class DeviceClassSpec(HasSelectors, total=False):
    extendedResourceName: str


class DeviceClass(ApiObject, total=False):
    spec: DeviceClassSpec


class ClaimRequest(HasSelectors, total=False):
    name: str
    # From v1beta2 on, a request has one of these two, and they have the fields below.
    exactly: "ClaimRequest"
    firstAvailable: list["ClaimRequest"]
    deviceClassName: str
    allocationMode: str
    count: int
    adminAccess: bool
    tolerations: list[Toleration]
    capacity: dict[str, dict[str, str]]


class ClaimDevices(TypedDict, total=False):
    requests: list[ClaimRequest]
    constraints: list[JsonObject]


class ClaimSpec(TypedDict, total=False):
    devices: ClaimDevices


class DeviceIdentity(TypedDict, total=False):
    driver: str
    pool: str
    device: str
    shareID: str


class AllocationResult(DeviceIdentity, total=False):
    request: str
    adminAccess: bool
    consumedCapacity: dict[str, str]
    tolerations: list[Toleration]


class OpaqueConfig(TypedDict, total=False):
    driver: str
    parameters: object


class AllocationConfig(TypedDict, total=False):
    source: str
    requests: list[str]
    opaque: OpaqueConfig


class AllocatedDevices(TypedDict, total=False):
    results: list[AllocationResult]
    config: list[AllocationConfig]


class ClaimAllocation(TypedDict, total=False):
    devices: AllocatedDevices
    nodeSelector: JsonObject


class Consumer(TypedDict, total=False):
    resource: str
    name: str
    uid: str


class DeviceStatus(DeviceIdentity, total=False):
    conditions: list[Condition]


class ClaimStatus(TypedDict, total=False):
    allocation: ClaimAllocation
    reservedFor: list[Consumer]
    devices: list[DeviceStatus]


class ResourceClaim(WithSpec[ClaimSpec, ClaimStatus]):
    pass
