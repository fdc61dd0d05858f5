"""Finishes an uninstall with the operator's credentials. It evicts pods only when it is asked to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.types import Pod
from draplugin.errors import Problem
from draplugin.names import OUR_LABEL, selector
from draplugin.ops.uninstall.helm import Release, label
from draplugin.ops.view.components import driver_name_of, only_part, setting_of
from draplugin.ops.workloads import Workload, evict_all, workloads_of
from draplugin.timing import wait_until

_POLL_SECONDS = 1


@dataclass(frozen=True)
class Uninstall:
    api: Api
    release: Release
    seconds: float
    say: Callable[[str], None]

    def run(self, *, evict: bool) -> bool:
        """For a release whose driver is gone. True if nothing of it is left."""
        shims = self.release.shim_pods(self.api)
        if driver_name := setting_of(shims, "DRIVER_NAME"):
            self._remove_slices(driver_name)
            workloads = self._keeping_the_shim(driver_name, shims)
            if evict:
                look = partial(workloads_of, self.api, driver_name)
                workloads = evict_all(self.api, workloads, look, self.seconds, self.say)
            if workloads:
                self.say(f"The shim in namespace {self.release.namespace} stays for these pods:")
                for workload in workloads:
                    self.say(f"  {workload} on {workload.node}{', terminating' if workload.terminating else ''}")
                self.say("It goes by itself after the last." + ("" if evict else " To evict them, add --evict."))
                return False
        return self._remove_kept()

    def _keeping_the_shim(self, driver_name: str, shims: list[Pod]) -> list[Workload]:
        """Not the pods of a node that has no shim of ours, or where some other driver of this name is at work."""
        slices = self.api.items(self._slices, {"fieldSelector": f"spec.driver={driver_name}"})
        nodes = {pod["spec"].get("nodeName") for pod in shims} - {found["spec"].get("nodeName") for found in slices}
        return [workload for workload in workloads_of(self.api, driver_name) if workload.node in nodes]

    @property
    def _slices(self) -> str:
        return f"/apis/{self.api.resource_api()}/resourceslices"

    def _remove_slices(self, driver_name: str) -> None:
        """Stale slices would draw evicted pods straight back. Those of a newer install are not stale."""
        drivers = self.api.items("/apis/apps/v1/daemonsets", only_part("driver"))
        if not any(driver_name_of(driver["spec"]["template"]) == driver_name for driver in drivers):
            query = {"fieldSelector": f"spec.driver={driver_name}", "labelSelector": selector(OUR_LABEL)}
            for found in list(self.api.items(self._slices, query)):
                self._remove(f"{self._slices}/{found['metadata']['name']}")

    def _remove_kept(self) -> bool:
        # Safe even if the API hides a claim, as after a force-deletion: a shim pod drains before it exits.
        shim, *rest = self.release.kept
        self._remove(shim)
        if not wait_until(lambda: not self.release.shim_pods(self.api), self.seconds, _POLL_SECONDS):
            for pod in self.release.shim_pods(self.api):
                self.say(f"Pod {pod['metadata']['name']} is still draining its node; its log says what for.")
            return False
        for path in rest:
            self._remove(path)
        self.say(f"Nothing of {self.release.prefix} in namespace {self.release.namespace} is left.")
        return True

    def _remove(self, path: str) -> None:
        while found := self.api.find(path):
            try:
                if not self.release.delete(self.api, path, found):
                    raise Problem(f"{self.release.prefix} has been installed again, so nothing more is removed")
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise
            else:
                self.say(f"Removed {label(path)}.")
                return
