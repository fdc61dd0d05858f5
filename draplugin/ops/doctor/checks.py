"""The checks, in the order in which they are shown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from draplugin.ops.doctor import admission, classes, features, install, neighbours, nodes
from draplugin.ops.doctor.model import Check, Facts, Result, unknown
from draplugin.ops.text import group_by, some

# Each with the resources that it must be allowed to list, or it would draw a wrong conclusion.
_CHECKS = (
    ("api", features.api_versions, ()),
    ("gates", features.server_gates, ()),
    ("kubelet-gates", features.kubelet_gates, ("nodes",)),
    ("kubelet-version", nodes.kubelet_versions, ("nodes",)),
    ("cdi", nodes.cdi_support, ("nodes",)),
    ("kubelet-dir", nodes.kubelet_dir, ("nodes",)),
    ("driver-root", nodes.driver_root, ("nodes",)),
    ("rivals", install.rivals, ("nodes", "resourceslices")),
    ("pod-security", admission.pod_security, ()),
    ("quota", admission.quota, ()),
    ("install", install.our_pods, ("nodes", "daemonsets", "pods")),
    ("device-class", classes.device_classes, ("daemonsets", "deviceclasses")),
    ("shim", install.claims_without_shim, ("nodes", "resourceclaims", "resourceslices", "pods")),
    ("cluster-autoscaler", neighbours.cluster_autoscaler, ("nodes",)),
    ("karpenter", neighbours.karpenter, ("nodes",)),
    ("argo-cd", neighbours.argo_cd, ("daemonsets", "deviceclasses")),
    ("usable-gpus", nodes.usable_gpus, ()),
    ("brake", install.brake, ()),
    ("gpus", nodes.left_out, ()),
    ("cdi-hook", nodes.cdi_hook, ()),
    ("extended-resource", classes.extended_resources, ()),
    ("scheduler", features.scheduler_version, ()),
)
# These have nothing to say of some clusters, such as one in which no driver has published its GPUs.
_MAY_BE_SILENT = ("usable-gpus", "brake", "gpus", "cdi-hook", "extended-resource", "scheduler")


def check_releases(each_release: Sequence[Facts]) -> list[Check]:
    """Each release is judged by its own settings. A conclusion that is true of several is given once."""
    checks = []
    for name, check, needs in _CHECKS:
        judged, true_of = _judged(name, each_release), defaultdict(list)
        for facts in judged:
            for conclusion in _unless_unread(facts, check, needs):
                true_of[replace(conclusion, name=conclusion.name or name)].append(facts)
        if not true_of and name not in _MAY_BE_SILENT:
            true_of[Check(name, Result.UNKNOWN, "no node to look at", "kubectl get nodes")] += judged
        # The check of the gates gives each gate a name of its own.
        for conclusions in group_by(true_of, lambda conclusion: conclusion.name).values():
            checks += [_naming_releases(one, true_of[one], of=len(judged)) for one in conclusions]
    return checks


def _judged(check_name: str, each_release: Sequence[Facts]) -> Sequence[Facts]:
    """Beside an installed release, the shim that an uninstall has left is not a plan to install another."""
    installed = [facts for facts in each_release if facts.is_installed]
    return each_release if check_name in ("install", "shim") or not installed else installed


def _unless_unread(facts: Facts, check: Callable[[Facts], Iterable[Check]], needs: Sequence[str]) -> Iterable[Check]:
    if unread := [resource for resource in needs if not facts.snapshot.knows(resource)]:
        detail = f"you may not list the cluster's {', '.join(unread)}"
        return [unknown(detail, "ask again as someone who may")]
    return check(facts)


def _naming_releases(check: Check, true_of: Sequence[Facts], *, of: int) -> Check:
    releases = tuple(str(facts.release) for facts in true_of if facts.release)
    if releases and (len(true_of) < of or check.result == Result.FAIL):
        check = replace(check, detail=f"release{'s' if len(releases) > 1 else ''} {some(releases)}: {check.detail}")
    return replace(check, releases=releases)
