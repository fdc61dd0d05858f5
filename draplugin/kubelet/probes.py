"""The HTTP port for the kubelet's probes. Each page answers 200, or 503 with the reason."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import AF_INET, AF_INET6, has_dualstack_ipv6
from socketserver import TCPServer

from draplugin.errors import Problem

# Returns why not, or None if all is well.
Check = Callable[[], str | None]


class _Server(ThreadingHTTPServer):
    address_family = AF_INET6 if has_dualstack_ipv6() else AF_INET
    # HTTPServer's own looks up the host's name, which hangs where DNS is down.
    server_bind = TCPServer.server_bind


def serve_probes(port: int, checks: Mapping[str, Check]) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with suppress(ConnectionError):  # The kubelet gave up waiting.
                super().handle()

        def do_GET(self) -> None:
            if self.path not in checks:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            trouble = checks[self.path]()
            self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{trouble or 'ok'}\n".encode(errors="replace"))

        def log_message(self, *_: object, **__: object) -> None:
            pass

    try:
        server = _Server(("", port), Handler)
    except OSError as error:
        raise Problem(f"cannot listen on port {port} ({error.strerror}): choose another --probe-port") from error
    threading.Thread(target=server.serve_forever, args=(3600,), name="probes", daemon=True).start()
