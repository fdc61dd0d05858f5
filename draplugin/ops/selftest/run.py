"""Runs the tests, a few at a time, follows their pods and Events, and removes all that it created."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.types import ApiObject, ContainerState, ContainerStateDetail, CoreEvent, Pod
from draplugin.names import selector
from draplugin.ops.selftest.manifests import Manifests
from draplugin.ops.selftest.plan import Result, Row, Target
from draplugin.ops.text import some
from draplugin.ops.view.components import INSTANCE_LABEL
from draplugin.ops.view.objects import condition, container_states, full_name, labels_of, name_of, status_of
from draplugin.ops.view.snapshot import ClusterSnapshot, Lister, collection
from draplugin.timing import wait_until

# A container that waits for any other reason will not start by itself.
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
# The kubelet can ask for a claim before the API server's authorizer knows that it may.
_AUTHORIZER_RACE = "no relationship found between node"
_POLL_SECONDS = 1
_CLEANUP_SECONDS = 90


@dataclass(frozen=True)
class Progress:
    # None while it is under way.
    result: Result | None
    detail: str
    is_unschedulable: bool = False
    # The kubelet would try again only after a minute, unless the pod changes.
    needs_retry: bool = False


def progress(pod: Pod | None, warnings: list[CoreEvent]) -> Progress:
    """`warnings` are the Events of the Job and its pod, newest first."""
    said = {event["reason"]: str(event.get("message")) for event in reversed(warnings)}
    if pod is None:
        refusal = said.get("FailedCreate")
        return Progress(Result.FAILED, refusal) if refusal else Progress(None, "waiting for its pod to be created")
    state: ContainerState = next(iter(container_states(pod)), ContainerState())
    if ended := state.get("terminated"):
        return _outcome(ended)
    if status_of(pod).get("phase") == "Failed":
        return Progress(Result.FAILED, status_of(pod).get("message") or "its pod failed")
    if "running" in state:
        return Progress(None, "running")
    if (waiting := state.get("waiting")) and waiting.get("reason") not in _ON_ITS_WAY:
        message = waiting.get("message", "its container cannot start")
        return Progress(Result.FAILED, f"{waiting.get('reason')}: {message}")
    if failure := said.get("FailedPrepareDynamicResources"):
        is_race = _AUTHORIZER_RACE in failure
        return Progress(None if is_race else Result.FAILED, failure, needs_retry=is_race)
    if pod["spec"].get("nodeName"):
        return Progress(None, said.get("FailedCreatePodSandBox", "starting"))
    scheduled = condition(pod, "PodScheduled")
    is_refused = scheduled.get("reason") == "Unschedulable"
    return Progress(None, scheduled.get("message") or "waiting for the scheduler", is_unschedulable=is_refused)


def _outcome(ended: ContainerStateDetail) -> Progress:
    lines = str(ended.get("message") or "").strip().splitlines()
    if ended["exitCode"] == 0:
        return Progress(Result.PASSED, " ".join(lines))
    if ended["exitCode"] == 2:
        return Progress(Result.FAILED, "the image is of a version with no selftest: give a newer one with --image")
    # Of a crash, the message is the end of the log.
    status = f"it ended with status {ended['exitCode']} ({ended.get('reason')})"
    return Progress(Result.FAILED, " ".join(lines[-3:]) or status)


@dataclass(frozen=True)
class _Test:
    target: Target
    job: ApiObject
    ends_at: float


class Selftest:
    def __init__(self, api: Api, namespace: str, manifests: Manifests, parallel: int) -> None:
        self._api = api
        self._manifests = manifests
        self._parallel = parallel
        self._is_openshift = api.find("/apis/security.openshift.io") is not None
        self._jobs = collection("apis/batch/v1", "jobs", namespace)
        self._pods = collection("api/v1", "pods", namespace)
        self._claims = collection(f"apis/{api.resource_api()}", "resourceclaims", namespace)
        self._events = collection("api/v1", "events", namespace)
        self._ours = {"labelSelector": selector(manifests.labels)}
        self._may_have_created = False
        self.cleanup_command = f"kubectl delete -n {namespace} jobs,pods,resourceclaims -l {selector(manifests.labels)}"

    def run(self, targets: list[Target]) -> Iterator[Row]:
        """A row for each, as its test ends. Call `clean_up` afterwards, however this ends."""
        waiting = list(enumerate(targets))
        running: dict[str, _Test] = {}
        while waiting or running:
            while waiting and len(running) < self._parallel:
                test = self._start(*waiting.pop(0))
                running[name_of(test.job)] = test
            time.sleep(_POLL_SECONDS)
            for name, now in self._look(running).items():
                test = running[name]
                if now.result is None and time.monotonic() > test.ends_at:
                    now = Progress(Result.FAILED, f"no result in {self._manifests.seconds} s; last seen: {now.detail}")
                if now.result:
                    del running[name]
                    self._api.delete(f"{self._jobs}/{name}")
                    yield test.target.row(now.result, now.detail)

    def clean_up(self) -> bool:
        """True once nothing of this run is left."""

        def is_clean() -> bool:
            with suppress(ApiError):
                left = [(path, each) for path in (self._jobs, self._pods, self._claims) for each in self._items(path)]
                for path, each in left:
                    if "deletionTimestamp" not in each["metadata"]:
                        self._api.delete(f"{path}/{name_of(each)}")
                return not left
            return False

        return not self._may_have_created or wait_until(is_clean, _CLEANUP_SECONDS, _POLL_SECONDS)

    def _items(self, path: str) -> list[Any]:
        return list(self._api.items(path, self._ours))

    def _start(self, number: int, target: Target) -> _Test:
        name = f"draplugin-selftest-{self._manifests.labels[INSTANCE_LABEL]}-{number}"
        manifest = self._manifests.job(name, target, is_openshift=self._is_openshift)
        before, self._may_have_created = self._may_have_created, True
        try:
            job = self._api.request("POST", self._jobs, manifest)
        except ApiError as error:
            self._may_have_created = before or error.status is None
            raise
        self._api.request("POST", self._claims, self._manifests.claim(job, target, self._api.resource_api()))
        return _Test(target, job, time.monotonic() + self._manifests.seconds)

    def _look(self, running: dict[str, _Test]) -> dict[str, Progress]:
        """A failure of the API server ends no test before its time."""
        try:
            pods = {labels_of(pod).get("batch.kubernetes.io/job-name"): pod for pod in self._items(self._pods)}
            warnings = ClusterSnapshot(events=Lister(self._api).items(self._events, {"fieldSelector": "type=Warning"}))
            found = {}
            for name, test in running.items():
                pod = pods.get(name)
                found[name] = progress(pod, warnings.events_of(pod or test.job))
                if pod and found[name].needs_retry:
                    retry = {"metadata": {"annotations": {"draplugin/retry": str(time.time())}}}
                    self._api.request("PATCH", f"{self._pods}/{name_of(pod)}", retry)
            return found | dict(self._taken({name: running[name] for name in found if found[name].is_unschedulable}))
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                raise
            return dict.fromkeys(running, Progress(None, str(error)))

    def _taken(self, unschedulable: dict[str, _Test]) -> Iterator[tuple[str, Progress]]:
        """Those whose GPU a workload has been given since the selftest began."""
        snapshot = ClusterSnapshot(claims=Lister(self._api).dra("resourceclaims") if unschedulable else [])
        for name, test in unschedulable.items():
            devices = snapshot.devices_on(self._manifests.driver_name, test.target.node)
            parts = (device for device in devices if test.target.name in (device.name, device.gpu))
            claims = (holder.claim for part in parts for holder in part.users)
            if others := [full_name(claim) for claim in claims if name_of(claim) != name]:
                yield name, Progress(Result.SKIPPED, f"taken meanwhile by claim {some(others)}")
