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
from draplugin.ops.top.model import Silence
from draplugin.ops.uninstall.helm import setting_of
from draplugin.ops.view.components import Component

# Called with how many nodes are done, and how many there are.
Progress = Callable[[int, int], None]

_PROBE_PORT = "8081"


def ask_nodes(
    api: Api, drivers: Mapping[str, Sequence[Pod]], seconds: float, progress: Progress
) -> dict[str, NodeUsage | Silence]:
    """`drivers` has each node's driver pods."""
    pool, answers = ThreadPoolExecutor(MOST_CONNECTIONS), dict[str, NodeUsage | Silence]()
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


def _ask_node(api: Api, pods: Sequence[Pod], seconds: float) -> NodeUsage | Silence:
    """During a rollout a node has two drivers, of which only the active one has figures."""
    best_first = sorted(pods, key=lambda pod: Component(pod).rank)
    if not best_first:
        return Silence("it has no driver pod")
    if not (best := Component(best_first[0])).is_running:
        return Silence(f"its driver is {best.label}")
    silences = []
    for pod in (pod for pod in best_first if Component(pod).is_running):
        if isinstance(answer := _ask_pod(api, pod, seconds), NodeUsage):
            return answer
        silences.append(answer)
    return Silence("; ".join(dict.fromkeys(silence.reason for silence in silences)), silences[0].may_be_firewall)


def _ask_pod(api: Api, pod: Pod, seconds: float) -> NodeUsage | Silence:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    port = setting_of([pod], "PROBE_PORT") or _PROBE_PORT
    try:
        path = f"/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy{USAGE_PATH}"
        page = api.text(path, {"key": pod["metadata"]["uid"]}, seconds=seconds)
        usage = msgspec.json.decode(page, type=NodeUsage)
        return usage if usage.devices else Silence(usage.why_none or "its driver has no GPUs")
    except msgspec.DecodeError:
        return Silence("its answer cannot be read")
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            raise Problem(f"{error}: top needs the right to get pods/proxy in namespace {namespace}") from error
        return _silence(error, name, seconds)


def _silence(error: ApiError, pod: str, seconds: float) -> Silence:
    if isinstance(error.__cause__, urllib3.exceptions.ReadTimeoutError):
        return Silence(f"no answer in {seconds:g} s", may_be_firewall=True)
    if error.status == HTTPStatus.UNAUTHORIZED:
        return Silence("its driver does not know its pod's UID: upgrade the chart along with the image")
    if error.status == HTTPStatus.NOT_FOUND:
        # The API server's own 404 names the pod, and a driver's does not.
        is_gone = f'"{pod}"' in str(error)
        return Silence("its driver's pod has just gone" if is_gone else "its driver is too old to report usage")
    if error.status not in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT):
        return Silence(str(error))
    if "connection refused" in str(error):
        return Silence("its driver does not listen")
    return Silence("the API server cannot reach its driver's pod", may_be_firewall=True)
