"""When the chart makes its monitoring objects, and how it labels them."""

import pytest

from tests.chart.rendering import kept, pod

OBJECTS = {
    "podMonitor": "PodMonitor/draplugin-pod-monitor",
    "alerts": "PrometheusRule/draplugin-alerts",
    "dashboard": "ConfigMap/draplugin-dashboard",
}


@pytest.mark.parametrize(("key", "name"), OBJECTS.items())
def test_each_is_made_only_when_asked_for_and_goes_with_the_driver(render, key, name):
    objects = render(f"metrics: {{enabled: true, {key}: {{create: true, labels: {{team: 'no'}}}}}}")
    assert set(objects) & set(OBJECTS.values()) == {name}
    assert objects[name]["metadata"]["labels"].items() >= {"team": "no", "app.kubernetes.io/name": "draplugin"}.items()
    assert name not in kept(objects)


@pytest.mark.parametrize("key", OBJECTS)
def test_each_is_refused_by_name_without_metrics(render, key):
    with pytest.raises(ValueError, match=rf"metrics\.{key}\.create needs metrics\.enabled"):
        render(f"metrics: {{{key}: {{create: true}}}}")


@pytest.mark.parametrize("values", ["", "metrics: null", "metrics: {enabled: true, alerts: null, dashboard: null}"])
def test_none_is_made_otherwise(render, values):
    assert set(render(values)) & set(OBJECTS.values()) == set()


@pytest.mark.parametrize("part", ["driver", "shim"])
def test_the_pod_monitor_names_a_port_that_the_pods_have(monitoring, part):
    (endpoint,) = monitoring[OBJECTS["podMonitor"]]["spec"]["podMetricsEndpoints"]
    assert {"name": endpoint["port"], "containerPort": 9401} in pod(monitoring, part)["containers"][0]["ports"]


def test_the_dashboard_has_the_label_of_grafanas_sidecar(monitoring):
    assert monitoring[OBJECTS["dashboard"]]["metadata"]["labels"]["grafana_dashboard"] == "1"
