"""The NVML code against the real pynvml module, and against fake hardware in trouble."""

import ast
import dataclasses
import inspect
import os
import signal
import stat
import subprocess
import sys
import threading
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pynvml
import pytest

import draplugin
from draplugin.driver.devices import assign
from draplugin.driver.publish.attributes import quantity, semver
from draplugin.errors import Problem
from draplugin.gpu.client import NvmlClient
from draplugin.gpu.cuda import start_cuda
from draplugin.gpu.fake import faults
from draplugin.gpu.fake.hardware import FakeHardware, new_machine
from draplugin.gpu.model import MigState
from draplugin.gpu.worker import mig
from draplugin.gpu.worker.discovery import discover
from draplugin.gpu.worker.fake_nvml.nvml import FakeNvml
from draplugin.gpu.worker.watch import watch
from tests.harness import host, nvidia
from tests.waiting import eventually

NODES = [
    node for file in Path(draplugin.__file__).parent.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
]


def is_nvml(node):
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in ("nvml", "pynvml")


def test_every_name_that_we_use_is_in_the_real_module():
    names = {node.attr for node in NODES if is_nvml(node)}
    assert {"nvmlShutdown", "NVML_BRAND_TESLA"} <= names
    assert {name for name in names if not hasattr(pynvml, name)} == set()


def test_every_call_that_we_make_fits_the_real_signature():
    checked = set()
    for call in (node for node in NODES if isinstance(node, ast.Call)):
        function, arguments = call.func, call.args
        if getattr(function, "id", None) in ("optional", "existing", "if_it_answers", "_figure"):
            function, *arguments = arguments
        if is_nvml(function) and inspect.isfunction(real := getattr(pynvml, function.attr)):
            inspect.signature(real).bind(*arguments, **{keyword.arg: None for keyword in call.keywords})
            checked.add(function.attr)
    assert checked == {name for name in dir(FakeNvml) if name.startswith("nvml")}


@pytest.mark.parametrize("name", [name for name in dir(FakeNvml) if name.startswith("nvml")])
def test_the_fake_has_the_real_signature(name):
    real = inspect.signature(getattr(pynvml, name)).parameters
    fake = list(inspect.signature(getattr(FakeNvml, name)).parameters)[1:]
    assert fake == [key for key, parameter in real.items() if key in fake or parameter.default is parameter.empty]


@pytest.fixture
def hardware(tmp_path):
    hardware = FakeHardware(tmp_path)
    hardware.write(new_machine("node", 3, "h100"))
    return hardware


def change(hardware, **changes):
    hardware.write(dataclasses.replace(hardware.read(), **changes))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("t4", ("Tesla T4", "15Gi", "Turing", "7.5")),
        ("l4", ("NVIDIA L4", "23034Mi", "Ada Lovelace", "8.9")),
        ("a100-40", ("NVIDIA A100-SXM4-40GB", "40Gi", "Ampere", "8.0")),
        ("a100-80", ("NVIDIA A100-SXM4-80GB", "80Gi", "Ampere", "8.0")),
        ("h100", ("NVIDIA H100 80GB HBM3", "81559Mi", "Hopper", "9.0")),
        ("h200", ("NVIDIA H200", "143771Mi", "Hopper", "9.0")),
        ("b200", ("NVIDIA B200", "183359Mi", "Blackwell", "10.0")),
        ("rtx-pro-6000", ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "97887Mi", "Blackwell", "12.0")),
    ],
)
def test_each_model(hardware, model, expected):
    hardware.write(new_machine("node", 1, model))
    (gpu,) = discover(FakeNvml(hardware)).gpus
    assert (gpu.product, quantity(gpu.memory_bytes), gpu.architecture, gpu.compute_capability) == expected


def test_a_lost_gpu_is_left_out_and_the_rest_work(hardware):
    lost, *fine = hardware.read().gpus
    change(hardware, gpus=(dataclasses.replace(lost, lost=True), *fine))
    inventory = discover(FakeNvml(hardware))
    assert [gpu.uuid for gpu in inventory.gpus] == [gpu.uuid for gpu in fine]
    assert inventory.left_out == ("the GPU at index 0 does not answer NVML (GPU is lost)",)


