"""A local copy of a few API objects, kept current by a watch."""

import time
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from draplugin.cluster.api import Api, ApiError, Query
from draplugin.cluster.pods import NodePod, ReadOnlyMounts
from draplugin.cluster.types import Metadata, Node, ResourceSlice
from draplugin.loops import UNTIL_WOKEN, Loop, Signal

# A watch that ends sooner than this counts as a failure, and is followed by a growing pause.
_HEALTHY_WATCH_SECONDS = 1


_Kind = TypeVar("_Kind")


class Informer(Generic[_Kind]):
    def __init__(
        self,
        *,
        api: Api,
        what: str,
        path: Callable[[], str],
        query: Query,
        changed: Signal,
        keep: Callable[[Any], _Kind] = lambda whole: whole,
    ) -> None:
        """`path` is asked before each list, since it may depend on the API version. `query` has the selectors.

        `keep` gives the part of an object that is needed.
        """
        self._keep = keep
        self._api = api
        self._path = path
        self._query = dict(query)
        self._changed = changed
        # By `_key`; None until the first list. It is replaced and never modified, so any thread may read it.
        self.objects: dict[str, _Kind] | None = None
        # Why the objects may be out of date.
        self.failure: str | None = None
        self.loop = Loop(f"watching {what}", self._list_and_watch)

    def _list_and_watch(self) -> float:
        try:
            path = self._path()
            listed = self._api.request("GET", path, query=self._query)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._api.rediscover()
            self._set_failure(str(error))
            raise
        self._set_failure(None)
        objects = {_key(item["metadata"]): self._keep(item) for item in listed["items"] or []}
        self._replace(objects)
        version: str | None = listed["metadata"]["resourceVersion"]
        # A watch that times out is resumed from its last version, since a new list costs the server far more.
        while version:
            started = time.monotonic()
            try:
                version = self._watch(path, objects, version)
            except ApiError:
                if time.monotonic() - started < _HEALTHY_WATCH_SECONDS:
                    raise
                break
            time.sleep(max(0, started + _HEALTHY_WATCH_SECONDS - time.monotonic()))
        return 0

    def _watch(self, path: str, objects: dict[str, _Kind], version: str) -> str | None:
        """Returns the last resource version seen; None if the server says that it is too old."""
        for event in self._api.watch(path, self._query | {"resourceVersion": version}):
            if event["type"] == "ERROR":
                if (code := event["object"].get("code")) == HTTPStatus.GONE:
                    return None
                raise ApiError(f"the API server ended a watch with {code}: {event['object'].get('message')}", code)
            metadata = event["object"]["metadata"]
            version = metadata["resourceVersion"]
            if event["type"] == "DELETED":
                objects.pop(_key(metadata), None)
            elif event["type"] != "BOOKMARK":
                objects[_key(metadata)] = self._keep(event["object"])
            self._replace(objects)
        return version

    def _set_failure(self, failure: str | None) -> None:
        if failure != self.failure:
            self.failure = failure
            self._changed.notify()

    def _replace(self, objects: dict[str, _Kind]) -> None:
        if objects != self.objects:
            self.objects = dict(objects)
            self._changed.notify()


def _key(metadata: Metadata) -> str:
    return metadata["uid"] if metadata.get("namespace") else metadata["name"]


class NodeCache:
    """This node's Node object, ResourceSlices and pods."""

    def __init__(self, *, api: Api, node_name: str) -> None:
        self.api = api
        self._name = node_name
        self.changed = Signal()
        self._nodes: Informer[Node] = Informer(
            api=api,
            what="the node",
            path=lambda: "/api/v1/nodes",
            query={"fieldSelector": f"metadata.name={node_name}"},
            changed=self.changed,
        )
        self._slices: Informer[ResourceSlice] = Informer(
            api=api,
            what="the node's slices",
            path=lambda: f"/apis/{api.resource_api()}/resourceslices",
            query={"fieldSelector": f"spec.nodeName={node_name}"},
            changed=self.changed,
        )
        self.pods_changed = Signal()
        self._pods: Informer[NodePod] = Informer(
            api=api,
            what="the node's pods",
            path=lambda: "/api/v1/pods",
            query={"fieldSelector": f"spec.nodeName={node_name}"},
            changed=self.pods_changed,
            keep=NodePod.of,
        )
        api.authorization_changed.subscribe(self.changed.notify)
        self.loops = [
            Loop("checking the pod's token", self._check_token, longest_retry=5, wake_on=[api.authorization_changed]),
            self._nodes.loop,
            self._slices.loop,
            self._pods.loop,
        ]

    def _check_token(self) -> float:
        """A watch outlives its token, so only a new request shows whether the kubelet has brought a good one."""
        if self.api.why_unauthorized:
            self.api.find("/apis/resource.k8s.io")
        return UNTIL_WOKEN

    @property
    def node(self) -> Node | None:
        return (self._nodes.objects or {}).get(self._name)

    @property
    def slices(self) -> list[ResourceSlice]:
        """Every driver's."""
        return list((self._slices.objects or {}).values())

    def will_soon_have(self, pod_uids: Iterable[str]) -> bool:
        """Whether one of these pods is missing, although the watch works."""
        return not self._pods.failure and not (self._pods.objects or {}).keys() >= set(pod_uids)

    def read_only_mounts(self) -> list[ReadOnlyMounts]:
        return [pod.read_only for pod in self.pods if pod.read_only.claims and pod.read_only.paths]

    @property
    def pods(self) -> list[NodePod]:
        return list((self._pods.objects or {}).values())

    @property
    def knows_all_pods(self) -> bool:
        return self._pods.objects is not None and not self._pods.failure

    @property
    def failure(self) -> str | None:
        return self.api.why_unauthorized or self._slices.failure or self._nodes.failure

    def why_incomplete(self) -> str | None:
        awaits_pods = self._pods.objects is None and not self._pods.failure
        if self._nodes.objects is None or self._slices.objects is None or awaits_pods:
            return "waiting for the API server"
        return None if self.node else f"there is no node named {self._name}: correct --node-name"
