"""Kubernetes' device metadata file (KEP-5304), from which a container reads the attributes of its devices."""

from collections.abc import Mapping

import msgspec

from draplugin.claims.cdi import Edits
from draplugin.claims.checkpoint import Checkpoint
from draplugin.claims.model import AllocatedDevice, is_object_name
from draplugin.claims.records import Record
from draplugin.cluster.types import JsonObject
from draplugin.driver.devices import Catalog
from draplugin.driver.publish.attributes import describe
from draplugin.gpu.scanner import Scan
from draplugin.names import METADATA_ANNOTATION

_DIRECTORY = "/var/run/kubernetes.io/dra-device-attributes"
# The file has the same object in each, and a reader takes the first that it knows.
_API_VERSIONS = ("metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1")
_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"


def pod_claim_name(annotations: Mapping[str, str]) -> str | None:
    """For the claim's record. None if the claim wants no metadata file."""
    if annotations.get(METADATA_ANNOTATION, "").strip().lower() in ("false", "no", "off", "0"):
        return None
    # Whoever makes a claim can set this annotation, and it ends up in a path.
    return name if is_object_name(name := annotations.get(_POD_CLAIM_NAME, "")) else ""


def write_metadata(
    checkpoint: Checkpoint, record: Record, pool: str, scan: Scan, catalog: Catalog
) -> dict[AllocatedDevice, Edits]:
    """Returns the mounts. There are none for a record that does not say where the files belong."""
    if record.pod_claim_name is None:
        return {}
    claim, driver = record.claim, checkpoint.paths.driver_name
    edits: dict[AllocatedDevice, Edits] = {}
    place = (
        f"resourceclaimtemplates/{record.pod_claim_name}" if record.pod_claim_name else f"resourceclaims/{claim.name}"
    )
    for request in dict.fromkeys(allocated.request for allocated in record.allocated_devices):
        if not is_object_name(name := request.partition("/")[0]):
            continue
        its = [allocated for allocated in record.allocated_devices if allocated.request == request]
        devices = [{"driver": driver, "pool": pool, **describe(catalog.devices[each.device], scan)} for each in its]
        content: JsonObject = {
            "kind": "DeviceMetadata",
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid, "generation": 1},
            **({"podClaimName": record.pod_claim_name} if record.pod_claim_name else {}),
            "requests": [{"name": request, "devices": devices}],
        }
        stream = msgspec.json.Encoder().encode_lines({"apiVersion": version} | content for version in _API_VERSIONS)
        mount = {
            "hostPath": checkpoint.metadata.write(claim.uid, name, stream),
            "containerPath": f"{_DIRECTORY}/{place}/{name}/{driver}-metadata.json",
            "options": ["ro", "nosuid", "nodev", "bind"],
        }
        edits |= {each: {"mounts": [mount]} for each in its}
    return edits
