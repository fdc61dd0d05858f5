"""Many GPUs at once: how `gpu` chooses and changes them, and when a node has too few."""

import json
import threading

import pytest

from draplugin.cli import main
from draplugin.cli.common import many_gpus
from draplugin.cluster.api import ApiError
from draplugin.names import NODE_ANNOTATION
from draplugin.ops.node import many
from draplugin.ops.status.nodes import node_statuses
from tests.fast import objects as o
from tests.fast.ops.memory_api import RESOURCES, MemoryApi
from tests.fast.ops.test_doctor import conclusions, daemonset

WELL = {}


def failed(code, **more):
    return {"health": "Unhealthy", "code": code} | more


def slice_of(node, *gpus, **node_note):
    notes = {f"gpu-{n}": o.note(f"gpu-{n}")[f"gpu-{n}"] | gpu for n, gpu in enumerate(gpus)}
    found = o.resource_slice(
        *(o.gpu(name) for name in notes if notes[name]["health"] == "Healthy"), on=node, notes=notes
    )
    found["metadata"]["annotations"][NODE_ANNOTATION] = json.dumps({"passedOver": 0} | node_note)
    return found


class Fleet(MemoryApi):
    def __init__(self):
        super().__init__()
        self.ran, self.on_exec = [], lambda pod: None
        for found in (
            slice_of("a", failed("xid-48"), failed("xid-48"), {"cordon": "Fan"}),
            slice_of("b", failed("xid-48"), failed("lost", reason="not XID 48", cordon="\x1b[2J"), WELL),
        ):
            name = found["spec"]["nodeName"]
            self.put(f"{RESOURCES}/resourceslices/{name}", found)
            self.put(f"/api/v1/nodes/{name}", o.node(name, labels={"pool": name}))
            self.put(f"/api/v1/namespaces/draplugin/pods/driver-{name}", o.our_pod("driver", on=name))
        self.put(f"{RESOURCES}/namespaces/team/resourceclaims/c", o.holding("gpu-0", "c", "train", on="a"))
        monitor = o.holding("gpu-0", "m", "dcgm", on="a", adminAccess=True)
        self.put(f"{RESOURCES}/namespaces/team/resourceclaims/m", monitor)

    def execute(self, namespace, pod, container, command):
        self.on_exec(pod)
        self.ran.append(f"{pod[-1]}/{command[-1].removeprefix('GPU-')}")
        return 0, "done\n", ""


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.setattr(many_gpus, "Api", lambda *_: api)
    monkeypatch.setenv("COLUMNS", "80")
    return (api := Fleet())


@pytest.fixture
def gpu(fleet, capsys):
    return lambda *words: (main(["gpu", *words]), "".join(capsys.readouterr()))


@pytest.mark.parametrize("choice", ["--xid=48", "--xid=XID 48", "--xid=xid-048", "--code=48", "--reason=Xid_48"])
def test_a_listing_goes_by_the_code_and_asks_no_node(fleet, gpu, choice):
    status, output = gpu("list", choice, "-o", "json")
    rows = [(row["node"], row["name"], row["pods"]) for row in json.loads(output)["gpus"]]
    assert rows == [("a", "gpu-0", ["team/train"]), ("a", "gpu-1", []), ("b", "gpu-0", [])]
    assert (status, fleet.ran) == (0, [])


def test_the_table_fits_and_obeys_nothing(gpu):
    lines = gpu("list", "--all")[1].splitlines()
    assert (len(lines), max(map(len, lines)) <= 80, r"\x1b[2J" in lines[5]) == (7, True, True)


@pytest.mark.parametrize(
    ("words", "touched"),
    [
        ("clear --xid 48,79", "a/gpu-0 a/gpu-1 b/gpu-0"),
        ("reset --code lost --xid 48 -l pool=b", "b/gpu-0 b/gpu-1"),
        ("cordon --all --node a --reason lost", "a/gpu-0 a/gpu-1"),
        ("clear GPU-2 --all", "a/gpu-2 b/gpu-2"),
        ("uncordon --all", "a/gpu-2 b/gpu-1"),
        ("uncordon --reason fan", "a/gpu-2"),
    ],
)
def test_a_change_is_shown_and_made_only_when_confirmed(fleet, gpu, words, touched):
    status, output = gpu(*words.split())
    assert (status, "add --yes" in output, "HELD BY" in output) == (1, True, True)
    assert (gpu(*words.split(), "--dry-run", "--yes")[0], fleet.ran) == (0, [])
    assert (gpu(*words.split(), "--yes")[0], sorted(fleet.ran)) == (0, touched.split())


