"""Our own pods on a node, the driver and the shim, as the API shows them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from draplugin.cluster.api import Api, ApiError, Object
from draplugin.ops.kept import APP_LABEL, driver_name_of
from draplugin.ops.objects import container_states, is_ready, labels_of, name_of

_LOG_LINES = 2000


class PartState(StrEnum):
    """Best first."""

    READY = "Ready"
    DRAINING = "Draining"
    NOT_READY = "NotReady"
    DOWN = "Down"
    MISSING = "Missing"


@dataclass(frozen=True)
class Part:
    pod: Object | None = None

    @property
    def state(self) -> PartState:
        if self.pod is None:
            return PartState.MISSING
        if not any("running" in state for state in container_states(self.pod)):
            return PartState.DOWN
        if "deletionTimestamp" in self.pod["metadata"]:
            return PartState.DRAINING
        return PartState.READY if is_ready(self.pod) else PartState.NOT_READY

    @property
    def is_running(self) -> bool:
        return self.state not in (PartState.DOWN, PartState.MISSING)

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


def is_part(pod: Object) -> bool:
    labels = labels_of(pod)
    return APP_LABEL.items() <= labels.items() and labels.get("app.kubernetes.io/component") in ("driver", "shim")


def index_parts(pods: Iterable[Object]) -> dict[tuple[str, str, str], Part]:
    """By driver name, node and component. Of the two pods of a rollout, the one in the better state."""
    worst_first = sorted(filter(is_part, pods), key=lambda pod: -list(PartState).index(Part(pod).state))
    return {
        (driver_name, node, labels_of(pod)["app.kubernetes.io/component"]): Part(pod)
        for pod in worst_first
        if (driver_name := driver_name_of([pod])) and (node := pod["spec"].get("nodeName"))
    }


def read_log(api: Api, part: Part) -> list[str]:
    """The end of its log, in either format; nothing if it cannot be had."""
    if part.pod is None:
        return []
    path = f"/api/v1/namespaces/{part.pod['metadata']['namespace']}/pods/{name_of(part.pod)}/log"
    query = {"container": part.pod["spec"]["containers"][0]["name"], "tailLines": str(_LOG_LINES)}
    try:
        return [text for line in api.text(path, query).splitlines() for text in _texts(line)]
    except ApiError:
        return []


def _texts(line: str) -> list[str]:
    try:
        return [str(value) for value in json.loads(line).values()]
    except (ValueError, AttributeError):
        return [line]
