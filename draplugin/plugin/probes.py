"""Plain-text pages over HTTP, for the kubelet's probes, for Prometheus and for `draplugin top`.

`http.server` would cost the shim a tenth of its memory, and all that these callers send is one GET.
"""

import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from draplugin.errors import Problem

# Returns why not, or None if all is well.
Check = Callable[[], str | None]
# Returns the status line and the text.
Page = Callable[[], tuple[str, str]]

_MOST_LINES = 100
_MOST_BYTES = 8192


class _Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    allow_reuse_address = True
    daemon_threads = True


def serve_probes(port: int, checks: Mapping[str, Check], other_pages: Mapping[str, Page] | None = None) -> None:
    """Each check's page answers 200, or 503 with the reason."""

    def page(check: Check) -> tuple[str, str]:
        return ("503 Service Unavailable", f"{trouble}\n") if (trouble := check()) else ("200 OK", "ok\n")

    probes = {path: partial(page, check) for path, check in checks.items()}
    serve_pages(port, "--probe-port", {**probes, **(other_pages or {})})


def serve_pages(port: int, flag: str, pages: Mapping[str, Page]) -> None:
    class Handler(socketserver.StreamRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with suppress(ConnectionError, TimeoutError):  # The caller gave up.
                method, _, rest = self.rfile.readline(_MOST_BYTES).decode("latin-1").partition(" ")
                for _line in range(_MOST_LINES):
                    if not self.rfile.readline(_MOST_BYTES).strip():
                        break
                page = pages.get(rest.partition(" ")[0].partition("?")[0]) if method == "GET" else None
                status, text = page() if page else ("404 Not Found", f"try GET {' or '.join(pages)}\n")
                body = text.encode(errors="replace")
                headers = f"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {len(body)}"
                self.wfile.write(f"HTTP/1.0 {status}\r\n{headers}\r\n\r\n".encode() + body)

    try:
        server = _Server(("", port), Handler)
    except OSError as error:
        raise Problem(f"cannot listen on port {port} ({error.strerror}): choose another {flag}") from error
    threading.Thread(target=server.serve_forever, args=(3600,), name=flag, daemon=True).start()
