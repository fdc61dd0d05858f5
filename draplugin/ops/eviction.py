"""Evicts pods as `kubectl drain` does: with the operator's credentials, and within their PodDisruptionBudgets."""

import time
from collections.abc import Callable
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.brake import PodName
from draplugin.ops.view.workloads import Workload

_POLL_SECONDS = 1
_RETRIES_PER_ROUND = 50


def evict_all(
    api: Api, first: list[Workload], look: Callable[[], list[Workload]], seconds: float, say: Callable[[str], None]
) -> list[Workload]:
    """Evict `first`, and wait until `look` no longer finds them. Returns those that remain."""
    remaining = first
    end = time.monotonic() + seconds
    said: dict[Workload, str] = {}
    while remaining and time.monotonic() < end:
        # Each is tried once, and then those that were refused take turns, longest waiting first.
        staying = {workload for workload in remaining if not workload.terminating}
        again = [workload for workload in said if workload in staying][:_RETRIES_PER_ROUND]
        for workload in (*sorted(staying - said.keys()), *again):
            earlier = said.pop(workload, None)
            said[workload] = result = _try_eviction(api, workload)
            if result != earlier:
                say(f"{workload}: {result}")
        time.sleep(_POLL_SECONDS)
        before, uids = len(remaining), {workload.uid for workload in remaining}
        remaining = [workload for workload in look() if workload.uid in uids]
        if len(remaining) != before:
            say(f"{len(first) - len(remaining)} of {len(first)} pods have gone.")
    return remaining


def _try_eviction(api: Api, workload: Workload) -> str:
    try:
        PodName(workload.namespace, workload.name, workload.uid).evict(api)
    except ApiError as error:
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            return "waiting for its PodDisruptionBudget to allow an eviction"
        return f"not evicted yet: {error}"
    return "evicted"