def test_an_instance_that_goes_during_the_walk_costs_its_gpu_nothing(hardware):
    uuid = hardware.read().gpus[0].uuid

    class Racing(FakeNvml):
        def nvmlDeviceGetMigDeviceHandleByIndex(self, device, index):
            handle = super().nvmlDeviceGetMigDeviceHandleByIndex(device, index)
            hardware.change_gpu(uuid, lambda _: {"instances": ()})
            return handle

    faults.partition(hardware, uuid, ["1g.10gb"])
    assert discover(Racing(hardware)).gpus[0].mig == MigState(enabled=True)
    faults.partition(hardware, uuid, ["1g.10gb"])
    (message,) = watch(Racing(hardware), {uuid: None}, 0)
    assert message["readings"][uuid]["failure"] is None


def test_an_xid_on_a_gpu_outside_mig_mode_is_the_whole_gpus(hardware):
    uuid = hardware.read().gpus[0].uuid
    messages = watch(FakeNvml(hardware), {uuid: None}, 60)
    next(messages)
    faults.raise_xid(hardware, uuid, 48, instance=0)
    assert next(messages) == {"uuid": uuid, "event": {"kind": "xid", "number": 48, "instance": None}}


def test_a_side_query_that_fails_does_not_fail_the_gpu(hardware):
    class Flaky(FakeNvml):
        def nvmlDeviceGetTotalEnergyConsumption(self, handle):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)

    (message,) = watch(Flaky(hardware), {hardware.read().gpus[0].uuid: None}, 0)
    assert [(each["failure"], each["energy"], each["nvlinks_up"]) for each in message["readings"].values()] == [
        (None, None, 18)
    ]


def test_an_old_driver_without_the_optional_calls_still_gives_gpus(hardware):
    class Old(FakeNvml):
        def nvmlDeviceGetAddressingMode(self, device):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

        nvmlDeviceGetArchitecture = nvmlDeviceGetMigMode = nvmlDeviceGetAddressingMode

    gpus = discover(Old(hardware)).gpus
    assert [(gpu.addressing_mode, gpu.architecture) for gpu in gpus] == [(None, "Unknown")] * 3


@pytest.mark.parametrize("version", ["525.147.05", "535.261.03", "550.163.01", "580.65.06"])
def test_each_driver_version_tells_of_the_fabric_and_of_slowdowns(hardware, version):
    uuid = hardware.read().gpus[0].uuid
    change(hardware, driver_version=version)
    hardware.change_gpu(uuid, lambda _: {"faults": ["fabric-down", "thermal"]})
    (message,) = watch(FakeNvml(hardware), {uuid: None}, 0)
    assert [message["readings"][uuid][key] for key in ("fabric_state", "slowdown_reasons")] == [2, 0x40]


def test_nvlinks_are_counted_past_gaps_and_while_they_sleep(hardware):
    class Sleepy(FakeNvml):
        def nvmlDeviceGetNvLinkState(self, device, link):
            if link not in (2, 3, 8):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return pynvml.NVML_NVLINK_STATE_SLEEP

    (message,) = watch(Sleepy(hardware), {hardware.read().gpus[0].uuid: None}, 0)
    assert [each["nvlinks_up"] for each in message["readings"].values()] == [3]


@pytest.mark.parametrize(
    ("model", "version", "calls", "up"),
    [("h100", "580.65.06", 0, 18), ("h100", "535.261.03", 18, 18), ("l4", "580.65.06", 0, 0)],
)
def test_after_the_first_poll_only_an_old_driver_is_asked_for_each_link_that_exists(
    hardware, model, version, calls, up
):
    class Counting(FakeNvml):
        def nvmlDeviceGetNvLinkState(self, device, link):
            asked[device] += 1
            return super().nvmlDeviceGetNvLinkState(device, link)

    def links_up():
        asked.clear()
        return next(messages)["readings"][uuid]["nvlinks_up"]

    hardware.write(dataclasses.replace(new_machine("node", 1, model), driver_version=version))
    asked, uuid = Counter(), hardware.read().gpus[0].uuid
    messages = watch(Counting(hardware), {uuid: None}, 0.01)
    assert (links_up(), links_up(), asked[0]) == (up, up, calls)
    hardware.change_gpu(uuid, lambda _: {"faults": ["nvlink-down"]})
    assert links_up() == max(up - 1, 0)


