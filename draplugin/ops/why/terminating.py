"""Why a pod that was deleted, or whose containers have ended, does not finish.

The kubelet stops the containers and has each driver unprepare its claims. Only then do finalizers matter. It reports
a failed unprepare in no Event and no status.
"""

import json
import shlex
from collections.abc import Iterator

from draplugin.cluster.types import Pod
from draplugin.ops.text import draplugin, duration, some
from draplugin.ops.view.objects import container_states, deadlocks_when_idle, has_ended, kubelet_version, moment
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.context import PodContext, node_down
from draplugin.ops.why.plugins import is_ours, nobody_unprepares, rescue

# The kubelet retries an unprepare, and brings the containers' states up to date, after 10 to 15 s.
_USUAL_SECONDS = 20


def why_terminating(context: PodContext, since: float) -> list[Cause]:
    pod, finalizers = context.pod, list(_finalizers(context))
    if not context.node or pod["metadata"].get("deletionGracePeriodSeconds") == 0:
        return finalizers or [Cause(Code.IN_PROGRESS, "The API server is removing it.")]
    if causes := list(node_down(context, context.node)):
        return causes + finalizers
    is_unprepared = has_ended(pod)
    causes = [*_grace_period(context), *(() if is_unprepared else nobody_unprepares(context))]
    return (causes or [_unexplained(context, since, is_unprepared)]) + finalizers


def _running(pod: Pod) -> dict[str, str]:
    """The runtime's IDs, by container name."""
    return {state["name"]: state["id"] for state in container_states(pod) if "running" in state}


def _deadline(pod: Pod) -> float | None:
    return moment(stamp) if (stamp := pod["metadata"].get("deletionTimestamp")) else None


def _grace_period(context: PodContext) -> Iterator[Cause]:
    running, deadline = _running(context.pod), _deadline(context.pod)
    if running and deadline and deadline > context.snapshot.now:
        detail = (
            f"Container {some(running)} has not stopped yet, and has {duration(deadline - context.snapshot.now)} "
            "left of its grace period. Deleting it again does not shorten that, and --force gives away a GPU that is "
            f"in use. Wait, or kill it, on {context.node}:"
        )
        fix = shlex.join(["crictl", "stop", "--timeout=0", *running.values()])
        yield Cause(Code.GRACE_PERIOD, detail, fix, gist=tuple(running))


def _finalizers(context: PodContext) -> Iterator[Cause]:
    metadata = context.pod["metadata"]
    for name in (metadata.get("finalizers") or []) if "deletionTimestamp" in metadata else ():
        patch = json.dumps({"metadata": {"$deleteFromPrimitiveList/finalizers": [name]}}, separators=(",", ":"))
        detail = f"It has the finalizer {name}. Mend the controller that owns it, or skip that controller's clean-up:"
        yield Cause(Code.FINALIZER, detail, context.kubectl("patch", "-p", shlex.quote(patch)))


def _unexplained(context: PodContext, since: float, is_unprepared: bool) -> Cause:
    pod, running = context.pod, _running(context.pod)
    ends = (moment(end) for s in container_states(pod) if (end := (s.get("terminated") or {}).get("finishedAt")))
    due = (_deadline(pod) or since) if running else max([since, *ends])
    if (late := context.snapshot.now - due) < _USUAL_SECONDS:
        return Cause(Code.IN_PROGRESS, "The kubelet is finishing it.")
    kubelets_log = f"See the kubelet's log, on {context.node}:"
    journal = f"journalctl -u kubelet --grep {pod['metadata']['uid']}"
    if is_unprepared or not (context.claim_names or context.templates_without_claim):
        detail = f"No claim is in the way, and the cause is not known. {kubelets_log}"
        return Cause(Code.NOT_DRA, detail, journal, gist=("no claim",))
    if context.templates_without_claim and context.allocated_devices:
        detail = (
            "Its status.resourceClaimStatuses has been erased, so the kubelet never unprepares its claims "
            "(kubernetes#139772). Once its containers have stopped, remove it:"
        )
        return Cause(Code.KUBELET_BUG, detail, context.kubectl("delete", "--force"))
    if running:
        detail = (
            f"The cause is not known. Container {some(running)} should have been killed {duration(late)} ago: "
            f"the kubelet or the runtime may have stopped, or a process may be stuck in the kernel. {kubelets_log}"
        )
        return Cause(Code.UNKNOWN, detail, journal, gist=("not killed", *running))
    node = context.snapshot.node.get(context.node)
    if node and deadlocks_when_idle(node):
        detail = (
            f"Kubelet {kubelet_version(node)} can deadlock after 30 idle minutes (kubernetes#133920), and this looks "
            f"like it. Upgrade to 1.34.2 or later; for now, on {context.node}:"
        )
        return Cause(Code.KUBELET_BUG, detail, "systemctl restart kubelet", gist=(kubelet_version(node),))
    if others := [driver for driver in context.drivers if not is_ours(context, driver)]:
        advice = f"A driver that crashed can leave its slices behind. If {others[0]} is alive, this refuses to act:"
        fix = rescue(context, others[0])
    elif context.drivers:
        advice = "See whether the kubelet has asked:"
        fix = draplugin(f"status --node {context.node}", context.drivers[0])
    else:
        advice, fix = kubelets_log, journal
    detail = f"The cause is not known. No container has run for {duration(late)}, and its claims are not unprepared."
    return Cause(Code.UNKNOWN, f"{detail} {advice}", fix, gist=("not unprepared", *context.drivers))
