"""Why a pod that was deleted, or whose containers have ended, does not finish.

The kubelet stops the containers, has each driver release its claims, and only then lets the API server wait
for finalizers. It tells of a failed release in no Event and no status.
"""

import json
import shlex
from collections.abc import Iterator

from draplugin.cluster.api import Object
from draplugin.ops.kubelets import deadlocks_when_idle, kubelet_version
from draplugin.ops.objects import container_states, duration, moment, some, status_of
from draplugin.ops.why.answers import Cause, Code
from draplugin.ops.why.case import Case, draplugin, node_down
from draplugin.ops.why.plugins import is_ours, nobody_releases, rescue

# The kubelet retries a release, and brings the containers' states up to date, after 10 to 15 s.
_USUAL_SECONDS = 20


def why_not_leaving(case: Case, since: float) -> list[Cause]:
    pod, finalizers = case.pod, list(_finalizers(case))
    if not case.node or pod["metadata"].get("deletionGracePeriodSeconds") == 0:
        return finalizers or [Cause(Code.IN_PROGRESS, "The API server is removing it.")]
    if causes := list(node_down(case, case.node)):
        return causes + finalizers
    released = status_of(pod).get("phase") in ("Succeeded", "Failed")
    causes = [*_grace_period(case), *(() if released else nobody_releases(case))]
    return (causes or [_unexplained(case, since, released)]) + finalizers


def _running(pod: Object) -> dict[str, str]:
    """The runtime's IDs, by container name."""
    return {state["name"]: state["id"] for state in container_states(pod) if "running" in state}


def _deadline(pod: Object) -> float | None:
    return moment(stamp) if (stamp := pod["metadata"].get("deletionTimestamp")) else None


def _grace_period(case: Case) -> Iterator[Cause]:
    running, deadline = _running(case.pod), _deadline(case.pod)
    if running and deadline and deadline > case.survey.now:
        detail = (
            f"Container {some(running)} has not stopped yet, and has {duration(deadline - case.survey.now)} left of "
            "its grace period. Deleting it again does not shorten that, and --force gives away a GPU that is in use. "
            f"Wait, or kill it, on {case.node}:"
        )
        yield Cause(Code.GRACE_PERIOD, detail, shlex.join(["crictl", "stop", "--timeout=0", *running.values()]))


def _finalizers(case: Case) -> Iterator[Cause]:
    metadata = case.pod["metadata"]
    for name in (metadata.get("finalizers") or []) if "deletionTimestamp" in metadata else ():
        patch = json.dumps({"metadata": {"$deleteFromPrimitiveList/finalizers": [name]}}, separators=(",", ":"))
        detail = f"It has the finalizer {name}. Mend the controller that owns it, or skip that controller's clean-up:"
        yield Cause(Code.FINALIZER, detail, case.kubectl("patch", "-p", shlex.quote(patch)))


def _unexplained(case: Case, since: float, released: bool) -> Cause:
    pod, running = case.pod, _running(case.pod)
    ends = (moment(end) for s in container_states(pod) if (end := (s.get("terminated") or {}).get("finishedAt")))
    due = (_deadline(pod) or since) if running else max([since, *ends])
    if (late := case.survey.now - due) < _USUAL_SECONDS:
        return Cause(Code.IN_PROGRESS, "The kubelet is finishing it.")
    kubelets_log = f"See the kubelet's log, on {case.node}:"
    journal = f"journalctl -u kubelet --grep {pod['metadata']['uid']}"
    if released or not (case.claim_names or case.templates_without_claim):
        return Cause(Code.NOT_DRA, f"No claim is in the way, and the cause is not known. {kubelets_log}", journal)
    if case.templates_without_claim and case.grants:
        detail = (
            "Its status.resourceClaimStatuses has been erased, so the kubelet never releases its claims "
            "(kubernetes#139772). Once its containers have stopped, remove it:"
        )
        return Cause(Code.KUBELET_BUG, detail, case.kubectl("delete", "--force"))
    if running:
        detail = (
            f"The cause is not known. Container {some(running)} should have been killed {duration(late)} ago: "
            f"the kubelet or the runtime may have stopped, or a process may be stuck in the kernel. {kubelets_log}"
        )
        return Cause(Code.UNKNOWN, detail, journal)
    node = case.survey.node.get(case.node)
    if node and deadlocks_when_idle(node):
        detail = (
            f"Kubelet {kubelet_version(node)} can deadlock after 30 idle minutes (kubernetes#133920), and this looks "
            f"like it. Upgrade to 1.34.2 or later; for now, on {case.node}:"
        )
        return Cause(Code.KUBELET_BUG, detail, "systemctl restart kubelet")
    unknown = f"The cause is not known. No container has run for {duration(late)}, and its claims are not released."
    if others := [driver for driver in case.drivers if not is_ours(case, driver)]:
        advice = f"A driver that crashed can leave its slices behind. If {others[0]} is alive, this refuses to act:"
        return Cause(Code.UNKNOWN, f"{unknown} {advice}", rescue(case, others[0]))
    if case.drivers:
        advice = "See whether the kubelet has asked:"
        return Cause(Code.UNKNOWN, f"{unknown} {advice}", draplugin(f"status --node {case.node}", case.drivers[0]))
    return Cause(Code.UNKNOWN, f"{unknown} {kubelets_log}", journal)
