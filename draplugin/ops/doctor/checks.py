"""The checks, in the order in which they are shown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from draplugin.ops.doctor import admission, argo_cd, autoscalers, classes, extended, features, gpus, install, nodes
from draplugin.ops.doctor.model import Check, Facts, Result
from draplugin.ops.text import some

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
    ("cluster-autoscaler", autoscalers.cluster_autoscaler, ("nodes",)),
    ("karpenter", autoscalers.karpenter, ("nodes",)),
    ("argo-cd", argo_cd.argo_cd, ("daemonsets", "deviceclasses")),
)
# These have nothing to say of some clusters, such as one in which no driver has published its GPUs.
_REPORTED = {
    "gpus": gpus.left_out,
    "cdi-hook": gpus.cdi_hook,
    "extended-resource": extended.extended_resources,
    "scheduler": features.scheduler_version,
}


def run_checks(facts: Facts) -> list[Check]:
    return check_releases([facts])


def check_releases(each_release: Sequence[Facts]) -> list[Check]:
    """Each release is judged by its own settings. A conclusion that is true of several is given once."""
    conclusions = []
    for name, check, needs in _CHECKS:
        judged = _judged(name, each_release)
        found = [(each, facts) for facts in judged for each in _unless_unread(facts, name, check, needs)]
        no_node = Check(name, Result.UNKNOWN, "no node to look at", "kubectl get nodes")
        conclusions += found or [(no_node, facts) for facts in judged]
    for name, report in _REPORTED.items():
        conclusions += [(each, facts) for facts in _judged(name, each_release) for each in report(facts)]
    true_of: dict[str, dict[Check, list[Facts]]] = defaultdict(lambda: defaultdict(list))
    for conclusion, facts in conclusions:
        true_of[conclusion.name][conclusion].append(facts)
    return [
        _naming_releases(conclusion, releases, is_of_all=len(releases) == len(_judged(conclusion.name, each_release)))
        for of_one_name in true_of.values()
        for conclusion, releases in of_one_name.items()
    ]


def _judged(check_name: str, each_release: Sequence[Facts]) -> Sequence[Facts]:
    """Beside an installed release, the shim that an uninstall has left is not a plan to install another."""
    installed = [facts for facts in each_release if facts.is_installed]
    return each_release if check_name in ("install", "shim") or not installed else installed


def _unless_unread(
    facts: Facts, name: str, check: Callable[[Facts], Iterable[Check]], needs: Sequence[str]
) -> Iterable[Check]:
    if unread := [resource for resource in needs if not facts.snapshot.knows(resource)]:
        detail = f"you may not list the cluster's {', '.join(unread)}"
        return [Check(name, Result.UNKNOWN, detail, "ask again as someone who may")]
    return check(facts)


def _naming_releases(check: Check, true_of: Sequence[Facts], *, is_of_all: bool) -> Check:
    releases = tuple(str(facts.release) for facts in true_of if facts.release)
    if releases and (not is_of_all or check.result == Result.FAIL):
        check = replace(check, detail=f"release{'s' if len(releases) > 1 else ''} {some(releases)}: {check.detail}")
    return replace(check, releases=releases)
