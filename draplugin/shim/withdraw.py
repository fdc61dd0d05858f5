"""Deletes this node's ResourceSlices when there is no driver to do so.

While a shim is registered the kubelet does not delete them, and they would keep attracting pods. This is one request,
so it is made with the standard library: the Kubernetes client would double the shim's size.
"""

import base64
import os
import ssl
import tempfile
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from draplugin.errors import Problem
from draplugin.names import OUR_LABEL, RESOURCE_API_VERSIONS, selector

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 5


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
    try:
        access = _from_kubeconfig(kubeconfig) if kubeconfig else _from_pod()
        for version in RESOURCE_API_VERSIONS:
            status = _delete(access, f"/apis/resource.k8s.io/{version}/resourceslices?{query}")
            if status != HTTPStatus.NOT_FOUND:
                break
    except (OSError, HTTPException) as error:
        raise Problem(f"cannot reach the API server: {error}") from error
    if status != HTTPStatus.OK:
        raise Problem(f"the API server answered {status}")


def _delete(access: _Access, path: str) -> int:
    url = urlsplit(access.server)
    access.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As in the driver's client, for older clusters' CAs.
    connection = (
        HTTPSConnection(url.netloc, timeout=_TIMEOUT_SECONDS, context=access.tls)
        if url.scheme == "https"
        else HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
    )
    try:
        headers = {"Authorization": f"Bearer {access.token.strip()}"} if access.token else {}
        connection.request("DELETE", url.path.rstrip("/") + path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def _from_pod() -> _Access:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        raise Problem("this is not a pod, and no --kubeconfig was given")
    return _Access(
        f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        (_SERVICE_ACCOUNT / "token").read_text(),
        ssl.create_default_context(cafile=_SERVICE_ACCOUNT / "ca.crt"),
    )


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
