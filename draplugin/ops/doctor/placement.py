"""Which nodes a DaemonSet is for, and the labels that would make a node one of them."""

import shlex
from collections.abc import Mapping

from draplugin.cluster.selectors import is_met
from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import DaemonSet, JsonObject, Node, Taint
from draplugin.ops.view.objects import labels_of, name_of

_ANY_LINUX_NODE = {"kubernetes.io/os": "linux"}


def selects(daemonset: DaemonSet, node: Node) -> bool:
    return not untolerated(daemonset, node) and not _fewest_unmet(daemonset, labels_of(node), name_of(node))


def untolerated(daemonset: DaemonSet, node: Node) -> list[Taint]:
    # The DaemonSet controller adds tolerations for the taints that tell of a node's condition.
    taints = (each for each in node["spec"].get("taints") or [] if not each["key"].startswith("node.kubernetes.io/"))
    return blocking(taints, daemonset["spec"]["template"]["spec"].get("tolerations") or [])


def how_to_select(daemonset: DaemonSet, node: Node | None = None) -> str:
    """What would bring the DaemonSet's pod to this node, or with None to any."""
    if node and (taints := untolerated(daemonset, node)):
        return f"add the taint {taints[0]['key']} to the release's tolerations"
    unmet = _fewest_unmet(daemonset, labels_of(node) if node else _ANY_LINUX_NODE, "")
    changes = list(map(_label_change, unmet))
    if not changes or None in changes:
        return "compare the node's labels and taints with the release's nodeSelector, affinity and tolerations"
    overwrite = ["--overwrite"] if node and any(each["key"] in labels_of(node) for each in unmet) else []
    return shlex.join(["kubectl", "label", "node", "NODE", *overwrite, *filter(None, changes)])


def _fewest_unmet(daemonset: DaemonSet, labels: Mapping[str, str], node_name: str) -> list[JsonObject]:
    """The requirements that the node fails: those of the nodeSelector, and of the affinity's nearest term."""
    spec = daemonset["spec"]["template"]["spec"]
    selector = [{"key": k, "operator": "In", "values": [v]} for k, v in (spec.get("nodeSelector") or {}).items()]
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    terms = (affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}).get("nodeSelectorTerms") or [{}]
    values = {**labels, "metadata.name": node_name}
    alternatives = ([*selector, *term.get("matchExpressions", []), *term.get("matchFields", [])] for term in terms)
    return min(([each for each in wanted if not is_met(each, values)] for wanted in alternatives), key=len)


def _label_change(requirement: JsonObject) -> str | None:
    """As an argument of `kubectl label`. None where a label is not the answer."""
    key, operator = requirement["key"], requirement["operator"]
    if key in ("metadata.name", "kubernetes.io/os", "kubernetes.io/arch", "kubernetes.io/hostname"):
        return None
    if operator == "In":
        return f"{key}={requirement['values'][0]}"
    return {"Exists": f"{key}=true", "NotIn": f"{key}-", "DoesNotExist": f"{key}-"}.get(operator)
