"""Requests to the API server, as plain JSON.

We do not use the `kubernetes` client's model classes, which differ between the three API versions and drop the fields
that they do not know.
"""

import copy
import json
import logging
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3

from draplugin.cluster.connection import USER_AGENT, Connection, connect, load_client
from draplugin.errors import Problem
from draplugin.loops import Signal
from draplugin.names import RESOURCE_API_VERSIONS

log = logging.getLogger(__name__)

Query = Mapping[str, str]

_TIMEOUT_SECONDS = 10
_PAGE_SIZE = 500
_JSON, _PROTOBUF = "application/json", "application/vnd.kubernetes.protobuf"
_TRIES_WHEN_THROTTLED = 8
_LONGEST_PAUSE_SECONDS = 10
_UNAUTHORIZED = "the API server refuses this pod's token (401): if its ServiceAccount was made anew, delete the pod"


class ApiError(Problem):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        # None if the server did not answer.
        self.status = status


class Api:
    def __init__(
        self,
        kubeconfig: Path | None = None,
        context: str | None = None,
        *,
        waits_out_throttling: bool = True,
        lazy: bool = False,
    ) -> None:
        """Turn `waits_out_throttling` off for a caller with its own retries and deadlines: it gets each 429 at once.

        Loading a kubeconfig takes a second. With `lazy`, the first request does that, and not this constructor.
        """
        self._kubeconfig, self._context = kubeconfig, context
        self._connection = None if lazy else connect(kubeconfig, context)
        self._loading = threading.Lock()
        self._resource_version: str | None = None
        self._tries = _TRIES_WHEN_THROTTLED if waits_out_throttling else 1
        # Set while the latest answer was 401.
        self.why_unauthorized: str | None = None
        self.authorization_changed = Signal()

    def connect(self) -> Connection:
        """Raises Problem if the kubeconfig cannot be used."""
        with self._loading:
            self._connection = self._connection or connect(self._kubeconfig, self._context)
            return self._connection

    def load(self) -> Any:
        """The `kubernetes` client."""
        return self.connect().client or load_client(self._kubeconfig, self._context)

    def resource_api(self, seconds: float = _TIMEOUT_SECONDS) -> str:
        """The group and version to use, such as resource.k8s.io/v1."""
        if self._resource_version is None:
            group = self.find("/apis/resource.k8s.io", seconds) or {"versions": []}
            served = {entry["version"] for entry in group["versions"]}
            self._resource_version = next((name for name in RESOURCE_API_VERSIONS if name in served), None)
        if self._resource_version is None:
            raise ApiError(
                "the API server does not serve resource.k8s.io v1, v1beta2 or v1beta1: use Kubernetes 1.34 "
                "or later, or turn on the DynamicResourceAllocation gate and that API group"
            )
        return f"resource.k8s.io/{self._resource_version}"

    def rediscover(self) -> None:
        """For when the server may have been upgraded past the version in use."""
        self._resource_version = None

    def text(self, path: str, query: Query | None = None, seconds: float = _TIMEOUT_SECONDS) -> str:
        with _as_api_errors():
            return self._send("GET", path, query, None, seconds).data.decode(errors="replace")

    def request(
        self,
        method: str,
        path: str,
        body: Mapping[str, object] | None = None,
        query: Query | None = None,
        seconds: float = _TIMEOUT_SECONDS,
    ) -> Any:
        """The answer is decoded JSON, to which the caller gives its type from cluster/types.py."""
        with _as_api_errors():
            return dict(json.loads(self._send(method, path, query, body, seconds).data))

    def protobuf(self, method: str, path: str, body: bytes | None = None) -> bytes:
        """For the rare object that JSON cannot carry unchanged."""
        with _as_api_errors():
            return self._send(method, path, None, body, _TIMEOUT_SECONDS, _PROTOBUF).data

    def find(self, path: str, seconds: float = _TIMEOUT_SECONDS) -> Any:
        """None if there is no such object."""
        with unless_gone():
            return self.request("GET", path, seconds=seconds)
        return None

    def delete(self, path: str, preconditions: Query | None = None) -> None:
        options = {"propagationPolicy": "Background", "preconditions": dict(preconditions or {})}
        with unless_gone():
            self.request("DELETE", path, options)

    def items(self, path: str, query: Query | None = None) -> Iterator[Any]:
        query = {**(query or {}), "limit": str(_PAGE_SIZE)}
        while True:
            page = self.request("GET", path, query=query)
            yield from page["items"] or []
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    def watch(self, path: str, query: Query) -> Iterator[Any]:
        """Events, until the server ends the watch."""
        seconds = random.randint(300, 600)
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        with _as_api_errors():
            response = self._send(
                "GET", path, query, None, urllib3.Timeout(connect=_TIMEOUT_SECONDS, read=seconds + _TIMEOUT_SECONDS)
            )
            try:
                yield from map(json.loads, response)
            finally:
                response.close()
                response.release_conn()

    def execute(
        self, namespace: str, pod: str, container: str, command: list[str], seconds: float | None = None
    ) -> tuple[int, str, str]:
        """As `kubectl exec`: the command's status, output and errors."""
        from kubernetes import client, stream

        # For each call, `stream` replaces a method of the client that it is given, which other threads may be using.
        call = client.CoreV1Api(copy.copy(self.load())).connect_get_namespaced_pod_exec
        options = {"container": container, "command": command, "stdout": True, "stderr": True}
        try:
            with closing(stream.stream(call, pod, namespace, _preload_content=False, **options)) as session:
                session.run_forever(seconds)
                output, errors = session.read_stdout(0), session.read_stderr(0)
                with suppress(TypeError, LookupError):
                    return int(session.returncode), output, errors
        except Exception as error:  # The websocket client raises whatever its socket and its parsers do.
            raise ApiError(f"cannot exec in pod {namespace}/{pod} ({_exec_refusal(error)})") from error
        raise ApiError(f"the connection to pod {namespace}/{pod} ended before the command did")

    def _send(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: Mapping[str, object] | bytes | None,
        timeout: float | urllib3.Timeout,
        encoding: str = _JSON,
    ) -> urllib3.BaseHTTPResponse:
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else encoding
        connection = self.connect()
        url = connection.server + path + (f"?{urlencode(query, quote_via=quote)}" if query else "")
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Accept": f"{encoding}, */*", "Content-Type": content_type, "User-Agent": USER_AGENT}
        if authorization := connection.authorization():
            headers["Authorization"] = authorization
        is_watch = isinstance(timeout, urllib3.Timeout)
        limit = timeout if isinstance(timeout, urllib3.Timeout) else urllib3.Timeout(total=max(timeout, 0.001))
        for tries_left in reversed(range(self._tries)):
            response = connection.pool.urlopen(
                method, url, body=content, headers=headers, timeout=limit, preload_content=not is_watch
            )
            # To an eviction, 429 is a PodDisruptionBudget's answer.
            if response.status != HTTPStatus.TOO_MANY_REQUESTS or not tries_left or path.endswith("/eviction"):
                break
            response.drain_conn()
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(int(asked) if asked.isdecimal() else 1, _LONGEST_PAUSE_SECONDS))
        log.debug("%s %s: %d", method, path, response.status)
        refusal = _UNAUTHORIZED if response.status == HTTPStatus.UNAUTHORIZED else None
        if refusal != self.why_unauthorized:
            self.why_unauthorized = refusal
            self.authorization_changed.notify()
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(f"the API server answered {response.status}: {_message(response)}", response.status)
        return response


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
        raise ApiError(f"cannot reach the API server ({getattr(error, 'reason', None) or error})") from error


@contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _message(response: urllib3.BaseHTTPResponse) -> str:
    try:
        return str(json.loads(response.data)["message"])
    except (ValueError, LookupError, TypeError):
        return response.reason or "no reason given"


def _exec_refusal(error: Exception) -> str:
    """Of a refused handshake, the server's message without the headers that the client quotes too."""
    text = str(getattr(error, "reason", None) or error)
    message = re.search(r'"message": ?"(.*?)(?<!\\)"', text)
    return message[1].replace("\\", "") if message else text.partition(" -+-+- ")[0]
