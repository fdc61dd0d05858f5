"""`draplugin top` on a default install, through the real API server's pod proxy."""

from tests.cluster.asking import ask
from tests.waiting import eventually


def test_top_tells_a_busy_pod_from_an_idle_one_and_names_a_node_that_hangs(cluster, install, workloads):
    busy, idle = workloads.several_running(2)
    (device,) = busy.devices()
    cluster.run("draplugin", "fake", "load", device, "85", "--memory=40Gi", "--node=node1")

    def idle_pods():
        devices = ask(cluster, "top", "--idle=2s")[1]["devices"]
        return [pod for each in devices for holder in each["holders"] for pod in holder["pods"]]

    try:
        eventually(lambda: idle_pods() == [idle.name], "only the one pod to be idle", interval=1)
        status, table = cluster.attempt("draplugin", "top", "-l", "kubernetes.io/os=linux", "--sort-by=use")
        assert status == 0
        assert table.splitlines()[1].split()[:6] == ["node1", device, "85%", "40.0/79.6Gi", "606W", "72C"]
        assert f"/{busy.name} " in table.splitlines()[1]
        assert "is not a label selector" in cluster.attempt("draplugin", "top", "-l", "a=(")[1]
    finally:
        install.on_node("fake", "load", device, "0")

    install.signal("STOP", "driver")
    try:
        status, body = ask(cluster, "top", "--timeout=1")
    finally:
        install.signal("CONT", "driver")
    assert (status, body["unanswered"]) == (4, [{"node": "node1", "reason": "no answer in 1 s"}])


def test_another_pod_learns_no_more_from_our_ports_than_a_probe(install, workloads):
    def answer(part, page):
        (ours,) = install.pods(part)
        return pod.run(f"printf 'GET {page} HTTP/1.0\\r\\n\\r\\n' | nc {ours['status']['podIP']} 8081").splitlines()[-1]

    pod = workloads.running()
    assert [answer("driver", page) for page in ("/usage", "/usage?key=", "/usage?key=None")] == ["401 Unauthorized"] * 3
    assert (answer("shim", "/retirable"), answer("shim", "/readyz")) == ("503 Service Unavailable", "200 OK")
