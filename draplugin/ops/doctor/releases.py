"""The Helm releases of draplugin in a cluster, with the settings and the nodes that their DaemonSets show."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from draplugin.cluster.selectors import is_met
from draplugin.cluster.tolerations import blocking
from draplugin.cluster.types import DaemonSet, JsonObject, Node, Pod, Taint
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.view.components import INSTANCE_LABEL, is_from_chart, role_of, setting_of
from draplugin.ops.view.objects import labels_of, name_of, node_affinity

# For a switch, for --consumable-shares, and for a count with its leading zeros taken off.
_OFF = ("false", "no", "off", "disabled", "")
_ANY_LINUX_NODE = {"kubernetes.io/os": "linux"}


@dataclass(frozen=True)
class InstalledRelease:
    namespace: str
    name: str
    driver_name: str
    # By component. After an uninstall, only the shim's may be left.
    daemonsets: Mapping[str, DaemonSet]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def identity(self) -> dict[str, str]:
        return {"namespace": self.namespace, "name": self.name, "driver_name": self.driver_name}

    def owns(self, pod: Pod) -> bool:
        return (pod["metadata"]["namespace"], _release_name(pod)) == (self.namespace, self.name)

    def setting(self, name: str) -> str | None:
        """A flag of the driver, by the name of its variable. As in the driver, the command line comes first."""
        if "driver" not in self.daemonsets:
            return None
        template = self.daemonsets["driver"]["spec"]["template"]
        value = _last_argument(template["spec"]["containers"][0].get("args") or [], f"--{flag_of(name)}")
        return ((setting_of([template], name) or "") if value is None else value).strip() or None

    def setting_on(self, node: Node, name: str) -> str | None:
        """With what the node's group overrides. A setting that is off is None."""
        matching = (each for each in self._groups if each["nodeSelector"].items() <= labels_of(node).items())
        value = str(next(matching, {}).get("flags", {}).get(flag_of(name), self.setting(name) or "")).strip()
        return None if value.lower().lstrip("0") in _OFF else value

    @cached_property
    def _groups(self) -> list[JsonObject]:
        """None if they are malformed. The driver does not start then, which the check `install` reports."""
        try:
            groups = json.loads(self.setting("NODE_GROUPS") or "[]")
            return [{"nodeSelector": dict(g["nodeSelector"]), "flags": dict(g.get("flags", {}))} for g in groups]
        except (ValueError, LookupError, TypeError):
            return []


def installed_releases(daemonsets: Iterable[DaemonSet]) -> list[InstalledRelease]:
    found: dict[tuple[str, str], dict[str, DaemonSet]] = defaultdict(dict)
    for daemonset in daemonsets:
        if is_from_chart(daemonset) and (role := role_of(daemonset)):
            # From the template, since Argo CD may overwrite this label on the DaemonSet itself.
            name = _release_name(daemonset["spec"]["template"])
            found[daemonset["metadata"]["namespace"], name][role] = daemonset
    return [
        InstalledRelease(namespace, name, _driver_name(by_component), dict(sorted(by_component.items())))
        for (namespace, name), by_component in sorted(found.items())
    ]


def _release_name(pod: Pod) -> str:
    return labels_of(pod).get(INSTANCE_LABEL, "draplugin")


def _driver_name(daemonsets: Mapping[str, DaemonSet]) -> str:
    templates = [daemonsets[component]["spec"]["template"] for component in sorted(daemonsets)]
    return setting_of(templates, "DRIVER_NAME") or DEFAULT_DRIVER_NAME


def flag_of(variable: str) -> str:
    return variable.lower().replace("_", "-")


def _last_argument(arguments: list[str], flag: str) -> str | None:
    value = None
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        if argument == flag:
            value = following
        elif argument.startswith(f"{flag}="):
            value = argument.partition("=")[2]
    return value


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
    terms = node_affinity(daemonset["spec"]["template"]).get("nodeSelectorTerms") or [{}]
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
