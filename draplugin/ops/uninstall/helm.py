"""The objects of a Helm release that `helm uninstall` leaves behind, named as the chart names them."""

from collections.abc import Iterator
from dataclasses import dataclass

from draplugin.cluster.api import Api
from draplugin.cluster.types import ApiObject, Pod
from draplugin.ops.view.components import OURS, only_part

_RBAC = "apis/rbac.authorization.k8s.io/v1"
_ADMISSION = "apis/admissionregistration.k8s.io/v1"


@dataclass(frozen=True)
class Release:
    namespace: str
    # What the names of its objects start with.
    prefix: str

    def _namespaced(self, group: str, resource: str, part: str) -> str:
        return f"/{group}/namespaces/{self.namespace}/{resource}/{self.prefix}-{part}"

    def _cluster_wide(self, group: str, resource: str, part: str) -> str:
        return f"/{group}/{resource}/{self.prefix}-{part}.{self.namespace}"

    def is_installed(self, api: Api) -> bool:
        """The driver's account counts too, since Helm creates that before it adopts any object that was kept."""
        account = self._namespaced("api/v1", "serviceaccounts", "driver")
        return any(api.find(path) for path in (self.daemonset("driver"), account))

    def delete(self, api: Api, path: str, found: ApiObject) -> bool:
        """Delete an object as it was found, unless an install has begun. One that adopts it changes its version."""
        if self.is_installed(api):
            return False
        metadata = found["metadata"]
        api.delete(path, {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]})
        return True

    def daemonset(self, part: str) -> str:
        return self._namespaced("apis/apps/v1", "daemonsets", part)

    @property
    def shim(self) -> str:
        return self.daemonset("shim")

    def pods(self, api: Api, part: str) -> Iterator[Pod]:
        pods = api.items(f"/api/v1/namespaces/{self.namespace}/pods", only_part(part))
        account = f"{self.prefix}-{'driver' if part == 'mps' else part}"
        return (pod for pod in pods if pod["spec"]["serviceAccountName"] == account)

    def shim_pods(self, api: Api) -> list[Pod]:
        return list(self.pods(api, "shim"))

    @property
    def shim_support(self) -> list[str]:
        """The permission comes before the policy that confines it."""
        return [
            self._cluster_wide(_RBAC, "clusterrolebindings", "shim"),
            self._cluster_wide(_RBAC, "clusterroles", "shim"),
            self._cluster_wide(_ADMISSION, "validatingadmissionpolicybindings", "shim"),
            self._cluster_wide(_ADMISSION, "validatingadmissionpolicies", "shim"),
            self._namespaced("api/v1", "serviceaccounts", "shim"),
            self._namespaced("api/v1", "resourcequotas", "shim"),
        ]

    @property
    def retirer(self) -> str:
        return self._namespaced("apis/apps/v1", "deployments", "retirer")

    @property
    def retirer_support(self) -> list[str]:
        return [
            self._namespaced("api/v1", "serviceaccounts", "retirer"),
            self._namespaced("apis/networking.k8s.io/v1", "networkpolicies", "retirer"),
            self._namespaced(_RBAC, "roles", "retirer"),
            self._namespaced(_RBAC, "rolebindings", "retirer"),
            self._cluster_wide(_RBAC, "clusterrolebindings", "retirer"),
        ]

    @property
    def retirer_role(self) -> str:
        return self._cluster_wide(_RBAC, "clusterroles", "retirer")

    @property
    def kept(self) -> list[str]:
        return [self.shim, *self.shim_support, self.retirer, *self.retirer_support, self.retirer_role]


def find_releases(api: Api) -> list[Release]:
    """By their ClusterRoles, which outlive even the namespace."""
    roles = api.items(f"/{_RBAC}/clusterroles", OURS)
    names = (role["metadata"]["name"].rpartition(".") for role in roles)
    found = {(namespace, name.rpartition("-")[0]) for name, _, namespace in names if name}
    return [Release(*pair) for pair in sorted(found)]


def label(path: str) -> str:
    """An object's name for messages, such as daemonsets/draplugin-shim."""
    return "/".join(path.split("/")[-2:])
