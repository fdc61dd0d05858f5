"""Each test process keeps one cluster, and starts another only after a failure has left it in doubt."""

import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.cluster.install import NAMESPACE, Install
from tests.cluster.workloads import Workloads
from tests.harness import tools
from tests.harness.cluster import Cluster
from tests.waiting import eventually

FAILED = pytest.StashKey[bool]()


class Stage:
    def __init__(self, new_cluster):
        self._new_cluster = new_cluster
        self._stack = ExitStack()
        self.cluster = None

    def set_up(self, gates):
        wanted = self._new_cluster(gates=gates)
        if self.cluster and self.cluster.all_gates != wanted.all_gates:
            self.tear_down()
        if self.cluster is None:
            self.cluster = self._stack.enter_context(wanted)
            self.install, self.workloads = Install(self.cluster), Workloads(self.cluster)
            self.has_plain_install = self.is_spoilt = False

    def clear_install(self):
        """Take away whatever install is there, quickly."""
        cluster, install = self.cluster, self.install
        if cluster.items(f"/api/v1/namespaces/{NAMESPACE}/secrets"):
            install.helm("uninstall", "draplugin")
        cluster.run("draplugin", "uninstall")
        eventually(lambda: not install.pods(), "the last test's install to go")
        # The next install gets new hardware, with no past.
        shutil.rmtree(install.state.parent, ignore_errors=True)
        self.has_plain_install = False

    def tear_down(self):
        self._stack.close()
        self.cluster = None


def gates_for(item):
    if item.get_closest_marker("no_gates"):
        return False
    return True if item.get_closest_marker("gates") else None


def pytest_collection_modifyitems(items):
    """Tests that need other gates need another cluster, so they come together."""
    items.sort(key=lambda item: (False, None, True).index(gates_for(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[FAILED] = item.stash.get(FAILED, False) or report.failed
    return report


@pytest.fixture(scope="session")
def new_cluster(pytestconfig):
    k8s, kubelets, containerd = map(pytestconfig.getoption, ("--k8s", "--kubelets", "--containerd"))
    return partial(Cluster, k8s, kubelets=kubelets, containerd=containerd)


@pytest.fixture(scope="session")
def _stage(new_cluster):
    stage = Stage(new_cluster)
    yield stage
    stage.tear_down()


@pytest.fixture
def never_rebooted(_stage):
    """The first release reads the machine's boot ID, which is a test node's too only until its first reboot."""
    machines = Path("/proc/sys/kernel/random/boot_id").read_text()
    if _stage.cluster and (_stage.cluster.home / "boot_id").read_text() != machines:
        _stage.tear_down()


@pytest.fixture
def stage(_stage, request):
    gates = request.node.get_closest_marker("gates")
    if gates and tools.control_plane(request.config.getoption("--k8s")).minor < gates.kwargs["since"]:
        pytest.skip(f"this came with Kubernetes 1.{gates.kwargs['since']}")
    _stage.set_up(gates_for(request.node))
    yield _stage
    try:
        if request.node.stash[FAILED]:
            raise AssertionError
        assert "Traceback" not in _stage.install.log()
        _stage.tear_down() if _stage.is_spoilt else _stage.workloads.clear()
    except AssertionError:
        print(_stage.cluster.attempt("kubectl", "get", "pods,resourceclaims,resourceslices", "-A")[1])
        print(_stage.install.log()[-8000:], _stage.cluster.logs("kubelet", 40), sep="\n")
        _stage.tear_down()
        if not request.node.stash[FAILED]:
            raise


@pytest.fixture
def never_used_again(stage):
    """For a test with a device plugin, which the kubelet and the Node go on remembering."""
    stage.is_spoilt = True


@pytest.fixture
def cluster(stage):
    return stage.cluster


@pytest.fixture
def workloads(stage):
    return stage.workloads


@pytest.fixture
def chart(stage):
    """Not installed yet."""
    stage.clear_install()
    return stage.install


@pytest.fixture
def install(stage):
    """Installed with the usual values, ready, and with no restarts behind it."""
    install = stage.install
    usual = stage.has_plain_install and len(install.daemonsets()) == 2
    if not usual or any(daemonset["metadata"]["generation"] > 1 for daemonset in install.daemonsets()):
        stage.clear_install()
        install.install()
        stage.has_plain_install = True
    for part in ("driver", "shim"):
        statuses = [status for pod in install.pods(part) for status in pod["status"].get("containerStatuses", [])]
        if statuses and (statuses[0]["restartCount"] or not install.pids(part)):
            install.restart(part)
    install.wait_until_ready()
    return install
