"""The Helm releases of draplugin in a cluster, and each one's settings, as its DaemonSets show them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from draplugin.cluster.types import DaemonSet, JsonObject, Node, Pod
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.uninstall.helm import APP_LABEL, driver_name_of, setting_of
from draplugin.ops.view.objects import labels_of

INSTANCE_LABEL = "app.kubernetes.io/instance"
COMPONENT_LABEL = "app.kubernetes.io/component"

# For a switch, for --consumable-shares, and for a count with its leading zeros taken off.
_OFF = ("false", "no", "off", "disabled", "")


@dataclass(frozen=True)
class InstalledRelease:
    namespace: str
    name: str
    driver_name: str
    # By component. After an uninstall, only the shim's may be left.
    daemonsets: Mapping[str, DaemonSet]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def owns(self, pod: Pod) -> bool:
        return (pod["metadata"]["namespace"], _release_name(pod)) == (self.namespace, self.name)

    def setting(self, name: str) -> str | None:
        """A flag of the driver, by the name of its variable. As in the driver, the command line comes first."""
        if "driver" not in self.daemonsets:
            return None
        template = self.daemonsets["driver"]["spec"]["template"]
        value = _last_argument(template["spec"]["containers"][0].get("args") or [], f"--{_flag(name)}")
        return ((setting_of([template], name) or "") if value is None else value).strip() or None

    def setting_on(self, node: Node, name: str) -> str | None:
        """With what the node's group overrides. A setting that is off is None."""
        matching = (each for each in self._groups if each["nodeSelector"].items() <= labels_of(node).items())
        value = str(next(matching, {}).get("flags", {}).get(_flag(name), self.setting(name) or "")).strip()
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
        labels = labels_of(daemonset)
        if APP_LABEL.items() <= labels.items() and COMPONENT_LABEL in labels:
            # From the template, since Argo CD may overwrite this label on the DaemonSet itself.
            name = _release_name(daemonset["spec"]["template"])
            found[daemonset["metadata"]["namespace"], name][labels[COMPONENT_LABEL]] = daemonset
    return [
        InstalledRelease(namespace, name, _driver_name(by_component), dict(sorted(by_component.items())))
        for (namespace, name), by_component in sorted(found.items())
    ]


def _release_name(pod: Pod) -> str:
    return labels_of(pod).get(INSTANCE_LABEL, "draplugin")


def _driver_name(daemonsets: Mapping[str, DaemonSet]) -> str:
    templates = [daemonsets[component]["spec"]["template"] for component in sorted(daemonsets)]
    return driver_name_of(templates) or DEFAULT_DRIVER_NAME


def _flag(variable: str) -> str:
    return variable.lower().replace("_", "-")


def _last_argument(arguments: list[str], flag: str) -> str | None:
    value = None
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        if argument == flag:
            value = following
        elif argument.startswith(f"{flag}="):
            value = argument.partition("=")[2]
    return value
