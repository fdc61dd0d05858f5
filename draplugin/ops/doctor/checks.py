"""The checks, in the order in which they are shown."""

from draplugin.ops.doctor import admission, argo_cd, autoscalers, features, gpus, install, nodes
from draplugin.ops.doctor.model import Check, Facts, Result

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
    ("shim", install.claims_without_shim, ("nodes", "resourceclaims", "resourceslices", "pods")),
    ("cluster-autoscaler", autoscalers.cluster_autoscaler, ("nodes",)),
    ("karpenter", autoscalers.karpenter, ("nodes",)),
    ("argo-cd", argo_cd.argo_cd, ("daemonsets", "deviceclasses")),
)
# These have nothing to say until a driver has published its GPUs.
_REPORTED = (gpus.left_out, gpus.cdi_hook)


def run_checks(facts: Facts) -> list[Check]:
    checks = []
    for name, check, needs in _CHECKS:
        if unread := [resource for resource in needs if not facts.snapshot.knows(resource)]:
            fix = "ask again as someone who may"
            checks.append(Check(name, Result.UNKNOWN, f"you may not list the cluster's {', '.join(unread)}", fix))
        else:
            checks += list(check(facts)) or [Check(name, Result.UNKNOWN, "no node to look at", "kubectl get nodes")]
    return checks + [found for check in _REPORTED for found in check(facts)]
