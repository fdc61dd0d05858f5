"""The alert rules, under promtool. Each case changes some series of a healthy node, beside one that stays healthy."""

import re
from dataclasses import dataclass, field

import pytest
import yaml

from draplugin.driver.snapshot import Mode
from tests import recipes
from tests.harness import tools

MINUTES = 90
GPU = {"gpu": "gpu-0", "uuid": "GPU-0"}
POD = {"workload_namespace": "team", "workload_pod": "train"}


def series(name, component="driver", **labels):
    return name if name == "up" else f"draplugin_{name}", frozenset({"component": component, **labels}.items())


def mode(current):
    return {series("mode", mode=str(each)): int(each == current) for each in Mode}


def health(state, reason=""):
    return {series("gpu_health", **GPU, health="Healthy", reason=""): None} | {
        series("gpu_health", **GPU, health=state, reason=reason): 1
    }


def process(component, in_front):
    values = {"up": 1, "in_front": in_front, "draining": 0, "driver_present": 1, "claims": 1}
    return {series(name, component): value for name, value in (values | {"oldest_call_age_seconds": 0}).items()}


ERRORS = series("calls_total", "shim", call="prepare", outcome="error")
IDLE = series("gpu_idle_seconds", **GPU, device="gpu-0", claim="c", **POD)
PUBLISHED = series("last_publish_timestamp_seconds")
# A value is a constant, promtool's notation at one sample a minute, or None for no such series.
HEALTHY = (
    process("driver", in_front=0)
    | process("shim", in_front=1)
    | mode("Normal")
    | health("Healthy")
    | {series("gpu_cordoned", **GPU): 0, series("oldest_undo_age_seconds", gpu=GPU["gpu"]): 0}
    | {series("gpu_needs_repair", **GPU, repair="reboot"): 0, series("gpu_recent_failures", **GPU): 0}
    | {series("gpu_resets_total", gpu="gpu-0", outcome="error"): 0, series("evictions_total", gpu="gpu-0"): 0}
    | {series("calls_total", "shim", call="prepare", outcome="ok"): f"0+1x{MINUTES}", ERRORS: 0}
    | {series("gpu_holder", gpu="gpu-1", device="gpu-1", claim="other", **POD): 1, PUBLISHED: f"0+60x{MINUTES}"}
)


def gone(component):
    return {key: None for key in HEALTHY if ("component", component) in key[1]}


def down(component):
    return gone(component) | {series("up", component): 0}


@dataclass
class Case:
    changes: dict
    # The alerts that fire, with their labels other than node and severity, and the minute at which they start to.
    alerts: dict = field(default_factory=dict)
    minute: int = MINUTES
    # How many nodes have the changes.
    nodes: int = 1


