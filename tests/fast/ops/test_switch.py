"""What `switch` finds beforehand, the values that it prints, and the order of its steps."""

import copy
import json

import pytest
import yaml

from draplugin.cli import main
from draplugin.cluster.api import Api, ApiError
from draplugin.ops.switch import run
from draplugin.ops.switch.fleet import GATE, GPU, SWITCHED, UNDER_WAY
from tests.fast import objects as o

OPERATORS = "nvidia.com/gpu.deploy.device-plugin"
CONFIG = "nvidia.com/device-plugin.config"
SLICED = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}"


def daemonset(name, spec, labels=None):
    return {"metadata": o.meta(name, labels=labels), "spec": {"template": {"metadata": {}, "spec": spec}}}


def plugin(name="nvdp-nvidia-device-plugin", mounts="/var/lib/kubelet/device-plugins", env=None, **spec):
    container = {"name": "main", "env": [{"name": key, "value": value} for key, value in (env or {}).items()]}
    volumes = [{"name": "host", "hostPath": {"path": mounts}}, {"name": "configs", "configMap": {"name": "configs"}}]
    return daemonset(name, {"containers": [container], "volumes": volumes} | spec)


def release(part, **settings):
    template = o.our_pod(part, **settings)
    template["spec"]["nodeSelector"] = {SWITCHED: "true"}
    return {"metadata": template["metadata"], "spec": {"template": template}}


def pod(name="train", on="n1", limits=None, container=None, status=None, **spec):
    main = {"name": "main", "resources": {"limits": {GPU: "1"} if limits is None else limits}} | (container or {})
    status = {"phase": "Running", "startTime": o.ago(60)} | (status or {})
    return {"metadata": o.meta(name), "spec": {"nodeName": on, "containers": [main]} | spec, "status": status}


def node(name, kubelet="v1.36.2", labels=None):
    return o.node(name, kubelet=kubelet, labels={OPERATORS: "true"} | (labels or {}), allocatable={GPU: "8"})


class Cluster(Api):
    """Nodes under GPU Operator whose GPUs change hands as soon as they are labelled. None has a GPU free."""

    def __init__(self):
        super().__init__(lazy=True)
        self.version, self.gate, self.kubelet_gate = "v1.36.2", 1, 1
        self.forbidden, self.stuck, self.writes = set(), set(), []
        served = o.device_class(name="extended.gpu.nvidia.com")
        served["spec"]["extendedResourceName"] = GPU
        self.lists = {
            "nodes": [node("n1"), node("n2"), node("n3")],
            "daemonsets": [release("driver"), release("shim"), plugin(nodeSelector={OPERATORS: "true"})],
            "deviceclasses": [o.device_class(), served],
            "pods": [pod()],
            "resourceslices": [],
        }

    def configure(self, **files):
        self.lists["configmaps"] = [{"metadata": o.meta("configs"), "data": files}]

    def node(self, name):
        return next(each for each in self.lists["nodes"] if each["metadata"]["name"] == name)

    def cordoned(self):
        return [each["metadata"]["name"] for each in self.lists["nodes"] if each["spec"].get("unschedulable")]

    def text(self, path):
        return f'kubernetes_feature_enabled{{name="{GATE}"}} {self.gate if path == "/metrics" else self.kubelet_gate}'

    def items(self, path, query=None):
        if (resource := path.rpartition("/")[2]) in self.forbidden:
            raise ApiError("forbidden", 403)
        on = (query or {}).get("fieldSelector", "").partition("spec.nodeName=")[2]
        return iter(copy.deepcopy([e for e in self.lists.get(resource, []) if not on or e["spec"]["nodeName"] == on]))

    def request(self, method, path, body=None, query=None, seconds=None):
        name = path.rpartition("/")[2]
        if method != "GET" and not query:
            self.writes.append(path)
        if method == "PATCH":
            self._patch(self.node(name), body)
        elif name == "eviction":
            self.lists["pods"] = [e for e in self.lists["pods"] if e["metadata"]["name"] != body["metadata"]["name"]]
        elif path.startswith("/api/v1/nodes/"):
            return copy.deepcopy(self.node(name))
        return {"gitVersion": self.version, "versions": [{"version": "v1"}], "metadata": {}}

    def _patch(self, found, patch):
        name, metadata = found["metadata"]["name"], found["metadata"]
        found["spec"] |= patch.get("spec", {})
        for field, changes in patch["metadata"].items():
            metadata[field] = {key: value for key, value in (metadata.get(field, {}) | changes).items() if value}
        if patch["metadata"].get("labels", {}).get(SWITCHED) and name not in self.stuck:
            found["status"]["allocatable"] = {GPU: "0"}
            self.lists["pods"].append(o.our_pod("driver", name))
            self.lists["resourceslices"].append(o.resource_slice(on=name, notes=o.note("gpu-0")))


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr("draplugin.cli.switch.Api", lambda *_: cluster)
    monkeypatch.setattr(run, "_POLL_SECONDS", 0.01)
    return cluster


