"""An API server in memory, for the order and the conditions of our deletions. tests/cluster has the real one."""

import copy
import itertools

from draplugin.cluster.api import Api, ApiError
from tests.fast import objects as o

RESOURCES = "/apis/resource.k8s.io/v1"


class MemoryApi(Api):
    """Like the real server, it refuses a deletion or an eviction whose preconditions no longer hold."""

    def __init__(self):
        super().__init__(lazy=True)
        self.objects = {"/apis/resource.k8s.io": {"versions": [{"version": "v1"}]}}
        self.logs = {}
        # Each request that changed something, as method and path.
        self.writes = []
        # Sees each request first. It may change objects, or raise ApiError.
        self.before = lambda method, path: None
        self._versions = map(str, itertools.count(1))

    def put(self, path, item=None):
        """Create or replace an object, as some other client would."""
        item = item or self.objects.get(path, {"apiVersion": "v1", "kind": "Object"})
        version = next(self._versions)
        metadata = {"name": path.rpartition("/")[2], "uid": f"uid-{version}"} | item.get("metadata", {})
        self.objects[path] = item | {"metadata": metadata | {"resourceVersion": version}}

    def paths(self):
        return self.objects.keys() - {"/apis/resource.k8s.io"}

    def text(self, path, query=None):
        if path not in self.logs:
            raise ApiError("the container is waiting to start", 400)
        return self.logs[path]

    def items(self, path, query=None):
        self.before("LIST", path)
        *group, resource = path.split("/")
        found = [
            item
            for key, item in self.objects.items()
            if key.startswith("/".join(group)) and key.split("/")[-2] == resource and _matches(item, query or {})
        ]
        return iter(copy.deepcopy(found))

    def request(self, method, path, body=None, query=None, seconds=None):
        self.before(method, path)
        target = path.removesuffix("/eviction")
        if method == "POST" and target == path:
            if (target := f"{path}/{body['metadata']['name']}") in self.objects:
                raise ApiError("already exists", 409)
            self.put(target, body)
        elif target not in self.objects:
            raise ApiError("not found", 404)
        found = self.objects[target]
        if method == "PATCH":
            self.put(target, found | {"metadata": found["metadata"] | body["metadata"]})
        elif method == "DELETE" or path.endswith("/eviction"):
            if not body.get("deleteOptions", body)["preconditions"].items() <= found["metadata"].items():
                raise ApiError("a precondition failed", 409)
            del self.objects[target]
        if method != "GET":
            self.writes.append((method, path))
        return copy.deepcopy(found)


def _matches(item, query):
    labels = item["metadata"].get("labels") or {}
    fields = {f"spec.{key}": value for key, value in item.get("spec", {}).items()}
    return all(
        values.get(term.partition("=")[0]) == term.partition("=")[2]
        for values, selector in ((labels, "labelSelector"), (fields, "fieldSelector"))
        for term in filter(None, query.get(selector, "").split(","))
    )


def add_workload(api, name, node="n1", driver="gpu.nvidia.com", **metadata):
    """A running pod with an allocated claim. Returns the pod's path."""
    path = f"/api/v1/namespaces/team/pods/{name}"
    metadata |= {"namespace": "team", "uid": f"uid-{name}"}
    api.put(path, {"metadata": metadata, "spec": {"nodeName": node}, "status": {"phase": "Running"}})
    api.put(f"{RESOURCES}/namespaces/team/resourceclaims/{name}", o.holding("gpu-0", name, name, driver, node))
    return path
