import os
import shutil
from functools import partial

import pytest

from tests.chart.rendering import rendered, run_helm
from tests.harness import tools


@pytest.fixture(params=tools.HELM_VERSIONS, ids="helm{}".format)
def major(request):
    return request.param


@pytest.fixture
def helm(major):
    return partial(run_helm, major=major)


@pytest.fixture
def render(major):
    return partial(rendered, major=major)


@pytest.fixture(scope="session")
def monitoring():
    """The objects of a release that has all monitoring on."""
    return rendered(
        "metrics: {enabled: true, podMonitor: {create: true}, alerts: {create: true}, dashboard: {create: true}}"
    )


@pytest.fixture(scope="session")
def rules(monitoring):
    return monitoring["PrometheusRule/draplugin-alerts"]["spec"]


@pytest.fixture(scope="session")
def prometheus_programs():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        pytest.skip("unpacking Debian's Prometheus needs root and apt-get")
    return tools.prometheus()
