"""Plain-text pages over HTTP, for the kubelet's probes, for Prometheus and for `draplugin top`.

`http.server` would cost the shim a tenth of its memory, and all that these callers send is one GET. Any pod can
connect, so threads, descriptors and work are all bounded, whatever the callers do.
"""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from draplugin.errors import Problem

log = logging.getLogger(__name__)

# Returns why not, or None if all is well.
Check = Callable[[], str | None]
# Returns the status line and the text.
Page = Callable[[], tuple[str, str]]

_MOST_CONNECTIONS = 64
_MOST_BYTES = 16 << 10
_SEND_SECONDS = 5
_BETWEEN_ACCEPTS_SECONDS = 0.001
_BETWEEN_ANSWERS_SECONDS = 0.05
_THIS_POD = ("127.0.0.1", "::1", "::ffff:127.0.0.1")


@dataclass(frozen=True)
class _Caller:
    connection: socket.socket
    gets_text: bool

    def answer(self, status: str, text: str, seconds: float) -> None:
        body = (text if self.gets_text else f"{status}\n").encode(errors="replace")
        headers = f"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {len(body)}"
        with self.connection, suppress(OSError):  # The caller gave up.
            self.connection.settimeout(max(seconds, 0))
            self.connection.sendall(f"HTTP/1.0 {status}\r\n{headers}\r\n\r\n".encode() + body)


def page_of(check: Check) -> Page:
    return lambda: ("503 Service Unavailable", f"{trouble}\n") if (trouble := check()) else ("200 OK", "ok\n")


def serve_probes(
    port: int, checks: Mapping[str, Check], private_pages: Mapping[str, Page] | None = None, key: str | None = None
) -> None:
    """Each check's page answers 200 or 503. Its reason, and the private pages, are only for this pod and for `key`.

    For those callers, a private page takes the place of a check with the same path.
    """

    def is_trusted(address: str, query: str) -> bool:
        return address in _THIS_POD or bool(key and query == f"key={key}")

    probes = {path: page_of(check) for path, check in checks.items()}
    _Server(port, "--probe-port", probes, private_pages or {}, is_trusted)


def serve_pages(port: int, flag: str, pages: Mapping[str, Page]) -> None:
    _Server(port, flag, pages, {}, lambda address, query: True)


class _Server:
    """One thread reads all requests. A page has a thread while it has callers, and they get its answer together."""

    def __init__(
        self,
        port: int,
        flag: str,
        public: Mapping[str, Page],
        private: Mapping[str, Page],
        is_trusted: Callable[[str, str], bool],
    ) -> None:
        self._pages, self._public, self._is_trusted = {**public, **private}, public, is_trusted
        family = socket.AF_INET6 if (has_both := socket.has_dualstack_ipv6()) else socket.AF_INET
        try:
            self._listener = socket.create_server(("", port), family=family, dualstack_ipv6=has_both, backlog=1024)
        except OSError as error:
            raise Problem(f"cannot listen on port {port} ({error.strerror}): choose another {flag}") from error
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        # What each has sent so far, oldest first.
        self._unread: dict[socket.socket, bytes] = {}
        # For as long as the page has a thread.
        self._waiting: dict[Page, list[_Caller]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name=flag, daemon=True).start()

    def _run(self) -> None:
        while True:
            ready = {key.fileobj for key, _ in self._selector.select()}
            for connection in [connection for connection in self._unread if connection in ready]:
                self._read(connection)
            if self._listener in ready:
                self._accept()
            time.sleep(_BETWEEN_ACCEPTS_SECONDS)

    def _accept(self) -> None:
        with suppress(OSError):
            connection, address = self._listener.accept()
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ, address[0])
            self._unread[connection] = b""
        if len(self._unread) > _MOST_CONNECTIONS:
            # A real caller sends its request at once, so the oldest is none.
            self._stop_reading(oldest := next(iter(self._unread)))
            oldest.close()

    def _stop_reading(self, connection: socket.socket) -> str:
        del self._unread[connection]
        return str(self._selector.unregister(connection).data)

    def _read(self, connection: socket.socket) -> None:
        chunk = b""
        with suppress(OSError):
            chunk = connection.recv(_MOST_BYTES)
        self._unread[connection] = request = self._unread[connection] + chunk
        if b"\n\n" in request.replace(b"\r", b""):
            self._route(connection, self._stop_reading(connection), request.decode("latin-1"))
        elif not chunk or len(request) > _MOST_BYTES:
            self._stop_reading(connection)
            connection.close()

    def _route(self, connection: socket.socket, address: str, request: str) -> None:
        method, _, rest = request.partition(" ")
        path, _, query = rest.partition(" ")[0].partition("?")
        caller = _Caller(connection, self._is_trusted(address, query))
        if method != "GET" or path not in self._pages:
            caller.answer("404 Not Found", f"try GET {' or '.join(self._pages)}\n", 0)
        elif (page := (self._pages if caller.gets_text else self._public).get(path)) is None:
            caller.answer("401 Unauthorized", "", 0)
        else:
            with self._lock:
                if page not in self._waiting:
                    threading.Thread(target=self._serve, args=[path, page], name=path, daemon=True).start()
                (callers := self._waiting.setdefault(page, [])).append(caller)
                if len(callers) > _MOST_CONNECTIONS:
                    callers.pop(0).connection.close()

    def _serve(self, path: str, page: Page) -> None:
        while callers := self._next_callers(page):
            try:
                status, text = page()
            except Exception as error:
                log.exception("serving %s failed", path)
                status, text = "500 Internal Server Error", f"{error!r}\n"
            end = time.monotonic() + _SEND_SECONDS
            for caller in callers:
                caller.answer(status, text, end - time.monotonic())
            time.sleep(_BETWEEN_ANSWERS_SECONDS)

    def _next_callers(self, page: Page) -> list[_Caller]:
        with self._lock:
            if callers := self._waiting.pop(page):
                self._waiting[page] = []
            return callers
