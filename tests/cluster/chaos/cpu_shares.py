"""Keeps a busy test node from starving the driver and the shim."""


def favour_pods(node):
    """A real node's daemons share one cgroup. With cgroup v1 a test node's have none, so each of their threads weighs
    as much as all pods together. Under churn, a starting driver then waits up to 15 s for its 0.7 s of CPU time.
    """
    if (shares := node.path("/sys/fs/cgroup/cpu/k8s.io/cpu.shares")).exists():
        shares.write_text(str(16 * 1024))
