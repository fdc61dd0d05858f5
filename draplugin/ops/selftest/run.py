"""Runs the tests, a few at a time, and removes all that it created."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.claims import results_of
from draplugin.cluster.types import ApiObject
from draplugin.driver.devices import gpu_of
from draplugin.names import selector
from draplugin.ops.selftest.manifests import Manifests
from draplugin.ops.selftest.plan import Result, Row, Target
from draplugin.ops.selftest.progress import Progress, progress
from draplugin.ops.text import some
from draplugin.ops.view.objects import full_name, last_seen, name_of
from draplugin.ops.view.snapshot import Lister, collection
from draplugin.timing import wait_until

_POLL_SECONDS = 1
_CLEANUP_SECONDS = 90


def new_labels() -> dict[str, str]:
    # Not the chart's name, which would make these pods look like a part of a Helm release.
    return {"app.kubernetes.io/name": "draplugin-selftest", "app.kubernetes.io/instance": secrets.token_hex(4)}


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
        self._jobs = collection("apis/batch/v1", "jobs", namespace)
        self._pods = collection("api/v1", "pods", namespace)
        self._claims = collection(f"apis/{manifests.resource_api}", "resourceclaims", namespace)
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
        name = f"draplugin-selftest-{self._manifests.labels['app.kubernetes.io/instance']}-{number}"
        before, self._may_have_created = self._may_have_created, True
        try:
            job = self._api.request("POST", self._jobs, self._manifests.job(name, target))
        except ApiError as error:
            self._may_have_created = before or error.status is None
            raise
        self._api.request("POST", self._claims, self._manifests.claim(job, target))
        return _Test(target, job, time.monotonic() + self._manifests.seconds)

    def _look(self, running: dict[str, _Test]) -> dict[str, Progress]:
        """A failure of the API server ends no test before its time."""
        try:
            pods = {
                pod["metadata"]["labels"].get("batch.kubernetes.io/job-name"): pod for pod in self._items(self._pods)
            }
            warnings = defaultdict(list)
            events = Lister(self._api).items(self._events, {"fieldSelector": "type=Warning"})
            for event in sorted(events, key=last_seen, reverse=True):
                warnings[event["involvedObject"].get("uid")].append(event)
            found = {}
            for name, test in running.items():
                pod = pods.get(name)
                found[name] = progress(pod, warnings[(pod or test.job)["metadata"]["uid"]])
                if pod and found[name].needs_retry:
                    retry = {"metadata": {"annotations": {"draplugin/retry": str(time.time())}}}
                    self._api.request("PATCH", f"{self._pods}/{name_of(pod)}", retry)
            return found | self._taken({name: running[name] for name in found if found[name].is_unschedulable})
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                raise
            return dict.fromkeys(running, Progress(None, str(error)))

    def _taken(self, unschedulable: dict[str, _Test]) -> dict[str, Progress]:
        """Those whose GPU a workload has been given since the selftest began."""
        holders = defaultdict(list)
        for claim in Lister(self._api).dra("resourceclaims") if unschedulable else ():
            for result in results_of(claim):
                if result["driver"] == self._manifests.driver_name and not result.get("adminAccess"):
                    for device in {result["device"], gpu_of(result["device"])}:
                        holders[result["pool"], device].append(claim)
        return {
            name: Progress(Result.SKIPPED, f"taken meanwhile by claim {some(others)}")
            for name, test in unschedulable.items()
            if (
                others := [
                    full_name(each) for each in holders[test.target.node, test.target.name] if name_of(each) != name
                ]
            )
        }
