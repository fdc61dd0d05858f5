"""Asks the nodes' drivers for their usage, many at once, through the API server's pod proxy.

That is one GET for a node, which its driver answers from memory. An exec would start a Python process on each.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from http import HTTPStatus

import msgspec
import urllib3

from draplugin.cluster.api import Api, ApiError
from draplugin.cluster.connection import MOST_CONNECTIONS
from draplugin.cluster.types import Pod
from draplugin.driver.reports import USAGE_PATH, NodeUsage
from draplugin.errors import Problem
from draplugin.ops.uninstall.helm import setting_of
from draplugin.ops.view.components import Component, ComponentState

# Called with how many nodes are done, and how many there are.
Progress = Callable[[int, int], None]

_NO_ROUTE = "the API server cannot reach its driver's pod"
_TIMED_OUT = "no answer in"
_PROBE_PORT = "8081"


def ask_nodes(
    api: Api, drivers: Mapping[str, Sequence[Pod]], seconds: float, progress: Progress
) -> dict[str, NodeUsage]:
    """`drivers` has each node's driver pods. A node that gives no answer has the reason in `why_none`."""
    pool, answers = ThreadPoolExecutor(MOST_CONNECTIONS), dict[str, NodeUsage]()
    try:
        asked = {pool.submit(_ask_node, api, pods, seconds): node for node, pods in drivers.items()}
        progress(0, len(asked))
        for done in as_completed(asked):
            answers[asked[done]] = done.result()
            progress(len(answers), len(asked))
    finally:
        # After Ctrl-C or a refusal, the other nodes are not asked.
        pool.shutdown(wait=False, cancel_futures=True)
    return answers


def may_be_firewall(reason: str) -> bool:
    return reason.startswith((_NO_ROUTE, _TIMED_OUT))


def _ask_node(api: Api, pods: Sequence[Pod], seconds: float) -> NodeUsage:
    """During a rollout a node has two drivers, of which only the active one has figures."""
    best_first = sorted(pods, key=lambda pod: list(ComponentState).index(Component(pod).state))
    if not best_first:
        return NodeUsage(why_none="it has no driver pod")
    if not (best := Component(best_first[0])).is_running:
        return NodeUsage(why_none=f"its driver is {best.label}")
    reasons = []
    for pod in (pod for pod in best_first if Component(pod).is_running):
        if (answer := _ask_pod(api, pod, seconds)).devices:
            return answer
        reasons.append(answer.why_none or "its driver has no GPUs")
    return NodeUsage(why_none="; ".join(dict.fromkeys(reasons)))


def _ask_pod(api: Api, pod: Pod, seconds: float) -> NodeUsage:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    port = setting_of([pod], "PROBE_PORT") or _PROBE_PORT
    try:
        path = f"/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy{USAGE_PATH}"
        page = api.text(path, {"key": pod["metadata"]["uid"]}, seconds=seconds)
        return msgspec.json.decode(page, type=NodeUsage)
    except msgspec.DecodeError:
        return NodeUsage(why_none="its answer cannot be read")
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            raise Problem(f"{error}: top needs the right to get pods/proxy in namespace {namespace}") from error
        return NodeUsage(why_none=_reason(error, name, seconds))


def _reason(error: ApiError, pod: str, seconds: float) -> str:
    """With nothing in it that is particular to the node, so that nodes with one reason can be listed together."""
    if isinstance(error.__cause__, urllib3.exceptions.ReadTimeoutError):
        return f"{_TIMED_OUT} {seconds:g} s"
    if error.status == HTTPStatus.UNAUTHORIZED:
        return "its driver does not know its pod's UID: upgrade the chart along with the image"
    if error.status == HTTPStatus.NOT_FOUND:
        # The API server's own 404 names the pod, and a driver's does not.
        return "its driver's pod has just gone" if f'"{pod}"' in str(error) else "its driver is too old to report usage"
    if error.status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT):
        return "its driver does not listen" if "connection refused" in str(error) else _NO_ROUTE
    return str(error)