@pytest.fixture
def switch(cluster, capsys):
    def command(*flags, exit_code=0):
        status, printed = main(["switch", *flags]), capsys.readouterr()
        assert status == exit_code, printed
        return printed.out + printed.err

    return command


@pytest.fixture
def report(cluster, capsys):
    def command(*flags):
        status, body = main(["switch", "--dry-run", "-o=json", *flags]), json.loads(capsys.readouterr().out)
        body["results"] = {each["name"]: each["result"] for each in body["findings"] if each["result"] != "ok"}
        assert (status, cluster.writes) == (3 if "fail" in body["results"].values() else 0, [])
        assert all(each["fix"] for each in body["findings"] if each["result"] != "ok")
        return body

    return command


def test_with_no_nodes_chosen_it_only_reports(cluster, switch):
    printed = switch()
    assert ("n1, n2, n3: no drain is needed" in printed, "Choose nodes" in printed, cluster.writes) == (True, True, [])


@pytest.mark.parametrize(
    ("server", "gate", "kubelet", "kubelet_gate", "expected"),
    [
        ("v1.36.2", 1, "v1.36.2", 1, set()),
        ("v1.36.2", 1, "v1.36.2", 0, {"drain", "limits"}),
        ("v1.36.2", 1, "v1.34.3", 1, {"drain", "limits"}),
        ("v1.34.3", 1, "v1.34.3", 1, {"drain"}),
        ("v1.34.3", 1, "v1.33.4", 1, {"drain", "limits"}),
        ("v1.34.3", 0, "v1.34.3", 0, {"drain", "limits"}),
        ("v1.33.4", 0, "v1.33.4", 0, {"drain", "limits"}),
    ],
)
def test_a_version_that_needs_a_drain_says_so_first(cluster, report, server, gate, kubelet, kubelet_gate, expected):
    cluster.version, cluster.gate, cluster.kubelet_gate = server, gate, kubelet_gate
    cluster.lists["nodes"] = [node("n1", kubelet)]
    assert report("--all")["results"] == dict.fromkeys(expected, "fail")
    allowed = report("--all", "--drain", "--force")
    assert allowed["results"] == dict.fromkeys(expected, "warn")
    assert ("6 minutes" in str(allowed["steps"])) == (expected == {"drain"})


def test_a_release_with_no_shim_needs_the_drain_which_force_does_not_replace(cluster, report):
    del cluster.lists["daemonsets"][1]
    assert report("--force")["results"] == {"drain": "fail"}


def affinity(key):
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def visible(value):
    return {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]}


