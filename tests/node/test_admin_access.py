"""A monitoring pod has every GPU, and holds none."""

import json

from tests.fast.helpers import QUICK, free_port, probe
from tests.waiting import eventually


def test_a_monitor_is_no_holder_in_the_metrics_or_the_history(node, command):
    def history():
        return json.loads(command("gpu", "history", "gpu-0", "-o", "json"))["history"]

    node.driver(*QUICK, f"--metrics-port={(port := free_port())}", gpus=1)
    monitor = node.allocate("dcgm", "gpu-0")
    node.edit_claim(monitor, lambda devices: devices["results"][0].update(adminAccess=True))
    assert node.prepare(monitor).error == ""
    node.running("job", "gpu-0")
    page = probe(port, "/metrics")[1]
    assert ('gpu_holder{claim="job"' in page, 'gpu_held_seconds{claim="job"' in page) == (True, True)
    assert 'claim="dcgm"' not in page
    command("fake", "xid", "gpu-0", "48")
    (pod,) = eventually(history, "the fault's entry")[0]["pods"]
    assert "job" in pod
