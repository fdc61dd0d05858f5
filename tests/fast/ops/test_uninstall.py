"""What the retirer and `draplugin uninstall` delete and evict, in which order, and when they must not."""

import itertools

import pytest

from draplugin.cluster.api import ApiError
from draplugin.errors import Problem
from draplugin.ops import workloads
from draplugin.ops.uninstall import uninstall
from draplugin.ops.uninstall.helm import Release
from draplugin.ops.uninstall.uninstall import Uninstall
from draplugin.ops.view.components import APP_LABEL
from draplugin.plugin.probes import serve_probes
from draplugin.retirer.retire import Retirer
from tests.fast import objects as o
from tests.fast.helpers import free_port
from tests.fast.ops.memory_api import RESOURCES, MemoryApi, add_workload

RELEASE = Release("draplugin", "draplugin")
DRIVER_ACCOUNT = "/api/v1/namespaces/draplugin/serviceaccounts/draplugin-driver"
SHIM_POD = "/api/v1/namespaces/draplugin/pods/shim-n1"


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    for module in (uninstall, workloads):
        monkeypatch.setattr(module, "_POLL_SECONDS", 0)


def uninstalled(nodes=0):
    """The cluster as `helm uninstall` leaves it."""
    api = MemoryApi()
    for path in RELEASE.kept:
        api.put(path)
    api.put(RELEASE.shim, {"status": {"observedGeneration": 1, "desiredNumberScheduled": nodes}})
    return api


def add_shim_pod(api, port=1, path=SHIM_POD, address="127.0.0.1", **options):
    pod = o.our_pod("shim", **options)
    pod["spec"]["serviceAccountName"] = "draplugin-shim"
    pod["spec"]["containers"][0]["ports"] = [{"containerPort": port}]
    pod["status"]["podIP"] = address
    api.put(path, pod)


def shim_that_answers(why_needed):
    serve_probes(port := free_port(), {"/retirable": lambda: why_needed})
    return port


def install_again(api):
    """As Helm does it: the driver's account comes first, and each kept object is adopted or made anew."""
    for path in (DRIVER_ACCOUNT, *RELEASE.kept):
        api.put(path)


def deleted(api):
    return [path for method, path in api.writes if method == "DELETE"]


def retire(api, steps=3):
    for _ in range(steps):
        if RELEASE.retirer in api.objects:
            Retirer(api, RELEASE).step()


def run_uninstall(api, evict=False, seconds=60):
    said = []
    return Uninstall(api, RELEASE, seconds, said.append).run(evict=evict), "\n".join(said)


def test_the_retirer_deletes_the_shim_then_its_permissions_then_itself():
    api = uninstalled(nodes=1)
    add_shim_pod(api, shim_that_answers(None))
    retire(api)
    assert deleted(api) == [RELEASE.shim], "a pod that is leaving still needs its permissions"

    del api.objects[SHIM_POD]
    role_uid = api.objects[RELEASE.retirer_role]["metadata"]["uid"]
    retire(api)
    assert deleted(api) == [RELEASE.shim, *RELEASE.shim_support, RELEASE.retirer, RELEASE.retirer_role]
    # The garbage collector takes the rest.
    assert {api.objects[path]["metadata"]["ownerReferences"][0]["uid"] for path in api.paths()} == {role_uid}


@pytest.mark.parametrize(
    ("arrange", "logged"),
    [
        (lambda api: api.put(DRIVER_ACCOUNT), "the driver is installed"),
        (lambda api: api.put(RELEASE.daemonset("driver")), "the driver is installed"),
        (lambda api: None, "some nodes have no shim pod to ask"),
        (lambda api: add_shim_pod(api, shim_that_answers("it has 2 claims")), "on n1, it has 2 claims"),
        (lambda api: add_shim_pod(api, free_port()), "on n1, the shim does not answer"),
        (lambda api: add_shim_pod(api, address=None, state="ErrImagePull"), "on n1, the shim has not started"),
    ],
    ids=["an install has begun", "installed", "no pod", "claims are left", "no answer", "not started"],
)
def test_the_retirer_deletes_nothing_while_a_node_may_need_the_shim(caplog, arrange, logged):
    caplog.set_level("INFO")
    arrange(api := uninstalled(nodes=1))
    retire(api)
    assert (api.writes, logged in caplog.text) == ([], True)


