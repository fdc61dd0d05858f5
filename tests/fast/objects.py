"""API objects, made by hand, for the pure parts of `status`, `why` and `doctor`."""

import json
from datetime import UTC, datetime

from draplugin.names import GPUS_ANNOTATION, OUR_LABEL
from draplugin.ops.view.snapshot import ClusterSnapshot

DRIVER = "gpu.nvidia.com"
NOW = 1_800_000_000


def ago(seconds):
    return datetime.fromtimestamp(NOW - seconds, UTC).isoformat()


def meta(name, namespace="team", **more):
    return {"name": name, "namespace": namespace, "uid": f"uid-{name}", "creationTimestamp": ago(3600)} | more


def node(name="n1", ready="True", kubelet="v1.34.3", runtime="containerd://2.1.0", labels=None, taints=(), **status):
    info = {"kubeletVersion": kubelet, "containerRuntimeVersion": runtime}
    conditions = [{"type": "Ready", "status": ready, "lastTransitionTime": ago(600)}]
    status |= {"conditions": conditions, "nodeInfo": info}
    return {"metadata": meta(name, labels=labels), "spec": {"taints": taints}, "status": status}


def gpu(name, kind="gpu", attributes=None, **more):
    strings = {"type": kind, "uuid": f"GPU-{name}", "productName": "H100"} | (attributes or {})
    return {"name": name, "attributes": {key: {"string": value} for key, value in strings.items()}} | more


def note(name, health="Healthy", reason="", cordon=None):
    return {name: {"uuid": f"GPU-{name}", "health": health, "reason": reason, "cordon": cordon}}


def resource_slice(*devices, on="n1", notes=None, driver=DRIVER, ours=True, generation=1, **spec):
    annotations = {GPUS_ANNOTATION: json.dumps(notes)} if notes else None
    spec |= {"driver": driver, "nodeName": on, "pool": {"name": on, "generation": generation}}
    metadata = meta(on, labels=OUR_LABEL if ours else None, annotations=annotations)
    return {"metadata": metadata, "spec": spec | ({"devices": devices} if devices else {})}


def device_class(kind="gpu", name=DRIVER):
    expression = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == '{kind}'"
    return {"metadata": meta(name), "spec": {"selectors": [{"cel": {"expression": expression}}]}}


def request(where=None, device_class=DRIVER, **more):
    return {"deviceClassName": device_class, "selectors": where and [{"cel": {"expression": where}}]} | more


def wanting(*requests):
    return {"metadata": meta("claim"), "spec": {"devices": {"requests": requests or [{"exactly": request()}]}}}


def holding(device, name="claim", by="pod", driver=DRIVER, on="n1", **result):
    results = [{"driver": driver, "pool": on, "device": device} | result]
    consumers = [{"resource": "pods", "name": by, "uid": f"uid-{by}"}]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": consumers}
    return {"metadata": meta(name), "spec": {}, "status": status}


def our_pod(component, on="n1", state="running", ready="True", **settings):
    labels = {"app.kubernetes.io/name": "draplugin", "app.kubernetes.io/component": component}
    env = [{"name": f"DRAPLUGIN_{key}", "value": value} for key, value in ({"DRIVER_NAME": DRIVER} | settings).items()]
    states = {"running": {"running": {}}}.get(state, {"waiting": {"reason": state}})
    return {
        "metadata": meta(f"{component}-{on}", "draplugin", labels=labels),
        "spec": {"nodeName": on, "containers": [{"name": component, "env": env}]},
        "status": {
            "conditions": [{"type": "Ready", "status": ready}],
            "containerStatuses": [{"name": component, "state": states}],
        },
    }


def event(about, reason, message, seconds=30):
    return {
        "involvedObject": {"uid": f"uid-{about}"},
        "reason": reason,
        "message": message,
        "lastTimestamp": ago(seconds),
    }


def snapshot(**changes):
    """One node with one healthy GPU, a driver and a shim."""
    usual = {
        "nodes": [node()],
        "slices": [resource_slice(gpu("gpu-0"), notes=note("gpu-0"))],
        "classes": [device_class(), device_class("mig", "mig.nvidia.com")],
        "our_pods": [our_pod("driver"), our_pod("shim")],
    }
    return ClusterSnapshot(now=NOW, **usual | changes)


def partitioned(notes=None):
    """A GPU that can be cut in two, with its counters in a slice of their own."""

    def takes(amount):
        return [{"counterSet": "gpu-0", "counters": {"memory": {"value": amount}}}]

    halves = [
        gpu(f"gpu-0-mig-3g40gb-9-{start}", "mig", {"parentUUID": "GPU-gpu-0"}, consumesCounters=takes("40Gi"))
        for start in (0, 4)
    ]
    counters = [{"name": "gpu-0", "counters": {"memory": {"value": "80Gi"}}}]
    return [
        resource_slice(sharedCounters=counters, notes=notes or note("gpu-0")),
        resource_slice(gpu("gpu-0", consumesCounters=takes("80Gi")), *halves),
    ]
