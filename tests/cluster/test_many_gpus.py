"""One cause on every GPU: `doctor`, `status` and the Node say so, and a few commands put it right."""

from tests.cluster.asking import ask, checks, with_result
from tests.waiting import eventually


def test_a_node_with_no_usable_gpu_fails_doctor_and_is_mended_in_bulk(cluster, chart):
    def condition():
        conditions = cluster.get("/api/v1/nodes/node1")["status"]["conditions"]
        return next((each["message"] for each in conditions if each["type"] == "GPUUnhealthy"), "")

    def noted(text):
        return str([each["metadata"].get("annotations") for each in chart.slices()]).count(text)

    chart.install("fakeGpus.count=2", "health.nodeCondition=true")
    for name in ("gpu-0", "gpu-1"):
        chart.on_node("fake", "xid", name, "48")
    eventually(lambda: noted('"xid-48"') == 2 and condition().startswith("no usable GPU"), "both GPUs to fail")
    status, found = checks(cluster)
    assert (status, with_result(found, "fail")) == (3, {"usable-gpus"})
    assert "node1: 2 GPUs failed (xid-48); no usable GPU is left" in found["usable-gpus"]["detail"]
    assert "no usable GPU" in ask(cluster, "status")[1]["nodes"][0]["troubles"]

    for command in (["list"], ["history", "gpu-0"]):
        in_a_terminal = ["env", "COLUMNS=80", "draplugin", "gpu", *command, "--node=node1"]
        lines = cluster.run(*in_a_terminal).splitlines()
        table = lines[next(at for at, line in enumerate(lines) if line.startswith(("NAME", "TIME"))) :]
        assert 60 < max(map(len, table)) <= 80
        assert max(map(len, cluster.run(*in_a_terminal, "-o=wide").splitlines())) > 80

    cluster.run("draplugin", "gpu", "cordon", "--xid=XID 48", "--reason=storm", "--yes")
    assert cluster.run("draplugin", "gpu", "clear", "-l", "kubernetes.io/os=linux", "--yes").count(": done") == 2
    eventually(lambda: noted('"storm"') == 2 and not noted('"xid-48"'), "the cordons to outlast the verdicts")
    cluster.run("draplugin", "gpu", "uncordon", "--reason=storm", "--yes")
    eventually(lambda: len(chart.offered()) == 2 and condition() == "no GPU is unhealthy", "both GPUs to return")