def test_a_failed_registration_costs_the_gpu_nothing_and_is_tried_again(hardware):
    def poll():
        reading = next(messages)["readings"][uuid]
        return reading["failure"], reading["has_events"]

    uuid = hardware.read().gpus[0].uuid
    hardware.change_gpu(uuid, lambda _: {"faults": ["failing-events"]})
    messages = watch(FakeNvml(hardware), {uuid: None}, 0.01)
    assert poll() == (None, False)
    hardware.change_gpu(uuid, lambda _: {"faults": []})
    assert poll() == (None, True)
    faults.raise_xid(hardware, uuid, 48)
    assert next(message for message in messages if "event" in message)["event"]["number"] == 48


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("Name", "product"),
        ("Brand", "brand"),
        ("Architecture", "architecture"),
        ("CudaComputeCapability", "compute_capability"),
        ("PciInfo", "pci_bus_id"),
        ("MemoryInfo", "memory_bytes"),
        ("AddressingMode", "addressing_mode"),
        ("Serial", "serial"),
        ("FieldValues", "has_nvswitch"),
    ],
)
def test_a_description_that_fails_costs_that_attribute_alone(hardware, query, field):
    def fail(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)

    setattr(nvml := FakeNvml(hardware), f"nvmlDeviceGet{query}", fail)
    whole, damaged = (vars(discover(each).gpus[2]) for each in (FakeNvml(hardware), nvml))
    assert {name for name in whole if whole[name] != damaged[name]} == {field}


def test_the_real_ctypes_path_tells_what_cuinit_returns(tmp_path):
    (source := tmp_path / "cuda.c").write_text(
        '#include <stdlib.h>\nint cuInit(int flags) { return getenv("CUDA_VISIBLE_DEVICES")[4] == 97 ? 802 : 0; }'
    )
    nvidia.compile_library(source, library := tmp_path / "libcuda.so.1.0", "libcuda.so.1")
    assert [start_cuda(str(library), [uuid]) for uuid in ("GPU-a", "GPU-b")] == [802, 0]
    assert start_cuda(str(source), ["GPU-a"]) is None


@pytest.mark.parametrize(
    ("model", "name", "computes", "expected"),
    [
        ("a100-40", "7g.40gb", None, [4]),
        ("a100-40", "1g.5gb", None, [0]),
        ("a100-40", "1g.10gb", None, [0]),
        ("h100", "1g.10gb", None, [0]),
        # With 0 it would have 16 of the 26 multiprocessors that its device promises.
        ("h100", "1g.20gb", None, [7]),
        ("h100", "3g.40gb", [(1, 16), (1, 26)], [0, 7]),
    ],
)
def test_a_compute_instance_gets_the_profile_that_has_its_multiprocessors(hardware, model, name, computes, expected):
    class Noting(FakeNvml):
        def nvmlGpuInstanceCreateComputeInstance(self, gpuInstance, profileId):
            chosen.append(profileId)
            return super().nvmlGpuInstanceCreateComputeInstance(gpuInstance, profileId)

    hardware.write(new_machine("node", 1, model))
    hardware.change_gpu(hardware.read().gpus[0].uuid, lambda _: {"mig_mode": True})
    chosen, nvml = [], Noting(hardware)
    nvml.nvmlInit()
    profile = next(each for each in mig.profiles(nvml, 0) if each.name == name)
    mig.create(nvml, 0, profile.id, 0, profile.size, *(wanted := computes or [profile.whole]))
    made = [(each.compute_slices, each.multiprocessors) for each in mig.state(nvml, 0).instances[0].computes]
    assert (chosen, made) == (expected, wanted)
    nvml.nvmlShutdown()


@pytest.mark.parametrize(
    ("model", "profiles", "fits"),
    [
        ("a100-40", "3g.20gb 2g.10gb 1g.5gb 1g.5gb", True),
        ("a100-40", "1g.5gb 3g.20gb 1g.5gb 1g.5gb 1g.5gb", True),
        ("a100-40", "3g.20gb 4g.20gb", True),
        ("a100-40", "1g.10gb 2g.10gb 2g.10gb 2g.10gb", True),
        ("a100-40", "3g.20gb 3g.20gb 1g.5gb", False),
        ("a100-40", "1g.5gb " * 8, False),
        ("h100", "1g.10gb+me 1g.10gb+me", False),
        ("rtx-pro-6000", "1g.24gb 2g.48gb+gfx 1g.24gb-me", True),
    ],
)
def test_an_admins_instances_fit_if_any_placement_has_room(hardware, model, profiles, fits):
    hardware.write(new_machine("node", 1, model))
    with nullcontext() if fits else pytest.raises(Problem, match="no room"):
        faults.partition(hardware, hardware.read().gpus[0].uuid, profiles.split())
    (gpu,) = discover(FakeNvml(hardware)).gpus
    taken = [index for each in gpu.mig.instances for index in range(each.start, each.start + each.size)]
    assert (len(gpu.mig.instances), len(set(taken))) == (len(profiles.split()) * fits, len(taken))