@pytest.mark.parametrize("kind", ["pod", "deployment", "statefulset", "daemonset", "job", "cronjob"])
@pytest.mark.parametrize(
    ("expected", "changes"),
    [
        ("runtime-class", {"runtimeClassName": "nvidia"}),
        ("visible-devices", {"limits": {}, "container": visible("all")}),
        ("visible-devices", {"container": {"args": ["--gpus=$(NVIDIA_VISIBLE_DEVICES)"]}}),
        ("labels", {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-L4"}}),
        ("labels", {"affinity": affinity("nvidia.com/vgpu.host-driver-branch")}),
        ("priority", {"priorityClassName": "urgent"}),
        (None, {"container": visible("void"), "nodeSelector": {"nvidia.com/gpu.present": "true"}}),
        (None, {"limits": {}, "container": visible("all"), "nodeSelector": {"nvidia.com/gpu.deploy.dcgm": "true"}}),
    ],
)
def test_it_names_the_pods_and_templates_that_depend_on_the_plugin(cluster, report, kind, expected, changes):
    made = pod("it", **changes)
    spec = {"jobTemplate": {"spec": {"template": made}}} if kind == "cronjob" else {"template": made}
    cluster.lists.setdefault(f"{kind}s", []).append(made if kind == "pod" else {"metadata": o.meta("it"), "spec": spec})
    body = report()
    assert body["results"] == ({expected: "warn"} if expected else {})
    assert (f"{kind} team/it" in str(body["findings"])) == bool(expected)


def test_it_names_the_old_pods_that_a_restart_of_the_kubelet_would_fail(cluster, report):
    done = {"initContainerStatuses": [{"name": "init", "state": {"terminated": {}}}]}
    backing_off = {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
    cluster.lists["pods"] += [
        pod("gpu-init", initContainers=[{"name": "init", "resources": {"limits": {GPU: "1"}}}], status=done),
        pod("plain-init", initContainers=[{"name": "init"}], status=done),
        pod("crashing", status=backing_off),
        pod("elsewhere", on="n2", status=backing_off),
        pod("of-dra", status=backing_off | {"extendedResourceClaimStatus": {"resourceClaimName": "claim"}}),
    ]
    cluster.lists["pods"][-1]["metadata"]["creationTimestamp"] = o.ago(-5)
    (found,) = (each for each in report("--node=n1")["findings"] if each["name"] == "kubelet-restart")
    assert found["detail"].endswith(": team/gpu-init, team/crashing")


@pytest.mark.parametrize(
    ("on", "seconds_older", "is_named"), [(None, 9, True), ("n1", 9, True), ("n2", 9, False), (None, -9, False)]
)
def test_also_after_the_switch_it_names_one_behind_an_older_pod_of_dra(cluster, switch, on, seconds_older, is_named):
    switch("--node=n1")
    other = pod("queued", on, status={"extendedResourceClaimStatus": {"resourceClaimName": "claim"}} if on else {})
    cluster.lists["pods"][0]["metadata"]["creationTimestamp"] = o.ago(100)
    other["metadata"]["creationTimestamp"] = o.ago(100 + seconds_older)
    cluster.lists["pods"].append(other)
    assert ("team/train" in switch("--node=n1")) == is_named


def test_a_node_with_no_gpu_is_left_alone_and_one_that_the_plugin_no_longer_selects_is_named(cluster, report):
    cluster.node("n1")["status"]["allocatable"] = {}
    assert (list(report("--all")["steps"]), report("--node=n1")["results"]) == (["n2", "n3"], {"node": "fail"})
    cluster.node("n2")["spec"]["taints"] = [{"key": "later", "effect": "NoSchedule"}]
    cluster.node("n3")["metadata"]["labels"][OPERATORS] = "paused-for-driver-upgrade"
    assert [found["nodes"] for found in report("--all")["findings"] if found["name"] == "old-plugin"] == [["n2", "n3"]]


def test_the_values_take_no_release_off_its_nodes_and_share_no_gpu_that_was_whole(cluster, report):
    for part in cluster.lists["daemonsets"][:2]:
        del part["spec"]["template"]["spec"]["nodeSelector"]
    cluster.configure(whole="version: v1", sliced=SLICED)
    cluster.lists["daemonsets"][2:] = [
        plugin(
            f"{name}-nvidia-device-plugin", env={"DEFAULT_CONFIG": name}, nodeSelector={OPERATORS: "true", name: "1"}
        )
        for name in ("whole", "sliced")
    ]
    cluster.lists["nodes"] = [node("n1", labels={"whole": "1"}), node("n2", labels={"sliced": "1"})]
    body = report()
    assert (body["results"]["values"], {"nodeSelector", "consumableShares"} & body["values"].keys()) == ("warn", set())


@pytest.mark.parametrize("shares", ["4", "2", ""])
def test_labels_of_replicas_are_lost_only_if_the_shares_differ(cluster, report, shares):
    cluster.configure(default=SLICED)
    cluster.lists["daemonsets"][0] = release("driver", NODE_LABELS="true", CONSUMABLE_SHARES=shares)
    cluster.lists["pods"].append(pod("picky", nodeSelector={f"{GPU}.product": "L4-SHARED", f"{GPU}.replicas": "4"}))
    assert ("labels" in report()["results"]) == (shares != "4")


@pytest.mark.parametrize("key", ["requests.nvidia.com/gpu", "count/resourceclaims.resource.k8s.io", "pods"])
def test_quotas(cluster, report, key):
    cluster.lists["resourcequotas"] = [{"metadata": o.meta("gpus"), "status": {"hard": {key: "4"}}}]
    assert report()["results"] == ({} if key == "pods" else {"quota": "warn"})


def test_a_resource_that_changes_its_meaning_or_that_no_class_serves_fails(cluster, report):
    labels = {"nvidia.com/mig.strategy": "single", "nvidia.com/gpu.product": "A100-SXM4-40GB-MIG-1g.5gb"}
    cluster.lists["nodes"] = [node("n1", labels=labels), node("n2")]
    cluster.node("n2")["status"]["allocatable"] = {"nvidia.com/gpu.shared": "32"}
    cluster.lists["pods"].append(pod("small", "n2", {"nvidia.com/gpu.shared": "1"}))
    body = report()
    assert (body["results"], "nvidia.com/mig-1g.5gb" in str(body)) == ({"mig": "fail", "resources": "fail"}, True)


def test_the_values_follow_the_plugins_variables_and_each_nodes_config(cluster, report):
    env = {"DEFAULT_CONFIG": "usual", "MIG_STRATEGY": "mixed", "GDS_ENABLED": "true"}
    cluster.lists["daemonsets"][2] = plugin(env=env, nodeSelector={OPERATORS: "true"})
    cluster.lists["nodes"] = [node("n1", labels={f"{GPU}.product": "L4"}), node("n2", labels={CONFIG: "whole"})]
    cluster.configure(usual=f"flags: {{migStrategy: none, nvidiaDriverRoot: /opt}}\n{SLICED}", whole="version: v1")
    body = report()
    assert body["results"] == {"sharing": "warn", "values": "warn"}
    assert "the plugin's nvidiaDriverRoot is not the same" in str(body["findings"])
    assert body["values"] == {
        "nodeSelector": {SWITCHED: "true"},
        "nvidiaDriverRoot": "/opt",
        "nodeLabels": {"enabled": True, "migStrategy": "mixed"},
        "gpuDirect": {"gdrcopy": "auto", "gds": True, "mofed": "auto"},
        "consumableShares": "4",
        "nodeGroups": [{"name": "config-1", "nodeSelector": {CONFIG: "whole"}, "consumableShares": ""}],
    }


@pytest.mark.parametrize("text", ["{", "[1]", "sharing: 3", "flags: [a]", SLICED.replace("4", "many")])
def test_a_config_that_cannot_be_read_is_said_to_be_so(cluster, report, text):
    cluster.configure(default=text)
    assert report()["results"] == {"sharing": "unknown"}


def test_the_plain_chart_gets_an_affinity_that_keeps_its_own(cluster, report):
    discovery = plugin("nvdp-nvidia-device-plugin-gpu-feature-discovery", mounts="/sys")
    cluster.lists["daemonsets"][2:] = [plugin(affinity=affinity(OPERATORS)), discovery]
    body = report()
    assert body["results"] == {"old-plugin": "fail"}
    ((name, values),) = body["old_plugin_values"].items()
    cluster.lists["daemonsets"][2] = plugin(**values)
    cluster.node("n2")["metadata"]["labels"], cluster.node("n2")["status"]["allocatable"] = {}, {}
    body = report()
    assert (name, body["results"], list(body["steps"])) == ("team/nvdp-nvidia-device-plugin", {}, ["n1", "n3"])


def test_labels_that_would_go_with_the_plugin_stop_the_switch(cluster, report):
    cluster.lists["pods"].append(pod("picky", nodeSelector={"nvidia.com/gpu.product": "NVIDIA-L4"}))
    cluster.lists["daemonsets"].append(plugin("gpu-feature-discovery", "/sys", nodeSelector={OPERATORS: "true"}))
    assert report()["results"] == {"labels": "fail"}
    cluster.lists["daemonsets"][0] = release("driver", NODE_LABELS="true")
    assert report()["results"] == {}


def test_pods_need_the_drain_where_their_mps_daemon_would_leave(cluster, report):
    cluster.node("n1")["metadata"]["labels"]["nvidia.com/mps.capable"] = "true"
    assert (report("--node=n1")["results"], report("--node=n2")["results"]) == ({"drain": "fail"}, {})


def test_a_node_that_has_the_label_and_still_the_plugin_is_not_done(cluster, report):
    cluster.node("n1")["metadata"]["labels"][SWITCHED] = "true"
    assert list(report("--node=n1")["steps"]) == ["n1"]


def test_each_node_is_labelled_and_keeps_a_cordon_that_it_had(cluster, switch):
    cluster.node("n2")["spec"]["unschedulable"] = True
    printed = switch("--all")
    assert ("[3/3] n3: switched" in printed, "no GPU is free" in printed, cluster.cordoned()) == (True, True, ["n2"])
    metadata = cluster.node("n1")["metadata"]
    assert (metadata["labels"], metadata["annotations"]) == ({OPERATORS: "false", SWITCHED: "true"}, {})
    assert not any("eviction" in path for path in cluster.writes)


def test_it_stops_at_the_first_failure_and_another_run_goes_on_from_there(cluster, switch):
    cluster.stuck = {"n2"}
    printed = switch("--all", "--parallel=1", "--timeout=1", "--context=prod", exit_code=3)
    assert "n2: failed: waited 1 s for the old plugin to leave" in printed
    assert "draplugin switch --back --node n2 --context=prod" in printed
    assert (cluster.cordoned(), "/api/v1/nodes/n3" in cluster.writes) == (["n2"], False)
    cluster.stuck = set()
    assert "Already switched: n1." in switch("--all")
    assert (cluster.cordoned(), UNDER_WAY in str(cluster.lists["nodes"])) == ([], False)


def test_the_plugin_does_not_return_while_a_claim_has_a_gpu(cluster, switch, report):
    switch("--node=n1")
    cluster.lists["resourceclaims"], cluster.writes = [o.holding("gpu-0", by="train")], []
    assert report("--back", "--all")["results"] == {"drain": "warn"}
    assert "waited 1 s for team/train to end" in switch("--back", "--all", "--timeout=1", exit_code=3)
    assert (cluster.node("n1")["metadata"]["labels"][OPERATORS], set(cluster.writes)) == ("false", {"/api/v1/nodes/n1"})


def test_the_way_back_needs_a_plugin_and_leaves_other_nodes_labels_alone(cluster, switch, report):
    switch("--node=n1")
    cluster.node("n2")["metadata"]["labels"][OPERATORS], cluster.writes = "false", []
    assert list(report("--back", "--node=n1,n2")["steps"]) == ["n1"]
    del cluster.lists["daemonsets"][2]
    assert report("--back", "--all")["results"] == {"old-plugin": "fail"}


def test_bad_input_and_missing_rights_are_named(cluster, switch, report):
    assert "there is no node n9" in switch("--node=n1,n9", exit_code=1)
    assert "-l is empty" in switch("-l", " ", exit_code=1)
    assert "--timeout is 0" in switch("--timeout=0", exit_code=1)
    cluster.forbidden = {"cronjobs"}
    assert report()["results"] == {"access": "unknown"}
    cluster.forbidden = {"pods"}
    assert "you may not list the cluster's pods" in switch("--all", exit_code=1)


def test_the_report_fits_80_columns_and_obeys_no_escape(cluster, switch, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    cluster.configure(default='flags: {nvidiaDriverRoot: "/\\e[2J"}')
    cluster.lists["pods"].append(pod("a\x1b[2J", runtimeClassName="nvidia", priorityClassName="high"))
    table, _, values = switch().partition("# Values for draplugin's chart\n")
    assert (max(map(len, table.splitlines())) <= 80, "\x1b" in table + values) == (True, False)
    assert yaml.safe_load(values.partition("\n\n")[0])["nvidiaDriverRoot"] == "/\x1b[2J"
