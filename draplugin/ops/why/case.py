"""One pod with its claims, and the causes that can hold it up in more than one state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from draplugin.cluster.api import Object
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.devices import Device, key_of
from draplugin.ops.objects import condition, duration, full_name, is_ready, moment, name_of, results_of, status_of
from draplugin.ops.survey import Survey
from draplugin.ops.why.answers import Cause, Code


@dataclass(frozen=True)
class Case:
    pod: Object
    survey: Survey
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
        status = status_of(self.pod)
        entries = [
            *(self.pod["spec"].get("resourceClaims") or []),
            *(status.get("resourceClaimStatuses") or []),
            status.get("extendedResourceClaimStatus") or {},
        ]
        named = (entry.get("resourceClaimName") for entry in entries)
        # The claims' side of the link is still there when the pod's status has been erased.
        return list(dict.fromkeys([*filter(None, named), *map(name_of, self.survey.reserved_for(self.pod))]))

    @property
    def templates_without_claim(self) -> list[str]:
        made = {entry["name"] for entry in status_of(self.pod).get("resourceClaimStatuses") or []}
        entries = (entry for entry in self.pod["spec"].get("resourceClaims") or [] if entry["name"] not in made)
        return [name for entry in entries if (name := entry.get("resourceClaimTemplateName"))]

    @cached_property
    def claims(self) -> list[Object]:
        return [claim for name in self.claim_names if (claim := self.survey.claim.get(f"{self.namespace}/{name}"))]

    @cached_property
    def grants(self) -> list[tuple[Object, Device]]:
        """Each allocation result, with its device."""
        return [(result, self.survey.devices[key_of(result)]) for claim in self.claims for result in results_of(claim)]

    @property
    def drivers(self) -> list[str]:
        return sorted({device.driver for _, device in self.grants})

    def event(self, *reasons: str) -> Object | None:
        """The newest Event with one of these reasons."""
        return next((event for event in self.survey.events_of(self.pod) if event.get("reason") in reasons), None)

    def ago(self, timestamp: str) -> str:
        return duration(self.survey.now - moment(timestamp))

    def kubectl(self, verb: str, *more: str) -> str:
        return " ".join(["kubectl", verb, "-n", self.namespace, f"pod/{name_of(self.pod)}", *more])


def draplugin(command: str, driver: str) -> str:
    return f"draplugin {command}" + ("" if driver == DEFAULT_DRIVER_NAME else f" --driver-name {driver}")


def node_down(case: Case, name: str) -> Iterator[Cause]:
    if not case.survey.knows("nodes"):
        return
    if (node := case.survey.node.get(name)) is None:
        detail = f"Node {name} no longer exists. If its machine is gone too, nothing runs there; remove the pod:"
        yield Cause(Code.NODE_DOWN, detail, case.kubectl("delete", "--force"))
    elif not is_ready(node):
        ready = condition(node, "Ready")
        since = f" for {case.ago(ready['lastTransitionTime'])}" if ready.get("lastTransitionTime") else ""
        detail = f"Node {name} has been down{since} ({ready.get('message') or 'it never was Ready'})."
        if "deletionTimestamp" in case.pod["metadata"]:
            advice = "Bring it back. Or, only if its machine is powered off, let all its pods go:"
            fix = f"kubectl taint node {name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
        else:
            advice, fix = "Bring it back, starting from:", f"kubectl describe node {name}"
        yield Cause(Code.NODE_DOWN, f"{detail} {advice}", fix)


def missing_claims(case: Case) -> Iterator[Cause]:
    survey, where = case.survey, f"namespace {case.namespace}"
    for name in case.claim_names if survey.knows("resourceclaims") else ():
        claim = survey.claim.get(f"{case.namespace}/{name}")
        if claim is None:
            detail = f"ResourceClaim {name} does not exist. Create it, or name one of those in {where}:"
            yield Cause(Code.CLAIM_MISSING, detail, f"kubectl get resourceclaims -n {case.namespace}")
        elif "deletionTimestamp" in claim["metadata"] and claim not in survey.reserved_for(case.pod):
            detail = f"ResourceClaim {full_name(claim)} is being deleted. Create it again once it has gone:"
            yield Cause(
                Code.CLAIM_MISSING, detail, f"kubectl wait --for=delete -n {case.namespace} resourceclaim/{name}"
            )
    for name in case.templates_without_claim:
        if survey.knows("resourceclaimtemplates") and f"{case.namespace}/{name}" not in survey.template_names:
            detail = f"ResourceClaimTemplate {name} does not exist. Create it, or name one of those in {where}:"
            yield Cause(Code.CLAIM_MISSING, detail, f"kubectl get resourceclaimtemplates -n {case.namespace}")
        elif event := case.event("FailedResourceClaimCreation"):
            detail = f"No claim could be made from template {name}: {event.get('message')}. See what limits {where}:"
            yield Cause(Code.CLAIM_MISSING, detail, f"kubectl describe namespace {case.namespace}")


def unhealthy_gpus(case: Case) -> Iterator[Cause]:
    for result, device in case.grants:
        if device.health == "Unhealthy" and not (result.get("adminAccess") or _tolerates_faults(result)):
            detail = f"Its GPU, {device}, is unhealthy: {device.reason}. A new pod gets another, so delete this one:"
            yield Cause(Code.GPU_UNHEALTHY, detail, case.kubectl("delete"))


def _tolerates_faults(result: Object) -> bool:
    keys = (None, "", f"{result['driver']}/unhealthy")
    return any(toleration.get("key") in keys for toleration in result.get("tolerations") or [])
