"""Connections and credentials for the API server.

The `kubernetes` client supplies them from a kubeconfig. It takes a second and 19 MiB to load, so a pod that has its
ServiceAccount and no proxy does without.
"""

import os
import socket
import ssl
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import urllib3

from draplugin import __version__
from draplugin.cluster.kubeconfig import load_credentials, uses_service_account
from draplugin.errors import Problem
from draplugin.paths import SERVICE_ACCOUNT, in_cluster_server

# How many requests can be under way at once with a connection that is kept for the next.
MOST_CONNECTIONS = 64
USER_AGENT = f"draplugin/{__version__}"
# As in client-go, so that a watch notices a server that has vanished.
_KEEP_ALIVE = (
    {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 15, socket.TCP_KEEPCNT: 9} if sys.platform == "linux" else {}
)


@dataclass(frozen=True)
class Connection:
    server: str
    pool: urllib3.PoolManager
    # The header is made for each request, since tokens expire.
    authorization: Callable[[], str | None]
    # The `kubernetes` client, if it was needed.
    client: Any = None


class _UnlessTimedOut(urllib3.Retry):
    """A second wait would double the time that the caller has allowed."""

    def increment(self, *arguments: Any, **options: Any) -> Self:
        if isinstance(error := options.get("error"), urllib3.exceptions.TimeoutError):
            raise error
        return super().increment(*arguments, **options)


def connect(kubeconfig: Path | None, context: str | None) -> Connection:
    has_proxy = any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ)
    if (server := in_cluster_server()) and not has_proxy and uses_service_account(kubeconfig, context):
        return _as_this_pod(server)
    client = load_client(kubeconfig, context)
    settings, pool = client.configuration, client.rest_client.pool_manager
    _tune(pool, has_own_ca=bool(settings.verify_ssl and settings.ssl_ca_cert))
    return Connection(
        settings.host, pool, lambda: settings.get_api_key_with_prefix("BearerToken", "authorization"), client
    )


def load_client(kubeconfig: Path | None, context: str | None) -> Any:
    from kubernetes import client

    settings = client.Configuration()
    load_credentials(settings, kubeconfig, context)
    loaded = client.ApiClient(settings)
    loaded.user_agent = USER_AGENT
    return loaded


def _as_this_pod(server: str) -> Connection:
    token, ca = SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "ca.crt"
    for file in (token, ca):
        if not os.access(file, os.R_OK):
            raise Problem(f"cannot use this pod's ServiceAccount ({file} cannot be read): check --kubeconfig")
    _tune(pool := urllib3.PoolManager(ca_certs=str(ca)), has_own_ca=True)
    return Connection(server, pool, lambda: f"Bearer {token.read_bytes().decode().strip()}")


def _tune(pool: urllib3.PoolManager, *, has_own_ca: bool) -> None:
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    pool.connection_pool_kw |= {
        # One retry covers a pooled connection that has gone stale. Callers make any others, within their own deadlines.
        "retries": _UnlessTimedOut(total=1, respect_retry_after_header=False),
        "maxsize": MOST_CONNECTIONS,
        "socket_options": options + [(socket.IPPROTO_TCP, option, value) for option, value in _KEEP_ALIVE.items()],
    }
    if has_own_ca:
        # Python 3.13 is stricter than Go, and would refuse the CAs of MicroK8s and older EKS clusters.
        tls = urllib3.util.create_urllib3_context()
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        pool.connection_pool_kw["ssl_context"] = tls
