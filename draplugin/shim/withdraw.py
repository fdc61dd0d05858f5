"""Deletes this node's ResourceSlices, and what the driver left on the Node, when there is no driver to do so.

While a shim is registered the kubelet does not delete the slices, and they would keep attracting pods. These are a few
requests, so they are made with the standard library: the Kubernetes client would double the shim's size.
"""

import base64
import json
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from draplugin.errors import Problem
from draplugin.names import NODE_CONDITION, OUR_LABEL, RESOURCE_API_VERSIONS, selector
from draplugin.paths import SERVICE_ACCOUNT, in_cluster_server
from draplugin.plugin.node_labels import label_patch

_TIMEOUT_SECONDS = 5
_TRIES = 3


@dataclass(frozen=True)
class _Access:
    server: str
    token: str | None
    tls: ssl.SSLContext


def withdraw_slices(node_name: str, driver_name: str, kubeconfig: Path | None) -> None:
    query = urlencode(
        {
            "fieldSelector": selector({"spec.nodeName": node_name, "spec.driver": driver_name}),
            "labelSelector": selector(OUR_LABEL),
        }
    )
    with _connecting(kubeconfig) as access:
        for version in RESOURCE_API_VERSIONS:
            status, _ = _request(access, "DELETE", f"/apis/resource.k8s.io/{version}/resourceslices?{query}")
            if status != HTTPStatus.NOT_FOUND:
                break
    _check(status)


def remove_node_taint(node_name: str, key: str, kubeconfig: Path | None) -> None:
    """As cluster/node_taint.py does it. If the Node changes meanwhile, this fails and the caller tries again."""
    path = f"/api/v1/nodes/{node_name}"
    with _connecting(kubeconfig) as access:
        status, answer = _request(access, "PATCH", path, {})
        _check(status)
        node = json.loads(answer)
        taints = node.get("spec", {}).get("taints") or []
        if (others := [taint for taint in taints if taint["key"] != key]) != taints:
            patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": others}}
            _check(_request(access, "PATCH", path, patch)[0])


def remove_node_condition(node_name: str, kubeconfig: Path | None) -> None:
    patch = {"status": {"conditions": [{"type": NODE_CONDITION, "$patch": "delete"}]}}
    with _connecting(kubeconfig) as access:
        status, _ = _request(access, "PATCH", f"/api/v1/nodes/{node_name}/status", patch)
    if status != HTTPStatus.FORBIDDEN:  # The chart gives this right along with the driver's right to set it.
        _check(status)


def remove_node_labels(node_name: str, driver_name: str, kubeconfig: Path | None) -> None:
    path = f"/api/v1/nodes/{node_name}"
    with _connecting(kubeconfig) as access:
        for _ in range(_TRIES):
            status, answer = _request(access, "PATCH", path, {})
            if status == HTTPStatus.OK and (patch := label_patch(json.loads(answer)["metadata"], driver_name, {})):
                status, _answer = _request(access, "PATCH", path, patch)
            if status != HTTPStatus.CONFLICT:
                break
    if status != HTTPStatus.FORBIDDEN:  # As for the condition.
        _check(status)


@contextmanager
def _connecting(kubeconfig: Path | None) -> Iterator[_Access]:
    try:
        yield _from_kubeconfig(kubeconfig) if kubeconfig else _from_pod()
    except (OSError, HTTPException) as error:
        raise Problem(f"cannot reach the API server: {error}") from error


def _check(status: int) -> None:
    if status != HTTPStatus.OK:
        raise Problem(f"the API server answered {status}")


def _request(access: _Access, method: str, path: str, patch: object = None) -> tuple[int, bytes]:
    url = urlsplit(access.server)
    access.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As in the driver's client, for older clusters' CAs.
    connection = (
        HTTPSConnection(url.netloc, timeout=_TIMEOUT_SECONDS, context=access.tls)
        if url.scheme == "https"
        else HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
    )
    try:
        headers = {"Authorization": f"Bearer {access.token.strip()}"} if access.token else {}
        body = None if patch is None else json.dumps(patch)
        headers |= {"Content-Type": "application/strategic-merge-patch+json"} if body else {}
        connection.request(method, url.path.rstrip("/") + path, body, headers)
        response = connection.getresponse()
        return response.status, response.read() if body else b""
    finally:
        connection.close()


def _from_pod() -> _Access:
    if not (server := in_cluster_server()):
        raise Problem("this is not a pod, and no --kubeconfig was given")
    token = (SERVICE_ACCOUNT / "token").read_text()
    return _Access(server, token, ssl.create_default_context(cafile=SERVICE_ACCOUNT / "ca.crt"))


def _from_kubeconfig(path: Path) -> _Access:
    """Tokens and client certificates work here; exec plugins do not."""
    import yaml

    def pem(entry: dict[str, Any], key: str) -> str:
        if entry.get(f"{key}-data"):
            return base64.b64decode(entry[f"{key}-data"]).decode()
        return (path.parent / str(entry[key])).read_text() if entry.get(key) else ""

    def named(kind: str, name: str) -> Any:
        return {entry["name"]: entry[kind] for entry in config[f"{kind}s"]}[name] or {}

    try:
        config = yaml.safe_load(path.read_bytes())
        context = named("context", config["current-context"])
        cluster, user = named("cluster", context["cluster"]), named("user", context["user"])
        tls = ssl.create_default_context(cadata=pem(cluster, "certificate-authority") or None)
        if certificate := pem(user, "client-certificate"):
            with tempfile.NamedTemporaryFile("w", buffering=1) as chain:
                chain.write(f"{certificate}\n{pem(user, 'client-key')}\n")
                tls.load_cert_chain(chain.name)
        token = (path.parent / user["tokenFile"]).read_text() if user.get("tokenFile") else user.get("token")
        return _Access(cluster["server"], token, tls)
    except (yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise Problem(f"{path} is not a kubeconfig with a current context ({error!r})") from error