FAILED = health("Unhealthy", "xid-79") | mode("Partial")
HELD = {series("gpu_holder", gpu="gpu-0", device="gpu-0", claim="c", **POD): 1}
FOR_THE_CLUSTER = {f"Draplugin{name}" for name in ("ManyGPUsUnhealthy", "ManyGPUsDegraded", "ManyNodesInTrouble")}
FOR_THE_CLUSTER.add("DrapluginBrakeEngaged")
INSTANCE = GPU | {"gpu": "gpu-0-mig-1g10gb-19-0"}
TWO_TENANTS = {
    series("gpu_holder", gpu="gpu-0", device=INSTANCE["gpu"], claim="c", **POD): 1,
    series("gpu_holder", gpu="gpu-0", device="gpu-0-mig-1g10gb-19-1", claim="d", **POD | {"workload_pod": ""}): 1,
}
CASES = {
    "all is well": Case({}),
    "one XID on many nodes": Case(
        FAILED
        | HELD
        | {series("gpu_needs_repair", **GPU, repair="reboot"): 1, series("gpu_recent_failures", **GPU): 3}
        | {series("evictions_total", gpu="gpu-0"): f"0+1x{MINUTES}"},
        {"ManyGPUsUnhealthy": {"reason": "xid-79"}},
        2,
        nodes=10,
    ),
    "many GPUs are hot": Case(health("Degraded", "thermal"), {"ManyGPUsDegraded": {"reason": "thermal"}}, 15, nodes=4),
    "no NVIDIA driver on many nodes": Case(mode("NoGPUs"), {"ManyNodesInTrouble": {"mode": "NoGPUs"}}, 15, nodes=4),
    "NVML hangs on many nodes": Case(
        health("Unknown") | mode("Blind"), {"ManyNodesInTrouble": {"mode": "Blind"}}, 15, nodes=4
    ),
    "the brake holds": Case({series("gpu_braked", **GPU): 1}, {"BrakeEngaged": {}}, 2, nodes=3),
    "a GPU is dirty": Case({series("gpu_dirty", **GPU): 1}, {"GPUDirty": GPU}, 15),
    "the brake is off": Case({series("gpu_braked", **GPU): 0}),
    "no reset cures a GPU": Case(
        {series("gpu_needs_repair", **GPU, repair="reboot"): 1}, {"GPUNeedsRepair": GPU | {"repair": "reboot"}}, 2
    ),
    "a GPU fails twice in a day": Case({series("gpu_recent_failures", **GPU): 2}),
    "a GPU keeps failing": Case({series("gpu_recent_failures", **GPU): 3}, {"GPUKeepsFailing": GPU}, 2),
    "resets fail": Case(
        {series("gpu_resets_total", gpu="gpu-0", outcome="error"): f"0+1x{MINUTES}"},
        {"GPUResetFailed": {"gpu": "gpu-0"}},
        2,
    ),
    "pods are evicted": Case(
        {series("evictions_total", gpu="gpu-0"): f"0+1x{MINUTES}"}, {"PodsEvicted": {"gpu": "gpu-0"}}, 2
    ),
    "an idle GPU fails": Case(FAILED, {"GPUUnhealthy": GPU | {"reason": "xid-79"}}, 2),
    "a held GPU fails": Case(
        FAILED | {series("gpu_holder", gpu="gpu-0", device="gpu-0", claim="c", **POD): 1},
        {"GPUUnhealthy": GPU | {"reason": "xid-79"}, "PodOnUnhealthyGPU": POD | {"gpu": "gpu-0", "reason": "xid-79"}},
        2,
    ),
    "two drivers report one failure": Case(
        FAILED
        | {series("gpu_health", **GPU, health="Unhealthy", reason="xid-79", pod="new"): 1}
        | {series("gpu_holder", gpu="gpu-0", device="gpu-0", claim="c", **POD, pod=pod): 1 for pod in ("", "new")},
        {"GPUUnhealthy": GPU | {"reason": "xid-79"}, "PodOnUnhealthyGPU": POD | {"gpu": "gpu-0", "reason": "xid-79"}},
        2,
    ),
    "a partitioned GPU fails, and one of its pods is not known": Case(
        FAILED | TWO_TENANTS,
        {"GPUUnhealthy": GPU | {"reason": "xid-79"}, "PodOnUnhealthyGPU": POD | {"gpu": "gpu-0", "reason": "xid-79"}},
        2,
    ),
    "a MIG instance fails alone": Case(
        mode("Partial")
        | {series("gpu_health", **INSTANCE, health="Unhealthy", reason="xid-48"): 1}
        | {series("gpu_holder", gpu="gpu-0", device="gpu-0-mig-1g10gb-19-2", claim="e", workload_pod="beside"): 1}
        | TWO_TENANTS,
        {
            "GPUUnhealthy": INSTANCE | {"reason": "xid-48"},
            "PodOnUnhealthyGPU": POD | {"gpu": INSTANCE["gpu"], "reason": "xid-48"},
        },
        2,
    ),
    "a GPU is hot": Case(health("Degraded", "thermal"), {"GPUDegraded": GPU | {"reason": "thermal"}}, 15),
    "a hot GPU is cordoned": Case(health("Degraded", "thermal") | {series("gpu_cordoned", **GPU): 1}),
    "NVML hangs": Case(health("Unknown") | mode("Blind"), {"GPUHealthUnknown": GPU}, 10),
    "a GPU is left out": Case(mode("Partial"), {"GPULeftOut": {}}, 15),
    "a held GPU does nothing": Case({IDLE: f"0+60x{MINUTES}"}, {"GPUHeldIdle": GPU | POD | {"claim": "c"}}, 65),
    "a held GPU works now and then": Case({IDLE: "0+60x50 0+60x39"}),
    "an idle GPU is no longer watched": Case({IDLE: "0+60x62 stale"}),
    "a full disk": Case(mode("NoDisk"), {"NoGPUs": {}}, 15),
    "no NVIDIA driver": Case(health("Unknown") | mode("NoGPUs"), {"NoGPUs": {}}, 15),
    "a rival": Case(mode("Yielding") | {series("in_front", "shim"): 0}, {"Yielding": {}}, 15),
    "a forgotten pause": Case(health("Unknown") | mode("Paused"), {"LeftPaused": {}}, 60),
    "no API server": Case(mode("NoAPIServer") | {PUBLISHED: 0}, {"NotPublishing": {}}, 11),
    "the driver crashes": Case(down("driver") | {series("driver_present", "shim"): 0}, {"DriverAbsent": {}}, 15),
    "the shim crashes": Case(down("shim") | {series("in_front"): 1}, {"ShimDown": {}}, 15),
    "the shim is turned off": Case(gone("shim") | {series("in_front"): 1}),
    "both crash": Case(down("driver") | down("shim"), {"NobodyAnswers": {}}, 5),
    "neither is in front": Case({series("in_front", "shim"): 0}, {"NobodyAnswers": {}}, 5),
    "prepares keep failing": Case({ERRORS: f"0+1x{MINUTES}"}, {"CallsFailing": {"call": "prepare"}}, 11),
    "one prepare fails": Case({ERRORS: f"0 0 1x{MINUTES}"}),
    "a call hangs": Case({series("oldest_call_age_seconds"): f"0+60x{MINUTES}"}, {"CallStuck": {}}, 4),
    "calls wait, within their deadline": Case({series("oldest_call_age_seconds", "shim"): 44}),
    "an undo hangs": Case(
        {series("oldest_undo_age_seconds", gpu=GPU["gpu"]): f"0+60x{MINUTES}"}, {"UndoStuck": {"gpu": GPU["gpu"]}}, 11
    ),
    "a long drain": Case({series("draining", "shim"): 1}, {"LongDrain": {}}, 60),
}


