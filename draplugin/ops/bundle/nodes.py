"""Asks one node for its pods' logs, and for its state and journal."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from draplugin.cluster.api import Api
from draplugin.cluster.types import Node, Pod
from draplugin.errors import Problem
from draplugin.ops.bundle.archive import File, Gap, Part
from draplugin.ops.bundle.cluster import Scope
from draplugin.ops.bundle.scrub import Scrubber
from draplugin.ops.threads import start
from draplugin.ops.view.components import Component, driver_name_of, role_of
from draplugin.ops.view.objects import condition, full_name, name_of, status_of
from draplugin.timing import Deadline

T = TypeVar("T")

_MOST_LOG_BYTES = 16 << 20
# Best first. Each has the node's state directory.
_CAN_READ_THE_JOURNAL = ("driver", "shim")


@dataclass(frozen=True)
class NodeReader:
    api: Api
    scope: Scope
    scrub: Scrubber

    def read_node(self, name: str, node: Node | None, pods: Sequence[Pod]) -> list[Part]:
        """Whatever can be had within the scope's time. `node` is None if it is not known."""
        if node and condition(node, "Ready").get("status") == "Unknown":
            return [Gap(f"the logs and journal of node {name}", "its kubelet has stopped reporting")]
        deadline = Deadline(self.scope.seconds)
        # All at once, so that one which hangs does not take the others' time.
        logs = [start(partial(self.read_logs, pod, ("nodes", name), deadline)) for pod in pods]
        drivers = sorted(set(filter(None, map(driver_name_of, pods))))
        states = [start(partial(self._read_state, name, driver, pods, deadline)) for driver in drivers]
        if not states:
            return [Gap(f"the logs and journal of node {name}", "none of our pods was found there")]
        return [part for future in (*logs, *states) for part in future.result()]

    def read_logs(self, pod: Pod, directory: tuple[str, ...], deadline: Deadline) -> list[Part]:
        """Of our own container only: a sidecar that was injected may log anything."""
        container = role_of(pod)
        statuses = status_of(pod).get("containerStatuses") or []
        has_restarted = any(each["name"] == container and each.get("restartCount") for each in statuses)
        path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name_of(pod)}/log"
        query = {"container": container, "tailLines": str(self.scope.lines), "limitBytes": str(_MOST_LOG_BYTES)}
        parts: list[Part] = []
        for previous in (False, True) if has_restarted else (False,):
            what = f"the {'previous ' if previous else ''}log of pod {full_name(pod)}"
            try:
                text = _within(deadline.remaining(), partial(self.api.text, path, query | {"previous": str(previous)}))
            except Problem as error:
                parts.append(Gap(what, str(error)))
                continue
            name = f"{pod['metadata']['namespace']}_{name_of(pod)}{'.previous' if previous else ''}.log"
            parts.append(File((*directory, name), self.scrub(text)))
            if len(text.encode()) >= _MOST_LOG_BYTES:
                parts.append(Gap(f"the end of {what}", f"it has over {_MOST_LOG_BYTES >> 20} MiB: lower --tail"))
        return parts

    def _read_state(self, node: str, driver: str, pods: Sequence[Pod], deadline: Deadline) -> list[Part]:
        running = [pod for pod in pods if driver_name_of(pod) == driver and Component(pod).is_running]
        candidates = [pod for role in _CAN_READ_THE_JOURNAL for pod in running if role_of(pod) == role]
        command = ["draplugin", "status", "--local", "--output=json", f"--journal={self.scope.lines}"]
        failures = []
        for index, pod in enumerate(candidates):
            seconds = deadline.remaining() / (len(candidates) - index)
            where = pod["metadata"]["namespace"], name_of(pod), role_of(pod)
            try:
                # The exec is given longer, so that a timeout is not taken for an answer that was cut off.
                _, output, errors = _within(seconds, partial(self.api.execute, *where, command, seconds + 1))
                return list(self._state_files(("nodes", node, driver), output, errors))
            except Problem as error:
                failures.append(f"through the {role_of(pod)}, {error}")
        why = "; ".join(failures) or "neither its driver nor its shim runs"
        by_hand = f"on the node, 'sudo draplugin status --local --driver-name {driver}' shows it"
        return [Gap(f"the journal of node {node}", f"{why}; {by_hand}")]

    def _state_files(self, directory: tuple[str, ...], output: str, errors: str) -> Iterator[File]:
        try:
            state = _scrubbed(json.loads(output), self.scrub)
            journal = list(state.pop("journal"))
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise Problem(errors.strip().rpartition("\n")[2] or "the answer is cut off, or is not JSON") from error
        yield File.of_json((*directory, "status.json"), state)
        yield File((*directory, "journal.jsonl"), "".join(json.dumps(entry) + "\n" for entry in journal))


def _scrubbed(value: Any, scrub: Scrubber) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(each, scrub) for key, each in value.items()}
    if isinstance(value, list):
        return [_scrubbed(each, scrub) for each in value]
    return scrub(value) if isinstance(value, str) else value


def _within(seconds: float, call: Callable[[], T]) -> T:
    try:
        return start(call).result(seconds)
    except TimeoutError:
        raise Problem(f"there was no answer in {seconds:.0f} s (see --timeout)") from None
