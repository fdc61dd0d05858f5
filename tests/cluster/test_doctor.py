"""`draplugin doctor` meets real obstacles, before and after an install; and a tenant asks with few rights."""

import json

import pytest

from tests.cluster.asking import ask, checks, with_result
from tests.cluster.install import NAMESPACE
from tests.harness import tools
from tests.waiting import eventually


def advertise(cluster, count):
    resources = {"nvidia.com/gpu": count}
    cluster.request(
        "PATCH", "/api/v1/nodes/node1/status", {"status": {"capacity": resources, "allocatable": resources}}
    )


def test_before_an_install_it_finds_what_would_refuse_one(cluster, chart):
    status, found = checks(cluster, "-n", "not-yet")
    assert (status, with_result(found, "unknown")) == (0, {"cdi", "kubelet-dir", "driver-root"})
    assert {"gate/DynamicResourceAllocation", "kubelet-gates", "pod-security", "rivals"} <= with_result(found, "ok")
    taints = "on in the API server" if cluster.all_gates else "off, so an unhealthy GPU leaves the slice"
    assert taints in found["gate/DRADeviceTaints"]["detail"]
    assert {found[name]["result"] for name in ("api", "kubelet-version")} == {"ok" if cluster.minor >= 34 else "warn"}
    assert cluster.get("/api/v1/namespaces/not-yet") is None

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    quotas = "/api/v1/namespaces/strict/resourcequotas"
    cluster.request("POST", quotas, {"metadata": {"name": "small"}, "spec": {"hard": {"requests.memory": "64Mi"}}})
    eventually(lambda: cluster.get(f"{quotas}/small")["status"].get("used"), "the quota to count")
    eventually(lambda: cluster.get("/api/v1/namespaces/strict/serviceaccounts/default"), "the service account")
    advertise(cluster, "8")
    status, found = checks(cluster, "-n", "strict")
    advertise(cluster, "0")
    assert (status, with_result(found, "fail")) == (3, {"pod-security", "quota", "rivals"})
    assert "exceeded quota: small" in found["quota"]["detail"]

    cluster.run("sh", "-c", found["pod-security"]["fix"])
    cluster.request("DELETE", f"{quotas}/small")
    assert "0 fail" in cluster.run("kubectl", "draplugin", "doctor", "-n", "strict")
    assert cluster.items("/api/v1/namespaces/strict/pods") == []
    assert ask(cluster, "status") == (3, {"driver_name": "gpu.nvidia.com", "nodes": []})
    cluster.request("DELETE", "/api/v1/namespaces/strict")


def test_after_an_install_it_names_the_wrong_directory(cluster, chart):
    def fails(name):
        return eventually(lambda: (check := checks(cluster)[1][name])["result"] == "fail" and check, name, interval=1)

    real = ("fakeGpus.count=0", r"nodeSelector.kubernetes\.io/hostname=node1", "shim.enabled=false")
    chart.install(*real, "kubeletDir=/var/lib/elsewhere", wait=False)
    assert "/var/lib/elsewhere/plugins_registry is not there" in fails("kubelet-dir")["detail"]
    # A pod that cannot mount its volumes is slow to notice its deletion.
    chart.upgrade(*real, "nvidiaDriverRoot=/var/empty")
    cluster.run("kubectl", "delete", "pods", "-n", NAMESPACE, "--force", "--field-selector=status.phase=Pending")
    assert "is not under the driver root /var/empty" in fails("driver-root")["detail"]
    chart.helm("uninstall", "draplugin")
    eventually(lambda: not chart.pods(), "our pods to go")


