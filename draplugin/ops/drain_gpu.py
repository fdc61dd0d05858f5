"""The part of `draplugin gpu drain` that follows the cordon: moving one GPU's pods off it."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from draplugin.cluster.api import Api
from draplugin.cluster.claims import is_shared_by_name
from draplugin.cluster.node_taint import DRAIN_RENEWAL_SECONDS, set_taint
from draplugin.cluster.types import AllocationResult, ResourceClaim
from draplugin.driver.devices import gpu_of
from draplugin.loops import Loop
from draplugin.names import draining_taint_key
from draplugin.ops.view.devices import join_devices
from draplugin.ops.view.objects import full_name
from draplugin.ops.view.snapshot import Lister
from draplugin.ops.workloads import Workload, claims_with, evict_all, workloads_with

_POLL_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class GpuDrain:
    api: Api
    driver_name: str
    node: str
    gpu: str
    say: Callable[[str], None]

    def run(self, seconds: float) -> bool:
        """True once no claim and no device plugin's pod has the GPU, other than for admin access."""
        end, is_tainted, key = time.monotonic() + seconds, False, draining_taint_key(self.driver_name, self.gpu)

        def renew_taint() -> float:
            set_taint(self.api, self.node, key, wanted=True, value=secrets.token_hex(4))
            return DRAIN_RENEWAL_SECONDS

        renewing = Loop("renewing the node's taint", renew_taint)
        try:
            while True:
                # Each round looks again, for pods that the scheduler placed before it saw the cordon.
                claims = self._claims()
                if not (claims or self._workloads()) or time.monotonic() >= end:
                    break
                if not is_tainted and (shared := [full_name(each) for each in claims if is_shared_by_name(each)]):
                    self.say(
                        f"Pods share claim {', '.join(shared)} by name, so their replacements would get this GPU "
                        f"again. Until the claim has moved, node {self.node} has the taint {key}."
                    )
                    renew_taint()
                    renewing.start()
                    is_tainted = True
                time.sleep(_POLL_SECONDS)
                evict_all(self.api, self._workloads(), self._workloads, end - time.monotonic(), self.say)
        finally:
            if is_tainted:
                renewing.stop()
                set_taint(self.api, self.node, key, wanted=False)
        for claim in claims:
            pods = ", ".join(map(str, workloads_with(self.api, [claim], self.node))) or "no pod"
            self.say(f"Claim {full_name(claim)} still has {self.gpu}, for {pods}.")
        for claim in claims_with(self.api, lambda result: self._is_on_gpu(result) and bool(result.get("adminAccess"))):
            self.say(f"Claim {full_name(claim)} has admin access, so its pods stay. A reset waits for them too.")
        for pod in (old_pods := workloads_with(self.api, [], self.node, self._plugin_pods())):
            self.say(f"Pod {pod} still has {self.gpu}, from a device plugin.")
        return not (claims or old_pods)

    def _plugin_pods(self) -> list[str]:
        query = {"fieldSelector": f"spec.nodeName={self.node},spec.driver={self.driver_name}"}
        slices = Lister(self.api).items(f"/apis/{self.api.resource_api()}/resourceslices", query)
        gpu = join_devices(slices, []).get((self.driver_name, self.node, self.gpu))
        return [pod["uid"] for pod in gpu.note.get("pluginPods", [])] if gpu else []

    def _is_on_gpu(self, result: AllocationResult) -> bool:
        return (result["driver"], result["pool"], gpu_of(result["device"])) == (self.driver_name, self.node, self.gpu)

    def _claims(self) -> list[ResourceClaim]:
        return list(claims_with(self.api, lambda result: self._is_on_gpu(result) and not result.get("adminAccess")))

    def _workloads(self) -> list[Workload]:
        return workloads_with(self.api, self._claims(), self.node, self._plugin_pods())