@pytest.fixture(scope="module")
def alerts(rules):
    return {rule["alert"]: rule for group in rules["groups"] for rule in group["rules"] if "alert" in rule}


def selector(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def inputs(node, values):
    return [
        {
            "series": selector(name, {"job": "draplugin", "node": node, **dict(labels)}),
            "values": value if isinstance(value, str) else f"{value}x{MINUTES}",
        }
        for (name, labels), value in values.items()
        if value is not None
    ]


def expected(rule, labels, value=1):
    """The alert as it should be sent. An annotation that uses a label which the alert lacks is a KeyError."""
    labels = ({} if rule["alert"] in FOR_THE_CLUSTER else {"node": "node-a"}) | labels | rule["labels"]
    annotations = {
        key: re.sub(r"{{ \$labels\.(\w+) }}", lambda match: labels[match[1]], text).replace("{{ $value }}", str(value))
        for key, text in rule["annotations"].items()
    }
    return {"exp_labels": labels, "exp_annotations": annotations}


def unit_test(case, alerts):
    """Nothing fires early, each alert fires on time, and no other ever does."""
    firing = {f"Draplugin{name}": labels for name, labels in case.alerts.items()}

    def ever_fired(by_minute, names):
        return {
            "expr": 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1d]))',
            "eval_time": f"{by_minute}m",
            "exp_samples": [{"labels": selector("", {"alertname": name}), "value": 1} for name in names],
        }

    changed = ["node-a", *(f"node-{number}" for number in range(1, case.nodes))]
    return {
        "input_series": [line for node in changed for line in inputs(node, HEALTHY | case.changes)]
        + inputs("node-b", HEALTHY),
        "promql_expr_test": [ever_fired(case.minute - 1, []), ever_fired(MINUTES, firing)],
        "alert_rule_test": [
            {
                "alertname": name,
                "eval_time": f"{case.minute}m",
                "exp_alerts": [expected(alerts[name], labels, case.nodes)],
            }
            for name, labels in firing.items()
        ],
    }


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_which_alerts_fire_and_when(prometheus_programs, rules, alerts, tmp_path, case):
    assert "SUCCESS" in promtool(prometheus_programs, rules, unit_test(case, alerts), tmp_path)


def promtool(programs, rules, test, folder):
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    return tools.run(programs / "promtool", "test", "rules", folder / "test.yaml")


