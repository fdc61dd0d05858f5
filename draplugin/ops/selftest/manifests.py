"""The Job and the claim that test one GPU. Both remove themselves, even if the command is killed."""

import json
import secrets
from dataclasses import dataclass, field

from draplugin.cluster.types import ApiObject, JsonObject
from draplugin.ops.selftest.plan import Target
from draplugin.ops.view.components import INSTANCE_LABEL
from draplugin.ops.view.objects import name_of

TERMINATION_LOG = "/dev/termination-log"
# Long enough for the command to read the result.
_LINGER_SECONDS = 60
_NOBODY = 65534


def _new_labels() -> dict[str, str]:
    # Not the chart's name, which would make these pods look like a part of a Helm release.
    return {"app.kubernetes.io/name": "draplugin-selftest", INSTANCE_LABEL: secrets.token_hex(4)}


@dataclass(frozen=True, kw_only=True)
class Manifests:
    driver_name: str
    seconds: int
    # In place of the driver's.
    image: str | None = None
    is_thorough: bool = False
    # Whether it is enough that the container starts.
    only_starts: bool = False
    # On all that this run creates.
    labels: dict[str, str] = field(default_factory=_new_labels)

    def job(self, name: str, target: Target, *, is_openshift: bool) -> JsonObject:
        driver = target.driver_pod["spec"]
        gpu = {"limits": {target.resource: "1"}} if target.resource else {"claims": [{"name": "gpu"}]}
        container = {
            "name": "selftest",
            "image": self.image or driver["containers"][0]["image"],
            "imagePullPolicy": driver["containers"][0].get("imagePullPolicy", "IfNotPresent"),
            "command": self._command(target),
            "resources": {**gpu, "requests": {"cpu": "10m", "memory": "32Mi"}},
            "terminationMessagePath": TERMINATION_LOG,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            # No more than the least trusted workload has.
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
            }
            # OpenShift chooses a pod's user itself, and refuses one that names its own.
            | ({} if is_openshift else {"runAsUser": _NOBODY}),
        }
        on_its_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [target.node]}]}
        pod = {
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_its_node]}}
            },
            "automountServiceAccountToken": False,
            "containers": [container],
            "enableServiceLinks": False,
            "imagePullSecrets": driver.get("imagePullSecrets") or [],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            # A node is often tested while it is cordoned.
            "tolerations": [{"operator": "Exists"}],
        }
        if not target.resource:
            pod["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
        return {
            "metadata": {"name": name, "labels": self.labels},
            "spec": {
                "activeDeadlineSeconds": self.seconds + _LINGER_SECONDS,
                "backoffLimit": 0,
                "ttlSecondsAfterFinished": _LINGER_SECONDS,
                "template": {"metadata": {"labels": self.labels}, "spec": pod},
            },
        }

    def _command(self, target: Target) -> list[str]:
        if self.only_starts:
            return ["draplugin", "--version"]
        uuid = [] if target.is_mig or target.resource else [f"--uuid={target.uuid}"]
        return ["draplugin", "selftest", "--here", *uuid, *(["--thorough"] if self.is_thorough else [])]

    def claim(self, job: ApiObject, target: Target, resource_api: str) -> JsonObject:
        expression = f"device.attributes['{self.driver_name}'].{target.attribute} == {json.dumps(target.uuid)}"
        # An instance that is made on demand has no UUID, and reading an attribute that is missing fails the claim.
        guard = f"'{target.attribute}' in device.attributes['{self.driver_name}']"
        wanted = {
            "deviceClassName": target.device_class,
            "selectors": [{"cel": {"expression": f"{guard} && {expression}"}}],
        }
        request = {"name": "gpu"} | (wanted if resource_api.endswith("/v1beta1") else {"exactly": wanted})
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name_of(job), "uid": job["metadata"]["uid"]}
        return {
            "metadata": {"name": name_of(job), "labels": self.labels, "ownerReferences": [owner]},
            "spec": {"devices": {"requests": [request]}},
        }
