"""What `status` makes of slices, claims and our pods, and how the commands that only look ask and print."""

from collections import Counter

import pytest

from draplugin.cli.status import Tables
from draplugin.cluster.api import Api
from draplugin.errors import Problem
from draplugin.names import GPUS_ANNOTATION
from draplugin.ops.doctor.collect import collect_releases
from draplugin.ops.doctor.model import Plan
from draplugin.ops.status.nodes import node_statuses, read_status
from draplugin.ops.why.collect import explain_cluster
from tests.fast import objects as o
from tests.fast.ops.test_why import starting


def status(**changes):
    (node,) = node_statuses(o.snapshot(**changes), o.DRIVER)
    return node


def test_gpus_that_left_the_slice_are_shown_in_their_place():
    notes = o.note("gpu-10") | o.note("gpu-2", "Unhealthy", "XID 79") | o.note("gpu-3", cordon="")
    stale = o.resource_slice(o.gpu("gpu-2"), generation=1)
    node = status(slices=[stale, o.resource_slice(o.gpu("gpu-10"), notes=notes, generation=2)])
    assert [(gpu.name, gpu.offered) for gpu in node.gpus] == [("gpu-2", False), ("gpu-3", False), ("gpu-10", True)]
    assert node.troubles == ["gpu-2 is Unhealthy"]


def test_a_mig_device_is_shown_once_it_is_held_or_differs_from_its_gpu():
    first, second = (f"gpu-0-mig-3g40gb-9-{start}" for start in (0, 4))
    assert [gpu.name for gpu in status(slices=o.partitioned()).gpus] == ["gpu-0"]
    slices = o.partitioned(o.note("gpu-0", "Degraded") | o.note(second, "Unhealthy"))
    gpus = status(slices=slices, claims=[o.holding(first)]).gpus
    assert [(gpu.name, gpu.parent, gpu.health) for gpu in gpus] == [
        ("gpu-0", None, "Degraded"),
        (first, "gpu-0", "Degraded"),
        (second, "gpu-0", "Unhealthy"),
    ]


def test_every_holder_is_printed_and_the_clusters_text_stays_text(capsys):
    claims = [o.holding("gpu-0", name, name, shareID=name) for name in "ab"]
    claims.append(o.holding("gpu-0", "dcgm", "dcgm", adminAccess=True))
    slices = [o.resource_slice(o.gpu("gpu-0"), notes=o.note("gpu-0", "Degraded", "\x1b[31mhot\n"))]
    Tables(wide=True).say_all([status(claims=claims, slices=slices)])
    assert r"team/a (share), team/b (share), team/dcgm (admin)  \x1b[31mhot\n" in capsys.readouterr().out


def test_holders_outlast_the_slices_and_our_pods():
    node = status(slices=[], our_pods=[], claims=[o.holding("gpu-0")])
    assert (node.gpus[0].health, node.gpus[0].holders[0].pods) == ("Unknown", ["team/pod"])
    assert node.troubles == ["the driver is Missing", "the shim is Missing"]


def test_in_a_rollout_the_better_pod_counts_and_an_install_may_have_no_shims():
    node = status(our_pods=[o.our_pod("driver"), o.our_pod("driver", state="ImagePullBackOff")])
    assert (node.driver, node.shim, node.troubles) == ("Ready", "Missing", [])


@pytest.mark.parametrize("annotation", ["", "[]", '{"gpu-0": 7}', '{"gpu-0": {"health": null, "uuid": []}}'])
def test_a_damaged_annotation_costs_only_the_health(annotation):
    found = o.resource_slice(o.gpu("gpu-0"))
    found["metadata"]["annotations"] = {GPUS_ANNOTATION: annotation}
    assert [(gpu.name, gpu.health) for gpu in status(slices=[found]).gpus] == [("gpu-0", "Unknown")]


class PagingApi(Api):
    def __init__(self, **lists):
        self._lists, self._resource_version, self.requests = lists, "v1", Counter()

    def request(self, method, path, body=None, query=None, seconds=0):
        self.requests[path] += 1
        if "limit" not in (query or {}):
            return {"metadata": {}, "versions": [{"version": "v1"}]}
        found, start = self._lists.get(path.rpartition("/")[2], []), int(query.get("continue", 0))
        end = start + int(query["limit"])
        return {"items": found[start:end], "metadata": {"continue": str(end) if end < len(found) else ""}}

    def text(self, path, query=None):
        self.requests[path] += 1
        return ""


def test_another_namespace_than_the_drivers_is_refused_and_not_taken_for_a_missing_driver():
    class Namespaced(PagingApi):
        def items(self, path, query=None):
            return iter([]) if "/namespaces/team/" in path else super().items(path, query)

    lists = {"nodes": [o.node()], "resourceslices": [o.resource_slice(o.gpu("gpu-0"))]}
    with pytest.raises(Problem, match="which is draplugin and not team: leave -n out"):
        read_status(Namespaced(**lists, pods=[o.our_pod("driver")]), o.DRIVER, "team")
    assert [node.driver for node in read_status(Namespaced(**lists), o.DRIVER, "team")] == ["Missing"]


def test_a_large_cluster_takes_pages_and_no_request_for_each_node_or_pod():
    names = [f"n{n}" for n in range(501)]
    api = PagingApi(
        nodes=[o.node(name) for name in names],
        pods=[o.our_pod("driver", name, ready="False") for name in names] + [starting()] * 100,
    )
    assert len(read_status(api, o.DRIVER, None)) == len(names)
    assert len(explain_cluster(api, None)[0]) == 100
    assert len(collect_releases(api, Plan(o.DRIVER))[0].gpu_nodes) == len(names)
    assert api.requests.total() < 45
