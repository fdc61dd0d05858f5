"""Chooses GPUs all over a cluster by what their slices say, and runs a command for each on its node."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from draplugin.gpu.model import canonical
from draplugin.ops.status.model import NodeStatus
from draplugin.ops.text import group_by
from draplugin.ops.threads import start

_NODES_AT_ONCE = 32
# For the exec and the command's start, on top of the time that the command may wait.
GRACE_SECONDS = 15


@dataclass(frozen=True)
class FleetGpu:
    """The fields are the keys of `gpu list -o json` for many nodes."""

    node: str
    name: str
    uuid: str
    product: str | None
    # These three are a MIG instance's, if that is why the GPU was chosen.
    health: str
    code: str
    reason: str
    cordon: str | None
    # Without admin access.
    pods: list[str]


def choose(nodes: Sequence[NodeStatus], codes: Sequence[str], name: str | None) -> Iterator[FleetGpu]:
    """Those that have one of the codes, if any is given, and the name or UUID, if that is."""
    wanted = name and (canonical(name) or name.strip().lower())
    for node in nodes:
        for gpu, *instances in group_by(node.gpus, lambda device: device.parent or device.name).values():
            cause = next((device for device in (gpu, *instances) if not codes or device.code in codes), None)
            if cause and gpu.uuid and wanted in (None, gpu.name, gpu.uuid):
                users = (holder for part in (gpu, *instances) for holder in part.holders if not holder.admin_access)
                pods = list(dict.fromkeys(pod for holder in users for pod in holder.pods or [f"claim {holder.claim}"]))
                verdict = (cause.health, cause.code, cause.reason)
                yield FleetGpu(node.name, gpu.name, gpu.uuid, gpu.product, *verdict, gpu.cordon, pods)


# Acts on one GPU, and gives the command's status, output and errors. It raises Problem if the node cannot be reached.
Act = Callable[[FleetGpu], tuple[int, str, str]]
Outcome = tuple[FleetGpu, bool, str]


def act_on_all(gpus: Sequence[FleetGpu], act: Act, seconds: float) -> Iterator[Outcome]:
    """Whether it worked for each GPU, and what its node said, as they end. A node's GPUs take turns."""
    outcomes: SimpleQueue[Outcome] = SimpleQueue()
    nodes = iter(list(group_by(gpus, lambda gpu: gpu.node).values()))

    def work() -> None:
        for on_node in nodes:
            is_given_up = False
            for gpu in on_node:
                if is_given_up:
                    outcomes.put((gpu, False, "not tried, since its node does not answer"))
                    continue
                began = time.monotonic()
                status, output, errors = _within(seconds + GRACE_SECONDS, act, gpu)
                is_given_up = status is None or (status != 0 and time.monotonic() - began >= seconds)
                lines = (errors if status != 0 else output).strip().splitlines() or [f"it ended with {status}"]
                outcomes.put((gpu, status == 0, lines[-1].removeprefix("draplugin: ")))

    for _ in range(min(_NODES_AT_ONCE, len(gpus))):
        start(work)
    return (outcomes.get() for _ in gpus)


def _within(seconds: float, act: Act, gpu: FleetGpu) -> tuple[int | None, str, str]:
    """The status is None if there was no answer. An exec's handshake has no timeout of its own."""
    try:
        return start(partial(act, gpu)).result(seconds)
    except TimeoutError:
        return None, "", f"no answer in {seconds:g} s; it may still be carried out"
    except Exception as error:  # Whatever went wrong, each GPU's outcome is waited for.
        return None, "", str(error)
