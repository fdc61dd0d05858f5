"""Checks whether the API server would admit our pods. It uses dry runs, so policy engines are included.

The dry runs are made as the operator. An exemption for that user, such as OpenShift gives its admins, hides a refusal.
"""

from collections.abc import Iterator

from draplugin.cluster.quantity import quantity
from draplugin.cluster.types import JsonObject
from draplugin.ops.doctor.model import Check, Facts, fail, ok, unknown
from draplugin.ops.view.objects import name_of, status_of

# The chart's defaults for the driver.
PRIORITY_CLASS = "system-node-critical"
RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}}

_MAY_NOT_TRY = "cannot create resource"
# GKE's, for a system priority outside kube-system.
_NO_QUOTA_FOR_PRIORITY = "insufficient quota to match these scopes"


def privileged_pod(facts: Facts) -> JsonObject:
    volumes = [{"name": "host", "hostPath": {"path": "/"}}]
    return _pod(facts, {"privileged": True, "runAsUser": 0}, volumes=volumes)


def harmless_pod(facts: Facts) -> JsonObject:
    """Quotas come last in admission, so only a pod that passes Pod Security reaches them."""
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return _pod(facts, security)


def _pod(facts: Facts, security: JsonObject, **more: object) -> JsonObject:
    container: JsonObject = {"name": "driver", "image": "draplugin", "resources": RESOURCES}
    spec: JsonObject = {"priorityClassName": PRIORITY_CLASS}
    if driver := facts.our_daemonsets.get("driver"):
        installed = driver["spec"]["template"]["spec"]
        container |= {key: installed["containers"][0].get(key) for key in ("image", "resources")}
        spec = {key: installed.get(key) for key in ("priorityClassName", "serviceAccountName")}
    spec |= {"containers": [container | {"securityContext": security}], **more}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "draplugin-doctor-"}, "spec": spec}


def pod_security(facts: Facts) -> Iterator[Check]:
    dry_run, namespace = facts.privileged_dry_run, facts.namespace
    if dry_run is None:
        yield unknown(f"namespace {namespace} is not there to try in", f"kubectl create ns {namespace}")
        return
    where = f"namespace {namespace}"
    if dry_run.namespace != namespace:
        where += f" does not exist yet, and {dry_run.namespace}"
    refusal = dry_run.refusal or ""
    if _MAY_NOT_TRY in refusal:
        detail = f"you may not create pods in {dry_run.namespace}, which a dry run needs; ours are privileged"
        yield unknown(detail, f"kubectl get namespace {namespace} --show-labels")
    elif not refusal or _is_about_quota(refusal):
        yield ok(f"{where} admits a privileged pod")
    elif "violates PodSecurity" in refusal:
        fix = f"kubectl label --overwrite namespace {namespace} pod-security.kubernetes.io/enforce=privileged"
        first = "" if dry_run.namespace == namespace else "; create the namespace first"
        yield fail(f"{where} refuses our pods: {refusal}{first}", fix)
    else:
        yield fail(f"{where} refuses a pod like ours: {refusal}", "exempt the namespace from that rule")


def quota(facts: Facts) -> Iterator[Check]:
    dry_run, namespace = facts.harmless_dry_run, facts.namespace
    look = f"kubectl describe resourcequotas -n {namespace}"
    refusal = (dry_run and dry_run.refusal) or ""
    if dry_run is None:
        yield ok(f"namespace {namespace} does not exist yet, so it has no quota")
    elif _NO_QUOTA_FOR_PRIORITY in refusal and not facts.is_installed:
        yield ok(f"{PRIORITY_CLASS} needs a quota of its own here, which the chart creates")
    elif _is_about_quota(refusal):
        yield fail(f"namespace {namespace} refuses our next pod: {refusal}", look)
    elif shortage := next(_too_few_pods(facts), None):
        yield fail(shortage, look)
    elif refusal:
        yield unknown(f"a dry run did not get as far as the quotas: {refusal}", look)
    else:
        yield ok(f"no quota in namespace {namespace} refuses our next pod")


def _is_about_quota(refusal: str) -> bool:
    return any(words in refusal for words in ("exceeded quota", "failed quota", "for quota", _NO_QUOTA_FOR_PRIORITY))


def _too_few_pods(facts: Facts) -> Iterator[str]:
    """A dry run shows room for one pod, and we need two on each node and the retirer."""
    needed = 2 * len(facts.gpu_nodes) + 1
    if facts.is_installed:
        statuses = [status_of(daemonset) for daemonset in facts.our_daemonsets.values()]
        needed = sum(s.get("desiredNumberScheduled", 0) - s.get("currentNumberScheduled", 0) for s in statuses)
    for found in facts.quotas:
        hard, used = status_of(found).get("hard") or {}, status_of(found).get("used") or {}
        if not (found["spec"].get("scopes") or found["spec"].get("scopeSelector")):
            for key in hard.keys() & {"pods", "count/pods"}:
                if (room := quantity(hard[key]) - quantity(used.get(key, "0"))) < needed:
                    yield f"ResourceQuota {name_of(found)} has room for {room} more pods, and we need {needed}"
