"""`doctor` judges each release by its own settings, nodes and DeviceClasses."""

import json
from argparse import ArgumentParser

import pytest

from draplugin.cli import serve
from draplugin.cluster.slices import DesiredPool
from draplugin.driver.publish.padding import padded
from draplugin.ops.doctor.checks import check_releases
from draplugin.ops.doctor.model import Facts, Plan
from draplugin.ops.doctor.releases import how_to_select, installed_releases, selects
from tests.fast import objects as o

GATES_OFF = dict.fromkeys(("DRAPartitionableDevices", "DRAConsumableCapacity", "DRADeviceTaints"), False)
GPU_NODE = {"nvidia.com/gpu.present": "true"}


def pod(name, namespace="draplugin", on="n1", component="driver", **settings):
    made = o.our_pod(component, on, **settings)
    made["metadata"]["namespace"] = namespace
    made["metadata"]["labels"]["app.kubernetes.io/instance"] = name
    return made


def release(name="one", namespace="draplugin", spec=None, args=None, nodes=1, **settings):
    template = pod(name, namespace, **settings)
    template["spec"] |= spec or {}
    template["spec"]["containers"][0]["args"] = args
    status = {"desiredNumberScheduled": nodes, "currentNumberScheduled": nodes}
    return {"metadata": template["metadata"], "spec": {"template": template}, "status": status}


def pool(name):
    return {"nodeSelector": {"pool": name}}


def judged(check_name, daemonsets, **snapshot):
    snapshot = o.snapshot(**{"our_pods": [], "slices": []} | snapshot)
    plans = (Plan(each.driver_name, each.namespace, release=each.name) for each in installed_releases(daemonsets))
    facts = (Facts(plan, snapshot, "v1.34.3", ("v1",), daemonsets, GATES_OFF) for plan in plans)
    return [check for check in check_releases(list(facts)) if check.name == check_name]


def results(*arguments, **snapshot):
    return {(check.result, *check.releases) for check in judged(*arguments, **snapshot)}


SPELLINGS = {
    "DYNAMIC_MIG": ["true", " True", "YES", "on", "1", "false", "False ", "no", "OFF", "0"],
    "CONSUMABLE_SHARES": ["", "disabled", " Disabled ", "Memory", "unlimited", "4", "10", "010"],
    "FAKE_GPUS": ["0", "00", "8"],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in SPELLINGS for value in SPELLINGS[name]])
@pytest.mark.parametrize("source", ["variable", "flag=", "flag", "group"])
def test_a_setting_is_read_as_the_driver_reads_it(name, value, source, monkeypatch):
    flag = name.lower().replace("_", "-")
    groups = json.dumps([{"name": "group", "nodeSelector": {"pool": "a"}, "flags": {flag: value}}])
    variables = {name: value if source == "variable" else "1"} | ({"NODE_GROUPS": groups} if source == "group" else {})
    args = {"flag=": [f"--{flag}={value}"], "flag": [f"--{flag}", value]}.get(source, [])
    for variable, text in variables.items():
        monkeypatch.setenv(f"DRAPLUGIN_{variable}", text)
    serve.add_arguments(parser := ArgumentParser())
    group = serve.groups_of(parser.parse_args(args))[0]
    in_driver = {"DYNAMIC_MIG": group.sharing.dynamic_mig, "FAKE_GPUS": group.gpus.fake_count}
    (installed,) = installed_releases([release(args=args, **variables)])
    in_doctor = installed.setting_on(o.node(labels={"pool": "a"}), name)
    assert bool(in_doctor) == bool(in_driver.get(name, group.sharing.shares))


