"""Where a GPU sits: on the PCI bus, and in an NVLink fabric."""

import pynvml
import pytest

from draplugin.gpu.pci import Topology, read_topology
from draplugin.gpu.worker.nvlink import clique

GPU = "0000:1d:00.0"


@pytest.mark.parametrize(
    ("bridges", "root_port", "switch"),
    [
        ("", None, None),
        ("16:02.0", "0000:16:02.0", None),
        ("16:02.0 17:00.0 18:08.0", "0000:16:02.0", "0000:17:00.0"),
        ("16:02.0 17:00.0 18:08.0 1b:00.0 1c:04.0", "0000:16:02.0", "0000:1b:00.0"),
    ],
)
def test_the_nearest_switch_is_named_by_its_upstream_port(tmp_path, bridges, root_port, switch):
    (devices := tmp_path / "bus/pci/devices").mkdir(parents=True)
    path = "".join(f"0000:{bridge}/" for bridge in bridges.split())
    (devices / GPU).symlink_to(f"../../../devices/pci0000:16/{path}{GPU}")
    assert read_topology(tmp_path, GPU) == Topology("pci0000:16", None, root_port, switch)


@pytest.mark.parametrize(
    ("state", "last_byte", "expected"),
    [
        (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, 10, "00000000-0000-0000-0000-00000000000a.7"),
        (pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, 0, None),
        (pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS, 10, None),
    ],
)
def test_a_gpu_has_a_clique_once_it_has_joined_a_cluster(state, last_byte, expected):
    class Nvml:
        def nvmlDeviceGetGpuFabricInfoV(self, _, info):
            info._obj.state, info._obj.cliqueId, info._obj.clusterUuid[15] = state, 7, last_byte
            return pynvml.NVML_SUCCESS

    assert clique(Nvml(), 0) == expected