@pytest.mark.no_gates
def test_each_release_is_judged_by_its_own_values_and_needs_its_classes(cluster, install):
    def failures(*flags):
        status, body = ask(cluster, "doctor", *flags)
        found = [check for check in body["checks"] if check["result"] == "fail"]
        assert status == (3 if found else 0)
        return {(check["name"], *check["releases"]): check for check in found}

    def helm(namespace, *arguments):
        cluster.run(tools.helm(4), *arguments, f"--namespace={namespace}")

    beside = ("driverName=gpu.beside.io", "nodeSelector.pool=b", "dynamicMig=true", "consumableShares=Disabled")
    apart = ("deviceClass.create=false", "nodeSelector.pool=c", "consumableShares=memory", "health.evict=true")
    helm(NAMESPACE, "install", "beside", "charts/draplugin", *install.values(*beside))
    helm("apart", "install", "apart", "charts/draplugin", "--create-namespace", *install.values(*apart))
    found = failures()
    assert set(found) == {
        ("gate/DRAPartitionableDevices", "draplugin/beside"),
        ("install", "draplugin/beside"),
        ("gate/DRAConsumableCapacity", "apart/apart"),
        ("install", "apart/apart"),
    }
    assert found["install", "draplugin/beside"]["fix"] == "kubectl label node NODE pool=b"
    assert found["install", "apart/apart"]["fix"] == "kubectl label node NODE pool=c"
    assert found["install", "apart/apart"]["detail"].startswith("release apart/apart: no node matches")
    helm(NAMESPACE, "uninstall", "beside")
    helm("apart", "uninstall", "apart")

    classes = f"/apis/{cluster.resource_api}/deviceclasses"
    cluster.request("DELETE", classes)
    others = {"selectors": [{"cel": {"expression": "device.driver == 'gpu.example.com'"}}]}
    cluster.request("POST", classes, {"metadata": {"name": "gpu.nvidia.com"}, "spec": others})
    status, output = cluster.attempt("draplugin", "doctor", "--release=draplugin")
    assert "DeviceClass gpu.nvidia.com selects the driver gpu.example.com, not gpu.nvidia.com" in output
    assert (status, "apart" in output) == (3, False)
    cluster.request("DELETE", f"{classes}/gpu.nvidia.com")
    (missing,) = failures("-n", NAMESPACE).values()
    assert "there is no DeviceClass gpu.nvidia.com" in missing["detail"]
    assert missing["fix"] == "upgrade or sync release draplugin/draplugin with deviceClass.create=true"
    install.upgrade()
    assert failures() == {}
    eventually(lambda: len(cluster.items("/apis/apps/v1/daemonsets")) == 2, "the other releases' shims to go")
    eventually(lambda: len(cluster.items("/apis/apps/v1/deployments")) == 1, "their retirers to go")
    cluster.request("DELETE", "/api/v1/namespaces/apart")


def test_a_tenant_gets_what_its_context_and_rights_allow(cluster, workloads):
    namespace = ["-n", "tenant"]
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": "tenant"}})
    eventually(lambda: cluster.get("/api/v1/namespaces/tenant/serviceaccounts/default"), "the service account")
    readable = "--resource=pods,events,resourceclaims,resourceclaimtemplates"
    cluster.run("kubectl", *namespace, "create", "role", "reader", "--verb=get,list", readable)
    cluster.run(
        "kubectl", *namespace, "create", "rolebinding", "reader", "--role=reader", "--serviceaccount=tenant:default"
    )
    pod = {"metadata": {"name": "mine"}, "spec": workloads.spec({"resourceClaimTemplateName": "typo"})}
    cluster.request("POST", "/api/v1/namespaces/tenant/pods", pod)
    config = json.loads((cluster.home / "admin.conf").read_text())
    token = cluster.run("kubectl", *namespace, "create", "token", "default").strip()
    config["users"].append({"name": "tenant", "user": {"token": token}})
    config["contexts"].append({"name": "team", "context": {"cluster": "test", "user": "tenant", "namespace": "tenant"}})
    (cluster.home / "tenant.conf").write_text(json.dumps(config))
    flags = [f"--kubeconfig={cluster.home}/tenant.conf", "--context=team"]

    status, body = ask(cluster, "why", "mine", *flags)
    (cause,) = body["items"][0]["causes"]
    assert (status, cause["code"], cause["fix"].split()[-2:]) == (3, "claim-missing", flags)
    assert {"nodes", "resourceslices"} <= set(body["forbidden"])
    status, found = checks(cluster, *flags)
    assert (status, {"cdi", "pod-security", "shim"} <= with_result(found, "unknown")) == (0, True)
    status, output = cluster.attempt("draplugin", "status", *flags)
    assert (status, "you may not list nodes" in output) == (1, True)
    status, output = cluster.attempt("draplugin", "why", "mine")
    assert (status, "there is no pod mine in namespace default" in output) == (1, True)
    cluster.request("DELETE", "/api/v1/namespaces/tenant/pods/mine")
    cluster.request("DELETE", "/api/v1/namespaces/tenant")
