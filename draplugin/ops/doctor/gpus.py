"""What the drivers report of their nodes: GPUs that are left out, and whether containers get NVIDIA's hook."""

from collections.abc import Iterator
from functools import partial

from draplugin.cluster.types import Node
from draplugin.names import DEFAULT_DRIVER_NAME
from draplugin.ops.doctor.model import Check, Facts, Result, by_node
from draplugin.ops.doctor.releases import InstalledRelease
from draplugin.ops.text import some
from draplugin.ops.view.objects import name_of


def left_out(facts: Facts) -> Iterator[Check]:
    check, driver = partial(Check, "gpus"), facts.plan.driver_name
    status = "draplugin status" + ("" if driver == DEFAULT_DRIVER_NAME else f" --driver-name {driver}")

    def judge(node: Node) -> Check:
        if reasons := facts.snapshot.left_out(driver, name_of(node)):
            return check(Result.WARN, some(reasons, "; "), status)
        return check(Result.OK, "no GPU is left out because of how the node is set up")

    return by_node(_reporting(facts), judge)


def cdi_hook(facts: Facts) -> Iterator[Check]:
    check = partial(Check, "cdi-hook")

    def judge(node: Node) -> Check:
        note = facts.snapshot.node_note(facts.plan.driver_name, name_of(node))
        if any(release.setting_on(node, "FAKE_GPUS") for release in _publishers(facts, node)):
            return check(Result.OK, "the GPUs are fake, and need no hook")
        if note.get("cdiHook"):
            return check(Result.OK, f"containers are set up by {note['cdiHook']}")
        detail = (
            f"no nvidia-cdi-hook is used ({note.get('whyNoCdiHook')}), so 'ldconfig -p' in a container lists no "
            "libcuda, and an image's own copy can win over the node's"
        )
        fix = (
            "the image's hook needs cdiHook=auto, the default TOOLKIT, /sbin/ldconfig, and a kubeletDir without noexec"
        )
        return check(Result.WARN, detail, fix)

    return by_node(_reporting(facts), judge)


def _publishers(facts: Facts, node: Node) -> list[InstalledRelease]:
    """Before an install, a node's slices are those of some other release."""
    return [each for each in facts.releases_on(node) if each.driver_name == facts.plan.driver_name]


def _reporting(facts: Facts) -> list[Node]:
    return [node for node in facts.own_nodes if facts.snapshot.node_note(facts.plan.driver_name, name_of(node))]
