"""What pods request of a node's CPU, memory and other plain resources."""

from collections import Counter
from collections.abc import Mapping

from draplugin.cluster.types import Container, Pod
from draplugin.ops.why.scheduler.usage import amount

# In thousandths, as the scheduler counts CPU.
Requests = Counter[str]


def requests_of_pod(pod: Pod) -> Requests:
    spec = pod["spec"]
    sidecars, peak = Requests(), Requests()
    for container in spec.get("initContainers") or []:
        if container.get("restartPolicy") == "Always":
            sidecars += _of_container(container)
        else:
            peak |= sidecars + _of_container(container)
    of_containers = sum(map(_of_container, spec["containers"]), sidecars) | peak
    of_the_pod = in_thousandths((spec.get("resources") or {}).get("requests") or {})
    return Requests({**of_containers, **of_the_pod}) + in_thousandths({**(spec.get("overhead") or {}), "pods": "1"})


def in_thousandths(quantities: Mapping[str, str]) -> Requests:
    return Requests({name: int(amount(text) * 1000) for name, text in quantities.items()})


def _of_container(container: Container) -> Requests:
    return in_thousandths((container.get("resources") or {}).get("requests") or {})
