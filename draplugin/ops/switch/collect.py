"""Reads what a switch needs to know beforehand: all that `doctor` does, and the cluster's workloads."""

from collections.abc import Iterator
from typing import Any

from draplugin.cluster.api import Api
from draplugin.cluster.types import Pod
from draplugin.errors import Problem
from draplugin.ops.doctor.collect import collect_releases
from draplugin.ops.doctor.model import Plan
from draplugin.ops.switch.fleet import Fleet, OldPlugin, old_plugins
from draplugin.ops.view.objects import NOT_ENDED, full_name, labels_of
from draplugin.ops.view.snapshot import Lister, collection

_KINDS = {"deployment": "apps", "statefulset": "apps", "daemonset": "apps", "cronjob": "batch", "job": "batch"}
_ESSENTIAL = {"nodes", "pods", "daemonsets", "resourceslices", "resourceclaims", "deviceclasses"}


def collect_fleet(api: Api, plan: Plan) -> Fleet:
    api.resource_api()  # It says so if there is no DRA.
    facts, lister = collect_releases(api, plan)[0], Lister(api)
    pods = lister.items("/api/v1/pods", {"fieldSelector": NOT_ENDED}, _matters)
    if lacking := _ESSENTIAL & (facts.snapshot.forbidden | lister.forbidden):
        raise Problem(f"you may not list the cluster's {', '.join(sorted(lacking))}: ask for that permission")
    workloads = [*_templates(lister), *((_workload_of(pod), pod) for pod in pods)]
    quotas = lister.core("resourcequotas")
    files = {each.daemonset["metadata"]["uid"]: _config_files(lister, each) for each in old_plugins(facts.daemonsets)}
    return Fleet(facts, pods, workloads, quotas, files, frozenset(lister.forbidden))


def _matters(pod: Pod) -> bool:
    return bool(pod["spec"].get("resourceClaims")) or "nvidia" in str(pod["spec"]).lower()


def _templates(lister: Lister) -> Iterator[tuple[str, Pod]]:
    def template(owner: Any) -> Any:
        return owner["spec"].get("jobTemplate", owner)["spec"]["template"]

    def matters(owner: Any) -> bool:
        conditions = (owner.get("status") or {}).get("conditions") or []
        return _matters(template(owner)) and not any(each["type"] in ("Complete", "Failed") for each in conditions)

    for kind, group in _KINDS.items():
        for owner in lister.items(collection(f"apis/{group}/v1", f"{kind}s"), keep=matters):
            yield f"{kind} {full_name(owner)}", template(owner)


def _workload_of(pod: Pod) -> str:
    """So that a thousand replicas and their template are named once."""
    owners = (owner for owner in pod["metadata"].get("ownerReferences") or [] if owner.get("controller"))
    owner = next(owners, {"kind": "Pod", "name": pod["metadata"]["name"]})
    kind, name = owner["kind"].lower(), owner["name"]
    if kind == "replicaset" and (suffix := labels_of(pod).get("pod-template-hash")):
        kind, name = "deployment", name.removesuffix(f"-{suffix}")
    return f"{kind} {pod['metadata']['namespace']}/{name}"


def _config_files(lister: Lister, plugin: OldPlugin) -> dict[str, str]:
    files: dict[str, str] = {}
    for volume in plugin.pod["spec"].get("volumes") or []:
        if name := (volume.get("configMap") or {}).get("name"):
            query = {"fieldSelector": f"metadata.name={name}"}
            for found in lister.core("configmaps", plugin.daemonset["metadata"]["namespace"], query):
                files |= found.get("data") or {}
    # GPU Operator mounts a script in the same way.
    return {name: text for name, text in files.items() if not name.endswith(".sh")}
