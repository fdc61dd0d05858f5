"""Discovery against what a real H200 answered. `python -m tests.gpu.record` makes such files."""

import dataclasses
import json
from pathlib import Path

import pynvml

from draplugin.gpu.fake.hardware import FakeHardware, new_machine
from draplugin.gpu.fake.load import set_load
from draplugin.gpu.worker.discovery import discover
from draplugin.gpu.worker.fake_nvml.nvml import FakeNvml
from tests.gpu.record import Player, Recorder, ask

H200 = Player(
    json.loads((Path(__file__).parents[1] / "recordings/h200-580.178.04.json").read_text()),
    [
        f"nvmlDeviceGet{name}"
        for name in ("VirtualizationMode", "Serial", "FieldValues", "GpuFabricInfoV", "GpuFabricInfo")
    ],
)


def test_a_real_h200_is_described():
    inventory = discover(H200)
    (gpu,) = inventory.gpus
    assert (inventory.driver_version, inventory.cuda_version, inventory.left_out) == ("580.178.04", "13.0", ())
    assert (gpu.product, gpu.architecture, gpu.memory_bytes) == ("NVIDIA H200", "Hopper", 143771 << 20)
    assert (gpu.pci_bus_id, gpu.mig.enabled, gpu.can_be_partitioned) == ("0000:00:06.0", False, True)


def test_the_fake_h200_is_like_the_real_one_down_to_its_mig_profiles(tmp_path):
    (hardware := FakeHardware(tmp_path)).write(new_machine("node", 1, "h200"))
    (fake,), (real,) = discover(FakeNvml(hardware)).gpus, discover(H200).gpus
    its_own = {
        name: getattr(real, name) for name in ("uuid", "pci_bus_id", "addressing_mode", "serial", "has_nvswitch")
    }
    assert dataclasses.replace(fake, **its_own) == real


def test_the_fake_h200_reserves_as_much_memory_as_the_real_one(tmp_path):
    (hardware := FakeHardware(tmp_path)).write(new_machine("node", 1, "h200"))
    (fake := FakeNvml(hardware)).nvmlInit()
    real = H200.nvmlDeviceGetMemoryInfo(H200.nvmlDeviceGetHandleByIndex(0))
    assert fake.nvmlDeviceGetMemoryInfo(0).used >> 20 == real.used >> 20 == 615
    fake.nvmlShutdown()


def test_the_usage_can_be_recorded_and_played_back(tmp_path):
    class Fake(FakeNvml):
        def nvmlEventSetCreate(self):
            """The fake's own cannot be stored."""
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    (hardware := FakeHardware(tmp_path)).write(new_machine("node", 1, "l4"))
    (gpu,) = hardware.read().gpus
    for percent in (50, 0):
        set_load(hardware, gpu.uuid, percent, 2**30)
    ask(recorder := Recorder(Fake(hardware)))
    usage = ask(Player(json.loads(json.dumps(recorder.calls))))[1][gpu.uuid]["usage"]
    assert (usage["utilization"], usage["has_worked"], usage["memory_used_bytes"]) == (0, True, 2**30)