@pytest.mark.parametrize("second", [{"name": "two"}, {"namespace": "two"}, {"name": "two", "DRIVER_NAME": "gpu.b.io"}])
def test_a_gate_fails_only_for_the_release_that_needs_it(second):
    daemonsets = [release(spec=pool("a")), release(spec=pool("b"), DYNAMIC_MIG="true", **second)]
    nodes = [o.node("n1", labels={"pool": "a"}), o.node("n2", labels={"pool": "b"})]
    needy = f"{second.get('namespace', 'draplugin')}/{second.get('name', 'one')}"
    warning, failure = judged("gate/DRAPartitionableDevices", daemonsets, nodes=nodes)
    assert (warning.result, warning.releases) == ("warn", ("draplugin/one",))
    assert (failure.result, failure.detail.partition(":")[0]) == ("fail", f"release {needy}")
    assert results("api", daemonsets, nodes=nodes) == {("ok", "draplugin/one", needy)}


def test_a_group_counts_only_on_the_releases_own_nodes():
    groups = json.dumps([{"name": "mig", "nodeSelector": {"mig": "yes"}, "flags": {"dynamic-mig": "true"}}])
    daemonsets = [release(spec=pool("a"), NODE_GROUPS=groups)]
    for own_labels, expected in (({}, "warn"), ({"mig": "yes"}, "fail")):
        nodes = [o.node("n1", labels={"pool": "a"} | own_labels), o.node("n2", labels={"mig": "yes"} | GPU_NODE)]
        assert results("gate/DRAPartitionableDevices", daemonsets, nodes=nodes) == {(expected, "draplugin/one")}
    assert judged("gate/DRAPartitionableDevices", [release(NODE_GROUPS="[{")])[0].result == "warn"


def test_eviction_needs_no_gate():
    assert judged("gate/DRADeviceTaints", [release(EVICT="true")])[0].result == "warn"


def test_each_release_answers_for_its_own_pods_and_names_its_own_label():
    daemonsets = [release(spec=pool("a")), release("two", spec=pool("b"))]
    labels = {"n1": {"pool": "a"}, "n2": {"pool": "b"}, "n3": GPU_NODE, "cpu": {}}
    nodes = [o.node(name, labels=each) for name, each in labels.items()]
    pods = [pod("one"), pod("two", on="n2", state="CrashLoopBackOff")]
    found = judged("install", daemonsets, nodes=nodes, our_pods=pods)
    assert [(check.result, *check.releases, *check.nodes, check.fix.rpartition(" ")[2]) for check in found] == [
        ("ok", "draplugin/one", "n1", ""),
        ("warn", "draplugin/one", "n3", "pool=a"),
        ("fail", "draplugin/two", "n2", "app.kubernetes.io/instance=two,app.kubernetes.io/component=driver"),
        ("warn", "draplugin/two", "n3", "pool=b"),
    ]


def test_releases_are_rivals_only_for_the_same_gpus():
    def rivals(theirs, on):
        daemonsets = [release(spec=pool("a")), release("two", spec=pool(on), DRIVER_NAME="gpu.b.io")]
        nodes = [o.node("a", labels={"pool": "a"}), o.node("b", labels={"pool": "b"})]
        slices = [o.resource_slice(o.gpu("gpu-0"), on="a"), o.resource_slice(o.gpu(theirs), on=on, driver="gpu.b.io")]
        return {check.result for check in judged("rivals", daemonsets, nodes=nodes, slices=slices)}

    assert (rivals("gpu-0", "b"), rivals("gpu-1", "a"), rivals("gpu-0", "a")) == ({"ok"}, {"ok"}, {"fail"})
    assert results("rivals", [release(), release("two")]) == {("warn", "draplugin/one", "draplugin/two")}
    with_plugin = o.node(allocatable={"nvidia.com/gpu": "8"})
    assert judged("rivals", [release(spec=pool("a"))], nodes=[with_plugin])[0].result == "warn"
    assert judged("rivals", [release()], nodes=[with_plugin])[0].result == "fail"


def test_the_shim_of_an_uninstalled_release_is_reported_and_is_nobodys_rival():
    daemonsets = [release(), release("old", component="shim", DRIVER_NAME="gpu.b.io")]
    cluster = {"slices": [o.resource_slice(o.gpu("gpu-0"))], "our_pods": [pod("one")]}
    assert results("rivals", daemonsets, **cluster) == {("ok", "draplugin/one")}
    assert results("install", daemonsets, **cluster) == {("ok", "draplugin/one"), ("warn", "draplugin/old")}