def test_gpus_that_fail_one_by_one_or_beside_a_storm_are_named(prometheus_programs, rules, tmp_path):
    def fails(node, reason, minute):
        return inputs(node, {series("gpu_health", **GPU, health="Unhealthy", reason=reason): f"_x{minute} 1x{MINUTES}"})

    one_by_one = [line for n in range(5) for line in fails(f"old-{n}", "lost", 1 + 20 * n)]
    storm = [line for n in range(5) for line in fails(f"new-{n}", "xid-48", 30)]
    storm += fails("later", "xid-48", 60)
    counts = {"DrapluginGPUUnhealthy": 6, "DrapluginManyGPUsUnhealthy": 1}
    firing = {
        "expr": 'count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1d]))',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": selector("", {"alertname": name}), "value": n} for name, n in counts.items()],
    }
    test = {"input_series": one_by_one + storm, "promql_expr_test": [firing]}
    assert "SUCCESS" in promtool(prometheus_programs, rules, test, tmp_path)


def test_each_alert_has_a_case_and_a_place_in_the_docs(alerts):
    assert {f"Draplugin{name}" for case in CASES.values() for name in case.alerts} == set(alerts)
    runbook = (tools.REPO / "docs/runbook.md").read_text()
    entries = re.findall(r"^## (\w+)\n\n\*(\w+), after (\w+)\.\*", runbook, re.M)
    assert entries == [(name, rule["labels"]["severity"].title(), rule["for"]) for name, rule in alerts.items()]


def test_each_alert_names_the_node_the_gpu_the_cause_and_the_action(alerts):
    for case in CASES.values():
        for name, labels in case.alerts.items():
            said = expected(alerts[f"Draplugin{name}"], labels)["exp_annotations"]
            assert list(said) == ["summary", "description", "action", "runbook"]
            assert "node-a" in said["summary"] or f"Draplugin{name}" in FOR_THE_CLUSTER
            assert labels.get("gpu", "") in said["summary"]
            assert labels.get("reason", "") in said["description"]
            assert said["runbook"] == f"docs/runbook.md#draplugin{name.lower()}"


def test_the_recipes_give_dcgms_figures_to_the_pods(prometheus_programs, tmp_path):
    def ours(name, uuid, device, **labels):
        return selector(f"draplugin_{name}", {"node": "node-a", "uuid": uuid, "device": device, **labels})

    def dcgm(name, uuid, **labels):
        return selector(f"DCGM_FI_PROF_{name}", {"gpu": "0", "UUID": uuid, "device": "nvidia0", **labels})

    def pod(name):
        return POD | {"workload_pod": name}

    small, large = "gpu-1-mig-1g10gb-19-4", "gpu-1-mig-3g40gb-9-0"
    values = {
        # Two pods share one GPU, and two exporters report it during their rollout.
        ours("gpu_holder", "GPU-0", "gpu-0", **pod("a")): 1,
        ours("gpu_holder", "GPU-0", "gpu-0", **pod("b")): 1,
        **{dcgm(name, "GPU-0", pod=each): 0.5 for name in ("PIPE_TENSOR_ACTIVE", "GR_ENGINE_ACTIVE") for each in "xy"},
        ours("gpu_holder", "GPU-1", small, **pod("c")): 1,
        ours("gpu_holder", "GPU-1", large, **pod("d")): 1,
        ours("mig_memory_used_bytes", "GPU-1", small, gpu_instance="2"): 0,
        ours("mig_memory_used_bytes", "GPU-1", large, gpu_instance="1"): 2**30,
        dcgm("PIPE_TENSOR_ACTIVE", "GPU-1", GPU_I_ID="1"): 0.125,
        dcgm("GR_ENGINE_ACTIVE", "GPU-1", GPU_I_ID="1"): 0.75,
        dcgm("GR_ENGINE_ACTIVE", "GPU-1", GPU_I_ID="2"): 0.25,
        dcgm("PIPE_TENSOR_ACTIVE", "GPU-free"): 0,
    }
    answers = (
        [({"uuid": "GPU-0"} | pod(name), 0.5) for name in "ab"],
        [({"uuid": "GPU-1", "device": small} | pod("c"), 0.25), ({"uuid": "GPU-1", "device": large} | pod("d"), 0.75)],
    )
    test = {
        "input_series": [{"series": name, "values": str(value)} for name, value in values.items()],
        "promql_expr_test": [
            {"expr": query, "exp_samples": [{"labels": selector("", each), "value": value} for each, value in answer]}
            for query, answer in zip(recipes.queries(), answers, strict=True)
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in tools.run(prometheus_programs / "promtool", "test", "rules", tmp_path / "test.yaml")