def test_a_pod_that_will_never_start_does_not_keep_the_shim_beside_one_that_runs():
    api = uninstalled(nodes=1)
    add_shim_pod(api, shim_that_answers(None))
    add_shim_pod(api, path=f"{SHIM_POD}-new", address=None, state="ErrImagePull")
    retire(api)
    assert deleted(api) == [RELEASE.shim]


@pytest.mark.parametrize("remove", [retire, run_uninstall])
def test_an_install_at_any_request_loses_nothing_that_it_has_adopted(remove):
    for moment in itertools.count():
        api, requests = uninstalled(), itertools.count()
        api.before = lambda *_, api=api, requests=requests, moment=moment: (
            next(requests) == moment and install_again(api)
        )
        try:
            remove(api)
        except Problem as problem:
            refusal = str(problem)
        else:
            refusal = None
        if DRIVER_ACCOUNT not in api.objects:
            break
        assert refusal in (None, "a precondition failed") or "has been installed again" in refusal
        assert api.paths() >= set(RELEASE.kept), moment
        assert not any(api.objects[path]["metadata"].get("ownerReferences") for path in RELEASE.kept), moment
    assert moment > 30


def test_uninstall_removes_all_that_was_kept_with_the_shim_first():
    is_done, said = run_uninstall(api := uninstalled())
    assert (is_done, deleted(api), api.paths()) == (True, RELEASE.kept, set())
    assert said.endswith("Nothing of draplugin in namespace draplugin is left.")


def test_uninstall_keeps_the_permissions_of_a_shim_that_is_still_draining():
    add_shim_pod(api := uninstalled())
    is_done, said = run_uninstall(api, seconds=0)
    assert (is_done, deleted(api), "shim-n1 is still draining" in said) == (False, [RELEASE.shim], True)


def test_uninstall_touches_no_workload_unless_it_is_asked_to():
    add_shim_pod(api := uninstalled())
    add_workload(api, "training")
    is_done, said = run_uninstall(api)
    assert (is_done, api.writes) == (False, [])
    assert ("team/training on n1" in said, "add --evict" in said) == (True, True)


def test_only_pods_that_need_our_shim_are_evicted_and_after_the_stale_slices_have_gone():
    add_shim_pod(api := uninstalled())
    add_shim_pod(api, path=f"{SHIM_POD}-3", on="n3")
    api.put(stale := f"{RESOURCES}/resourceslices/n1", o.resource_slice())
    api.put(f"{RESOURCES}/resourceslices/n3", o.resource_slice(on="n3", ours=False))
    ours = add_workload(api, "ours")
    add_workload(api, "of-another-driver", driver="net.example.com")
    add_workload(api, "on-a-node-with-no-shim", node="n2")
    add_workload(api, "served-by-nvidias-driver", node="n3")
    api.before = lambda method, path: (
        (method, path) == ("DELETE", RELEASE.shim) and [api.objects.pop(each) for each in (SHIM_POD, f"{SHIM_POD}-3")]
    )
    assert run_uninstall(api, evict=True)[0]
    assert api.writes == [("DELETE", stale), ("POST", f"{ours}/eviction"), *(("DELETE", path) for path in RELEASE.kept)]


def test_the_slices_of_a_newer_install_are_not_stale():
    add_shim_pod(api := uninstalled())
    api.put(current := f"{RESOURCES}/resourceslices/n1", o.resource_slice())
    metadata = {"labels": APP_LABEL | {"app.kubernetes.io/component": "driver"}}
    newer = {"metadata": metadata, "spec": {"template": o.our_pod("driver")}}
    api.put("/apis/apps/v1/namespaces/elsewhere/daemonsets/new-driver", newer)
    run_uninstall(api, seconds=0)
    assert deleted(api) == [RELEASE.shim]
    assert current in api.objects


def test_an_eviction_waits_for_a_disruption_budget_and_spares_a_new_pod_of_the_same_name():
    add_shim_pod(api := uninstalled())
    guarded, replaced = add_workload(api, "guarded"), add_workload(api, "replaced")
    refusals = [ApiError("the budget", 429)] * 3

    def before(method, path):
        if path == f"{guarded}/eviction" and refusals:
            raise refusals.pop()
        if path == f"{replaced}/eviction":
            api.objects[replaced]["metadata"]["uid"] = "a new pod"
        if (method, path) == ("DELETE", RELEASE.shim):
            del api.objects[SHIM_POD]

    api.before = before
    is_done, said = run_uninstall(api, evict=True)
    assert (is_done, guarded in api.objects, replaced in api.objects) == (True, False, True)
    assert said.count("team/guarded: waiting for its PodDisruptionBudget") == 1
