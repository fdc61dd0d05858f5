"""One pod with its claims, and the causes that can hold it up in more than one state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from draplugin.cluster.claims import consumers_of, is_shared_by_name, tolerations_of
from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import AllocationResult, CoreEvent, JsonObject, Pod, ResourceClaim, Taint
from draplugin.health.model import Health
from draplugin.ops.text import draplugin, duration
from draplugin.ops.view.devices import Device
from draplugin.ops.view.objects import claims_named_by, condition, full_name, is_ready, moment, name_of, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.verdict import quota_refusal


@dataclass(frozen=True)
class PodContext:
    pod: Pod
    snapshot: ClusterSnapshot
    # The end of the log of our driver on its node; None if that has not been asked for.
    driver_log: Sequence[str] | None = None

    @property
    def namespace(self) -> str:
        return str(self.pod["metadata"]["namespace"])

    @property
    def node(self) -> str:
        return str(self.pod["spec"].get("nodeName", ""))

    @cached_property
    def claim_names(self) -> list[str]:
        # The claims' side of the link is still there when the pod's status has been erased.
        return list(dict.fromkeys([*claims_named_by(self.pod), *map(name_of, self.snapshot.reserved_for(self.pod))]))

    @property
    def templates_without_claim(self) -> list[str]:
        made = {entry["name"] for entry in status_of(self.pod).get("resourceClaimStatuses") or []}
        entries = (entry for entry in self.pod["spec"].get("resourceClaims") or [] if entry["name"] not in made)
        return [name for entry in entries if (name := entry.get("resourceClaimTemplateName"))]

    @cached_property
    def claims(self) -> list[ResourceClaim]:
        return [claim for name in self.claim_names if (claim := self.snapshot.claim.get(f"{self.namespace}/{name}"))]

    @cached_property
    def allocated_devices(self) -> list[tuple[AllocationResult, Device]]:
        return [pair for claim in self.claims for pair in self.snapshot.devices_of(claim)]

    @property
    def drivers(self) -> list[str]:
        return sorted({device.driver for _, device in self.allocated_devices})

    @property
    def volume_selectors(self) -> list[JsonObject]:
        """For each of its bound volumes that not every node reaches, those that do."""
        names = (f"{self.namespace}/{name}" for name in volume_claims(self.pod))
        return [selector for name in names if (selector := self.snapshot.volume_selectors.get(name))]

    def event(self, *reasons: str) -> CoreEvent | None:
        """The newest Event with one of these reasons."""
        return next((event for event in self.snapshot.events_of(self.pod) if event.get("reason") in reasons), None)

    def kubectl(self, verb: str, *more: str) -> str:
        return " ".join(["kubectl", verb, "-n", self.namespace, f"pod/{name_of(self.pod)}", *more])


def volume_claims(pod: Pod) -> list[str]:
    """The names of its PersistentVolumeClaims."""
    volumes = pod["spec"].get("volumes") or []
    named = [each["persistentVolumeClaim"]["claimName"] for each in volumes if "persistentVolumeClaim" in each]
    return named + [f"{name_of(pod)}-{each['name']}" for each in volumes if "ephemeral" in each]


def node_down(context: PodContext, name: str) -> Iterator[Cause]:
    if not context.snapshot.knows("nodes"):
        return
    other_node = None if name == context.node else name
    if (node := context.snapshot.node.get(name)) is None:
        detail = f"Node {name} no longer exists. If its machine is gone too, nothing runs there; remove the pod:"
        yield Cause(Code.NODE_DOWN, detail, context.kubectl("delete", "--force"), gist=("gone", other_node))
    elif not is_ready(node):
        ready = condition(node, "Ready")
        since = (
            f" for {duration(context.snapshot.now - moment(changed))}"
            if (changed := ready.get("lastTransitionTime"))
            else ""
        )
        detail = f"Node {name} has been down{since} ({ready.get('message') or 'it never was Ready'})."
        if "deletionTimestamp" in context.pod["metadata"]:
            advice = "Bring it back. Or, only if its machine is powered off, let all its pods go:"
            fix = f"kubectl taint node {name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
        else:
            advice, fix = "Bring it back, starting from:", f"kubectl describe node {name}"
        yield Cause(Code.NODE_DOWN, f"{detail} {advice}", fix, gist=("down", other_node, ready.get("message")))


def missing_claims(context: PodContext) -> Iterator[Cause]:
    snapshot, namespace, where = context.snapshot, context.namespace, f"namespace {context.namespace}"
    knows_claims = snapshot.knows("resourceclaims") or namespace == snapshot.claims_namespace
    for name in context.claim_names if knows_claims else ():
        claim = snapshot.claim.get(f"{context.namespace}/{name}")
        if claim is None:
            detail = f"ResourceClaim {name} does not exist. Create it, or name one of those in {where}:"
            yield Cause(Code.CLAIM_MISSING, detail, f"kubectl get resourceclaims -n {namespace}", gist=(namespace,))
        elif "deletionTimestamp" in claim["metadata"] and claim not in snapshot.reserved_for(context.pod):
            detail = f"ResourceClaim {full_name(claim)} is being deleted. Create it again once it has gone:"
            fix = f"kubectl wait --for=delete -n {namespace} resourceclaim/{name}"
            yield Cause(Code.CLAIM_MISSING, detail, fix, gist=(namespace, "deleted"))
    for name in context.templates_without_claim:
        if snapshot.knows("resourceclaimtemplates") and f"{context.namespace}/{name}" not in snapshot.template_names:
            detail = f"ResourceClaimTemplate {name} does not exist. Create it, or name one of those in {where}:"
            yield Cause(Code.CLAIM_MISSING, detail, f"kubectl get resourceclaimtemplates -n {context.namespace}")
        elif event := context.event("FailedResourceClaimCreation"):
            # Before this comes the claim's name, which is a new one at each try.
            refusal = event.get("message", "").split(" is forbidden: ", 1)[-1]
            what = f"No claim could be made from template {name}"
            detail = f"{what}: {refusal}. See what limits {where}:"
            other = Cause(Code.CLAIM_MISSING, detail, f"kubectl describe namespace {context.namespace}")
            yield quota_refusal(refusal, context.namespace, what) or other


def unhealthy_gpus(context: PodContext) -> Iterator[Cause]:
    for claim in context.claims:
        for result, device in context.snapshot.devices_of(claim):
            if device.health == Health.UNHEALTHY and not _may_use_unhealthy(claim, result, device):
                advice, fix = "A new pod gets another, so delete this one:", context.kubectl("delete")
                # A pod with no controller has no replacement, so deleting the last one frees its claim.
                outlives_it = bool(context.pod["metadata"].get("ownerReferences")) or len(consumers_of(claim)) > 1
                if would_get_it_again := is_shared_by_name(claim) and outlives_it:
                    advice = f"A new pod would get it again through claim {name_of(claim)}, so move that claim:"
                    command = f"gpu drain {device.gpu} --node {device.node or device.pool}"
                    fix = draplugin(command, device.driver)
                detail = f"Its GPU, {device}, is unhealthy: {device.reason}. {advice}"
                yield Cause(Code.GPU_UNHEALTHY, detail, fix, gist=(device.reason, would_get_it_again))


def _may_use_unhealthy(claim: ResourceClaim, result: AllocationResult, device: Device) -> bool:
    key = f"{device.driver}/unhealthy"
    # With no device taints in the cluster, the device has left its slice and shows none.
    taints = [taint for taint in device.taints if taint["key"] == key] or [Taint(key=key, effect="NoSchedule")]
    return bool(result.get("adminAccess")) or not blocking(taints, tolerations_of(claim, result))
