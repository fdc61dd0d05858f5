"""The retirer: once the driver is uninstalled and no node needs its shim, removes all that was kept.

It can create nothing, so it must never delete what a new install has adopted. It therefore notes each
object's version, then checks that there is no install, and deletes only that version.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from draplugin.cluster.api import Api, unless_gone
from draplugin.cluster.types import ApiObject, DaemonSet, ObjectReference, Pod
from draplugin.logs import ChangeLogger
from draplugin.ops.text import some
from draplugin.ops.uninstall.helm import Release, label
from draplugin.ops.view.components import Component

log = logging.getLogger(__name__)

_INSTALLED_SECONDS = 10
_WAITING_SECONDS = 3


class Retirer:
    def __init__(self, api: Api, release: Release) -> None:
        self._api = api
        self._release = release
        self._state_log = ChangeLogger(log)

    def step(self) -> float:
        """Do what can be done now, and return the seconds until it is worth looking again."""
        release = self._release
        if release.is_installed(self._api):
            self._state_log.say("the driver is installed, so there is nothing to do", logging.INFO)
            return _INSTALLED_SECONDS
        shim, pods = self._api.find(release.shim), release.shim_pods(self._api)
        if reason := _why_needed(shim, pods):
            self._state_log.say(f"keeping the shim: {reason}", logging.INFO)
        elif shim:
            self._delete({release.shim: shim})
        elif self._delete(self._read(release.shim_support)):
            self._delete_myself()
        return _WAITING_SECONDS

    def _read(self, paths: Iterable[str]) -> dict[str, ApiObject]:
        return {path: found for path in paths if (found := self._api.find(path))}

    def _delete(self, objects: dict[str, ApiObject]) -> bool:
        for path, found in objects.items():
            if not self._release.delete(self._api, path, found):
                return False
            log.info("deleted %s", label(path))
        return True

    def _delete_myself(self) -> None:
        """Deleting any one of its permissions would cost it the right to delete the rest.

        So they are first made dependents of its ClusterRole, and go with that.
        """
        release = self._release
        mine = self._read([release.retirer, release.retirer_role])
        role = mine[release.retirer_role]
        name, uid = role["metadata"]["name"], role["metadata"]["uid"]
        self._set_owners([{"apiVersion": role["apiVersion"], "kind": role["kind"], "name": name, "uid": uid}])
        deleted = False
        try:
            deleted = self._delete(mine)
        finally:
            if not deleted:
                self._set_owners(None)

    def _set_owners(self, owners: list[ObjectReference] | None) -> None:
        for path in self._release.retirer_support:
            with unless_gone():
                self._api.request("PATCH", path, {"metadata": {"ownerReferences": owners}})


def _why_needed(shim: DaemonSet | None, pods: list[Pod]) -> str | None:
    if shim is None:
        # Leaving pods still use their permissions, to withdraw slices.
        return "its pods are leaving" if pods else None
    status = shim.get("status") or {}
    nodes = {pod["spec"].get("nodeName") for pod in pods}
    if status.get("observedGeneration") is None or len(nodes) < status["desiredNumberScheduled"]:
        return "some nodes have no shim pod to ask"
    # After a bad upgrade a node also has a pod that will never start. It is enough to ask the one that runs.
    with_shim = {pod["spec"].get("nodeName") for pod in pods if Component(pod).is_running}
    to_ask = [pod for pod in pods if Component(pod).is_running or pod["spec"].get("nodeName") not in with_shim]
    with ThreadPoolExecutor(32) as threads:
        return some(filter(None, threads.map(_ask, to_ask)), "; ") or None


def _ask(pod: Pod) -> str | None:
    """Only the node knows which claims its kubelet has yet to unprepare. No answer counts as "needed"."""
    node, address = pod["spec"].get("nodeName", "a node"), pod["status"].get("podIP")
    if not address:
        return f"on {node}, the shim has not started"
    connection = HTTPConnection(address, pod["spec"]["containers"][0]["ports"][0]["containerPort"], timeout=5)
    try:
        connection.request("GET", f"/retirable?key={pod['metadata']['uid']}")
        response = connection.getresponse()
        reason = response.read(500).decode(errors="replace").strip()
        return None if response.status == HTTPStatus.OK else f"on {node}, {reason}"
    except (OSError, HTTPException) as error:
        return f"on {node}, the shim does not answer ({error})"
    finally:
        connection.close()