@pytest.mark.parametrize(("answer", "expected"), [(" Y", (0, 1)), ("", (1, 0)), ("no", (1, 0))])
def test_a_terminal_is_asked(fleet, gpu, monkeypatch, answer, expected):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: answer)
    status, output = gpu("clear", "--code=lost")
    assert ((status, len(fleet.ran)), "Clear 1 GPU on 1 node? [y/N]" in output) == (expected, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("clear --code lots", "no GPU has the reason code lots; these nodes have lost, xid-48"),
        ("clear -l pool=c", "none of these nodes"),
        ("reset gpu-9 --all", "the name or UUID 'gpu-9'"),
        ("uncordon --reason fna --node a", "cordoned for 'fna', only for 'Fan'"),
    ],
)
def test_an_empty_choice_is_named(fleet, gpu, words, said):
    status, output = gpu(*words.split(), "--yes")
    assert (status, said in output, fleet.ran) == (1, True, [])


@pytest.mark.parametrize(
    "words", ["cordon --reason lost", "clear --node a", "clear --xid x", "clear gpu-0 --selector=", "reset 0 --dry-run"]
)
def test_what_chooses_nothing_is_a_wrong_command_line(gpu, words):
    with pytest.raises(SystemExit, match="2"):
        gpu(*words.split())


@pytest.mark.parametrize("hangs", [True, False])
def test_a_node_that_hangs_or_fails_stops_no_other(fleet, gpu, monkeypatch, hangs):
    def on_exec(pod):
        if pod == "driver-a":
            ended.wait(None if hangs else 0)
            raise ApiError("cannot exec")

    ended, fleet.on_exec = threading.Event(), on_exec
    monkeypatch.setattr(many, "GRACE_SECONDS", 0)
    status, output = gpu("clear", "--xid=48", "--yes", "--timeout=2")
    ended.set()
    assert (status, fleet.ran) == (1, ["b/gpu-0"])
    assert f"a: clear gpu-0 failed: {'no answer in 2 s' if hangs else 'cannot exec'}" in output
    assert "gpu-1 failed: not tried" in output
    assert "failed for 2 of 3 GPUs, on a" in output


def judged(*slices, instance_type="p5"):
    """Doctor's failures, and the troubles of the first node."""
    names = [found["spec"]["nodeName"] for found in slices]
    snapshot = o.snapshot(
        nodes=[o.node(name, labels={"node.kubernetes.io/instance-type": instance_type}) for name in names],
        slices=list(slices),
        our_pods=[o.our_pod("driver", on=name) for name in names],
    )
    checks = conclusions("usable-gpus", snapshot, daemonsets=[daemonset("driver")])
    return [check.detail for check in checks if check.result != "ok"], node_statuses(snapshot, o.DRIVER)[0].troubles


def test_one_cause_is_one_finding_and_a_single_gpu_is_named():
    storm = [slice_of(f"n{n}", failed("xid-48"), failed("xid-48") if n == 0 else WELL) for n in range(100)]
    (first, second), troubles = judged(*storm, slice_of("odd", WELL, failed("lost")))
    assert first.endswith("and 95 more: 101 GPUs failed (xid-48); no usable GPU is left on n0")
    assert second.endswith("odd: gpu-1 failed (lost)")
    assert troubles[0] == "no usable GPU"


def test_a_node_is_short_by_its_bus_or_by_its_instance_type():
    (detail,), troubles = judged(slice_of("a", WELL, unusable=["0000:3b:00.0"]), slice_of("b", WELL, WELL))
    assert (detail.endswith("a: 0000:3b:00.0 cannot be offered"), troubles) == (True, ["only 1 of 2 GPUs usable"])
    unlike = slice_of("a", WELL), slice_of("b", WELL, WELL)
    (detail,), troubles = judged(*unlike)
    assert detail.endswith("a: a GPU missing, by other p5 nodes")
    assert troubles == ["only 1 of 2 GPUs usable; other p5 nodes have 1 more"]
    assert judged(*unlike, instance_type="k3s") == judged(*unlike, slice_of("c", WELL)) == ([], [])


def test_what_the_operator_has_set_aside_is_not_missed():
    held = {"notOffered": "it is held by a device plugin's pod"}
    nodes = slice_of("a", WELL, passedOver=1), slice_of("b", failed("lost", cordon=""), held), slice_of("c", WELL, WELL)
    assert judged(*nodes) == ([], [])
