"""From a PID to its pod, and the bound on what is reported."""

from types import SimpleNamespace

import pytest

from draplugin.cluster.pods import NodePod
from draplugin.driver.culprits import Culprits, _Budget
from draplugin.gpu.model import Event, EventKind
from draplugin.health.intake import Sighting
from draplugin.storage import clock

POD = NodePod("a-1", kubelet_uid="a-1")


@pytest.mark.parametrize(
    ("cgroup", "age", "expected"),
    [
        ("0::/kubepods.slice/kubepods-besteffort-poda_1.slice/cri-containerd-9.scope", 0, [POD]),
        ("0::/../../poda-1/9", 0, [POD]),
        ("0::/system.slice/cron.service", 0, []),
        ("0::/kubepods/poda-1/9", 3600, None),
    ],
)
def test_a_recent_pid_is_traced_by_its_cgroup(tmp_path, cgroup, age, expected):
    (tmp_path / "42").mkdir()
    (tmp_path / "42/cgroup").write_text(cgroup)
    cache = SimpleNamespace(pods=[NodePod("b-2", kubelet_uid="b-2"), POD])
    state = SimpleNamespace(context=SimpleNamespace(machine=SimpleNamespace(processes=tmp_path), cache=cache))
    xid = Sighting("GPU-a", Event(EventKind.XID, 31), clock.now() - age, 42)
    assert Culprits(state, None)._pods_by_pid(xid) == expected


def test_a_storm_gets_a_burst_of_reports_and_then_one_a_minute():
    new, repeats = _Budget(), _Budget()
    assert sum(new.allows(second, second) for second in range(590)) == 16 + 9
    assert sum(repeats.allows("the same", second) for second in range(590)) == 1
