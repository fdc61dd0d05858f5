"""Our own pods on a node, the driver, the shim and any MPS pod, as the API shows them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.types import ApiObject, Pod
from draplugin.names import selector
from draplugin.ops.view.objects import container_states, is_ready, labels_of, name_of
from draplugin.reasons import NOT_OFFERING, Message, parse

APP_LABEL = {"app.kubernetes.io/name": "draplugin"}
COMPONENT_LABEL = "app.kubernetes.io/component"
INSTANCE_LABEL = "app.kubernetes.io/instance"
# The query for all of the chart's objects.
OURS = {"labelSelector": selector(APP_LABEL)}

_LOG_LINES = 2000
_ON_NODES = ("driver", "shim", "mps")


class ComponentState(StrEnum):
    """Best first."""

    READY = "Ready"
    DRAINING = "Draining"
    NOT_READY = "NotReady"
    DOWN = "Down"
    MISSING = "Missing"


@dataclass(frozen=True)
class Component:
    pod: Pod | None = None

    @property
    def state(self) -> ComponentState:
        if self.pod is None:
            return ComponentState.MISSING
        if not any("running" in state for state in container_states(self.pod)):
            return ComponentState.DOWN
        if "deletionTimestamp" in self.pod["metadata"]:
            return ComponentState.DRAINING
        return ComponentState.READY if is_ready(self.pod) else ComponentState.NOT_READY

    @property
    def rank(self) -> int:
        """The lower, the better its state."""
        return list(ComponentState).index(self.state)

    @property
    def is_running(self) -> bool:
        return self.state not in (ComponentState.DOWN, ComponentState.MISSING)

    @property
    def why_down(self) -> str:
        """Such as CrashLoopBackOff."""
        states = container_states(self.pod) if self.pod else []
        reasons = ((state.get("waiting") or state.get("terminated") or {}).get("reason") for state in states)
        return next(filter(None, reasons), "")

    @property
    def label(self) -> str:
        return f"{self.state} ({self.why_down})" if self.why_down else str(self.state)

    def kubectl(self, verb: str) -> str:
        assert self.pod
        return f"kubectl {verb} -n {self.pod['metadata']['namespace']} pod/{name_of(self.pod)}"


def is_from_chart(found: ApiObject) -> bool:
    return APP_LABEL.items() <= labels_of(found).items()


def role_of(found: ApiObject) -> str:
    """Such as driver or retirer. It is the name of a pod's container too."""
    return labels_of(found).get(COMPONENT_LABEL, "")


def is_component(pod: Pod) -> bool:
    return is_from_chart(pod) and role_of(pod) in _ON_NODES


def only_part(part: str) -> dict[str, str]:
    """The query for one component's objects."""
    return {"labelSelector": selector(APP_LABEL | {COMPONENT_LABEL: part})}


def driver_name_of(pod: Pod) -> str | None:
    return setting_of([pod], "DRIVER_NAME")


def setting_of(pods: list[Pod], name: str) -> str | None:
    """A flag's value, as the chart puts it in the environment of these pods or pod templates."""
    variables = (variable for pod in pods for variable in pod["spec"]["containers"][0].get("env", []))
    values = (variable.get("value") for variable in variables if variable["name"] == f"DRAPLUGIN_{name}")
    return value.replace("$$", "$") if (value := next(values, None)) else None


def index_components(pods: Iterable[Pod]) -> dict[tuple[str, str, str], Component]:
    """By driver name, node and component. Of the two pods of a rollout, the one in the better state."""
    worst_first = sorted(filter(is_component, pods), key=lambda pod: -Component(pod).rank)
    return {
        (driver_name, node, role_of(pod)): Component(pod)
        for pod in worst_first
        if (driver_name := driver_name_of(pod)) and (node := pod["spec"].get("nodeName"))
    }


def read_log(api: Api, component: Component) -> list[str]:
    """The end of its log, in either format; nothing if it cannot be had."""
    if component.pod is None:
        return []
    path = f"/api/v1/namespaces/{component.pod['metadata']['namespace']}/pods/{name_of(component.pod)}/log"
    query = {"container": component.pod["spec"]["containers"][0]["name"], "tailLines": str(_LOG_LINES)}
    try:
        return [text for line in api.text(path, query).splitlines() for text in _texts(line)]
    except ApiError:
        return []


def why_not_offering(log: Sequence[str]) -> Message:
    """The latest reason in a driver's log for offering no GPU; an empty message if it has none."""
    messages = map(parse, reversed(log))
    return next((message for message in messages if message.reason in NOT_OFFERING), Message(None, ""))


def _texts(line: str) -> list[str]:
    try:
        return [str(value) for value in json.loads(line).values()]
    except (ValueError, AttributeError):
        return [line]