def term(*requirements):
    return {"matchExpressions": [{"key": k, "operator": op, "values": values} for k, op, *values in requirements]}


@pytest.mark.parametrize(
    ("terms", "labels", "fix"),
    [
        ([term(("a", "In", "x", "y"))], {"a": "y"}, None),
        ([term(("a", "Gt", "1"), ("b", "DoesNotExist"), ("c", "NotIn", "x"))], {"a": "2"}, None),
        ([term(("a", "In", "x"))], {"a": "y"}, "kubectl label node NODE --overwrite a=x"),
        ([term(("a", "In", "x"), ("b", "Exists")), term(("c", "Exists"))], {}, "kubectl label node NODE c=true"),
        ([term(("a", "Lt", "1"))], {"a": "text"}, "compare the node's labels"),
    ],
)
def test_an_affinity(terms, labels, fix):
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    daemonset, node = release(spec={"affinity": affinity}), o.node(labels=labels)
    assert selects(daemonset, node) == (fix is None)
    assert fix is None or how_to_select(daemonset, node).startswith(fix)


def device_class(*expressions, name=o.DRIVER):
    return {"metadata": o.meta(name), "spec": {"selectors": [{"cel": {"expression": each}} for each in expressions]}}


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ([o.device_class()], "ok"),
        ([device_class('"gpu.nvidia.com"==device.driver')], "ok"),
        ([device_class("device.driver in ['gpu.b.io', 'gpu.nvidia.com']")], "ok"),
        ([], "fail"),
        ([o.device_class("mig", "mig.nvidia.com")], "fail"),
        ([o.device_class(name="our-gpus")], "warn"),
        ([device_class("device.driver == 'gpu.b.io'")], "fail"),
        ([device_class("device.driver == 'gpu.nvidia.com'", "device.driver == 'gpu.b.io'")], "fail"),
        ([o.device_class("mig")], "fail"),
        ([o.device_class(), device_class("device.driver == 'gpu.b.io'", name="mig.nvidia.com")], "fail"),
        ([device_class()], "warn"),
        ([device_class("device.driver.endsWith('.com')")], "unknown"),
    ],
)
def test_a_device_class(classes, expected):
    (check,) = judged("device-class", [release()], classes=classes)
    assert (check.result, bool(check.fix)) == (expected, expected != "ok")


@pytest.mark.parametrize(
    ("selectors", "has_taints", "expected"),
    [
        (["device.driver == 'gpu.nvidia.com'"], False, "warn"),
        ([], False, "warn"),
        (["device.driver == 'gpu.nvidia.com'"], True, "ok"),
        (["device.driver == 'gpu.b.io'"], False, "ok"),
        (["device.driver == 'gpu.nvidia.com'", "device.attributes['gpu.nvidia.com'].type != 'padding'"], False, "ok"),
    ],
)
def test_a_class_that_could_be_given_padding_is_named(selectors, has_taints, expected):
    pool = DesiredPool([{"devices": [o.gpu("gpu-0") | {"allowMultipleAllocations": True}]}], "")
    shared = o.resource_slice(*padded(pool, lambda _: has_taints).contents[0]["devices"])
    classes = [o.device_class(), device_class(*selectors, name="mine")]
    (check,) = judged("device-class", [release()], classes=classes, slices=[shared])
    assert (check.result, "DeviceClass mine" in check.detail) == (expected, expected == "warn")


def test_the_class_of_mig_devices_is_needed_once_there_are_some():
    slices = [o.resource_slice(o.gpu("gpu-0-mig-1g10gb-19-0", "mig"))]
    (check,) = judged("device-class", [release()], classes=[o.device_class()], slices=slices)
    assert (check.result, "there is no DeviceClass mig.nvidia.com" in check.detail) == ("fail", True)
