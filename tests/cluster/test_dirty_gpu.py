"""The real scheduler is kept from a GPU whose memory a stray process holds."""

from draplugin.gpu.fake import faults
from tests.waiting import eventually


def test_a_dirty_gpu_is_withheld_with_its_process_named_and_returns_once_clean(cluster, install, workloads):
    hardware, node = install.hardware, install.node
    gpu = next(gpu for gpu in hardware.read().gpus if gpu.minor == 2)
    device = f"/{hardware.directory.relative_to(node.home)}/nvidia2"
    try:
        with node.background("sh", "-c", f"exec sleep 600 <{device}"):
            faults.add_fault(hardware, gpu.uuid, "leaked-memory")
            eventually(lambda: "gpu-2" not in install.devices(), "the GPU to leave its slice")
            waiting = workloads.create(workloads.only("gpu-2"))
            eventually(lambda: "cannot allocate all claims" in str(waiting.events()), "the scheduler to pass it over")
            for command in (("status",), ("why", waiting.name)):
                assert "sleep (PID" in " ".join(cluster.attempt("draplugin", *command)[1].split())
    finally:
        hardware.change_gpu(gpu.uuid, lambda _: {"faults": ()})
    assert waiting.wait_until_running().gpu_nodes() == ["nvidia2"]
