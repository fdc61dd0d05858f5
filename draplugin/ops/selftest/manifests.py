"""The Job and the claim that test one GPU. Both remove themselves, even if the command is killed."""

import json
from dataclasses import dataclass

from draplugin.cluster.types import ApiObject, JsonObject
from draplugin.ops.selftest.plan import Target
from draplugin.ops.view.objects import name_of

TERMINATION_LOG = "/dev/termination-log"
# Long enough for the command to read the result.
_LINGER_SECONDS = 60
_NOBODY = 65534


@dataclass(frozen=True)
class Manifests:
    driver_name: str
    resource_api: str
    # On all that this run creates.
    labels: dict[str, str]
    seconds: int
    # In place of the driver's.
    image: str | None = None
    # OpenShift chooses a pod's user itself, and refuses one that names its own.
    is_openshift: bool = False
    is_thorough: bool = False

    def job(self, name: str, target: Target) -> JsonObject:
        driver = target.driver_pod["spec"]
        flags = ([] if target.is_mig else [f"--uuid={target.uuid}"]) + (["--thorough"] if self.is_thorough else [])
        container = {
            "name": "selftest",
            "image": self.image or driver["containers"][0]["image"],
            "imagePullPolicy": driver["containers"][0].get("imagePullPolicy", "IfNotPresent"),
            "command": ["draplugin", "selftest", "--here", *flags],
            "resources": {"claims": [{"name": "gpu"}], "requests": {"cpu": "10m", "memory": "32Mi"}},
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
            | ({} if self.is_openshift else {"runAsUser": _NOBODY}),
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
            "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            # A node is often tested while it is cordoned.
            "tolerations": [{"operator": "Exists"}],
        }
        return {
            "metadata": {"name": name, "labels": self.labels},
            "spec": {
                "activeDeadlineSeconds": self.seconds + _LINGER_SECONDS,
                "backoffLimit": 0,
                "ttlSecondsAfterFinished": _LINGER_SECONDS,
                "template": {"metadata": {"labels": self.labels}, "spec": pod},
            },
        }

    def claim(self, job: ApiObject, target: Target) -> JsonObject:
        expression = f"device.attributes['{self.driver_name}'].{target.attribute} == {json.dumps(target.uuid)}"
        # An instance that is made on demand has no UUID, and reading an attribute that is missing fails the claim.
        guard = f"'{target.attribute}' in device.attributes['{self.driver_name}']"
        wanted = {
            "deviceClassName": target.device_class,
            "selectors": [{"cel": {"expression": f"{guard} && {expression}"}}],
        }
        request = {"name": "gpu"} | (wanted if self.resource_api.endswith("/v1beta1") else {"exactly": wanted})
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name_of(job), "uid": job["metadata"]["uid"]}
        return {
            "metadata": {"name": name_of(job), "labels": self.labels, "ownerReferences": [owner]},
            "spec": {"devices": {"requests": [request]}},
        }