def test_a_hung_worker_is_killed_and_the_next_one_works(hardware):
    change(hardware, hangs=True)
    nvml = NvmlClient(hardware.directory, deadline=0.5)
    with pytest.raises(Problem, match=r"NVML did not answer in 0\.5 s"):
        nvml.inventory(Path())
    assert nvml._worker.returncode == -signal.SIGKILL
    change(hardware, hangs=False)
    assert len(NvmlClient(hardware.directory).inventory(Path()).gpus) == 3


def test_a_worker_that_dies_is_reported(hardware):
    change(hardware, hangs=True)
    nvml = NvmlClient(hardware.directory)
    threading.Thread(target=lambda: os.kill(eventually(lambda: nvml._worker).pid, signal.SIGKILL)).start()
    with pytest.raises(Problem, match="the NVML worker died with status -9"):
        nvml.inventory(Path())


def test_a_library_that_does_not_load_is_named(tmp_path):
    (library := tmp_path / "libnvidia-ml.so.1").write_text("not a library")
    with pytest.raises(Problem, match=f"cannot load NVML .*{library}"):
        NvmlClient(None).inventory(library)


@pytest.mark.parametrize(("raw", "strict"), [("535.104.05", "535.104.5"), ("12.4", "12.4.0"), ("470.82", "470.82.0")])
def test_versions_are_strict_semver(raw, strict):
    assert semver(raw) == strict


def test_quantities_are_spelled_as_the_server_spells_them():
    assert [quantity(n) for n in (0, 1025, 3 << 10, 1 << 40)] == ["0", "1025", "3Ki", "1Ti"]


@pytest.mark.parametrize(
    ("known", "minors", "expected"),
    [
        ({}, {"a": 1, "b": 0}, {"gpu-1": "a", "gpu-0": "b"}),
        ({"gpu-0": "a", "gpu-1": "b"}, {"a": 1, "b": 0}, {"gpu-0": "a", "gpu-1": "b"}),
        ({"gpu-0": "a", "gpu-1": "b"}, {"b": 0}, {"gpu-0": "a", "gpu-1": "b"}),
        ({"gpu-0": "a", "gpu-1": "b"}, {"new": 0, "b": 1}, {"gpu-0": "new", "gpu-1": "b"}),
        ({"gpu-0": "a"}, {"x": 0, "y": 1, "a": 2}, {"gpu-0": "a", "gpu-1": "y", "gpu-2": "x"}),
    ],
    ids=["first sight", "shuffled", "one lost", "replaced", "added in front"],
)
def test_names(hardware, known, minors, expected):
    gpu = discover(FakeNvml(hardware)).gpus[0]
    assert assign(known, [dataclasses.replace(gpu, uuid=u, minor=m) for u, m in minors.items()]) == expected


@pytest.mark.skipif(host.why_not() is not None, reason="it needs root")
def test_the_device_mask_closes_the_other_gpus_nodes_to_this_process_alone(tmp_path):
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        os.mknod(tmp_path / name, stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    script = """
import os, pathlib, sys
from draplugin.gpu.worker.calls import only_minors
def look():
    names = sorted(os.listdir(sys.argv[1]))
    print(*(name for name in names if not os.system(f"cat {sys.argv[1]}/{name} 2>&-")), flush=True)
with only_minors([1], pathlib.Path(sys.argv[1])):
    look()
    input()
look()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout.readline() == "nvidia1 nvidiactl\n"
        assert (tmp_path / "nvidia0").read_bytes() == b""
        assert child.communicate("\n")[0] == "nvidia0 nvidia1 nvidiactl\n"


def test_a_device_mask_that_hides_too_much_is_dropped(hardware):
    nvml, uuid = FakeNvml(hardware), hardware.read().gpus[0].uuid
    (message,) = watch(nvml, {uuid: None}, 0, nvml.only_minors([2]))
    assert message["readings"][uuid]["failure"] is None
