"""All that one node's driver watches: its own Node, and the slices on it. Nothing is cluster-wide."""

from collections.abc import Callable

from draplugin.cluster.api import Api, Object
from draplugin.cluster.mirror import Mirror
from draplugin.timing import Loop


class NodeView:
    def __init__(self, api: Api, node_name: str, on_change: Callable[[], None]) -> None:
        self.api = api
        self._name = node_name
        self._nodes = Mirror(api, "the node", lambda: "/api/v1/nodes", f"metadata.name={node_name}", on_change)
        self._slices = Mirror(
            api,
            "the node's slices",
            lambda: f"/apis/{api.resource_api()}/resourceslices",
            f"spec.nodeName={node_name}",
            on_change,
        )
        self._on_change = on_change
        self._token_check = Loop("checking the pod's token", self._check_token, longest_retry=5)
        api.on_authorization_change = self._authorization_changed

    def _authorization_changed(self) -> None:
        self._token_check.wake()
        self._on_change()

    def _check_token(self) -> float:
        """A watch outlives its token, so only a new request shows whether the kubelet has brought a good one."""
        if self.api.why_unauthorized:
            self.api.find("/apis/resource.k8s.io")
        return 3600

    def start(self) -> None:
        self._token_check.start()
        self._nodes.start()
        self._slices.start()

    @property
    def node(self) -> Object | None:
        return (self._nodes.objects or {}).get(self._name)

    @property
    def slices(self) -> list[Object]:
        """Every driver's."""
        return list((self._slices.objects or {}).values())

    @property
    def failure(self) -> str | None:
        return self.api.why_unauthorized or self._slices.failure or self._nodes.failure

    def why_incomplete(self) -> str | None:
        if self._nodes.objects is None or self._slices.objects is None:
            return "waiting for the API server"
        return None if self.node else f"there is no node named {self._name}: correct --node-name"
