"""A stand-in for the API server: just enough of it, over real HTTP on loopback, for one node's driver.

It keeps objects, versions and watches. It validates nothing, and schedules nothing.
"""

import json
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from draplugin.cluster.types import JsonObject

_PATH = re.compile(
    r"/(?:api/v1|apis/resource\.k8s\.io/(\w+))(?:/namespaces/([^/]+))?/(\w+)(?:/([^/]+))?(?:/status|/eviction)?"
)
Answer = tuple[int, JsonObject]


def _failure(status: int, message: str) -> Answer:
    return status, {"kind": "Status", "code": status, "message": message}


def _matches(item: JsonObject, query: dict[str, str]) -> bool:
    def terms(name: str) -> Iterator[list[str]]:
        return (term.split("=") for term in query.get(name, "").split(",") if term)

    labels = item["metadata"].get("labels", {})
    return all(labels.get(key) == value for key, value in terms("labelSelector")) and all(
        item.get(key.partition(".")[0], {}).get(key.partition(".")[2]) == value for key, value in terms("fieldSelector")
    )


class StandInApiServer:
    def __init__(self, versions: Sequence[str] = ("v1",)) -> None:
        self.versions = versions
        self.git_version = "v1.34.3"
        # Fields of a slice or its devices that are dropped in silence, as when their gate is off.
        self.drops: set[str] = set()
        # As from Kubernetes 1.35.
        self.wants_counters_apart = self.has_taint_effect_none = False
        # Sees each request first, as method and path. It may block, or return a status to fail with.
        self.interfere: Callable[[str, str], int | None] = lambda method, path: None
        self._objects: dict[tuple[str, str, str], JsonObject] = {}
        self._events: list[tuple[str, str, JsonObject]] = []
        self._watch_epoch = 0
        self._changed = threading.Condition()
        self._http = _Server(self)
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.break_watches()
        self._http.shutdown()
        self._http.server_close()

    def break_watches(self) -> None:
        with self._changed:
            self._watch_epoch += 1
            self._changed.notify_all()

    def items(self, resource: str, query: dict[str, str] | None = None) -> list[Any]:
        with self._changed:
            found = [item for key, item in self._objects.items() if key[0] == resource]
        return list(json.loads(json.dumps([item for item in found if _matches(item, query or {})])))

    def put(self, resource: str, item: JsonObject) -> JsonObject:
        with self._changed:
            key = _key(resource, item)
            kind = "MODIFIED" if key in self._objects else "ADDED"
            version = {"resourceVersion": str(len(self._events) + 1)}
            self._objects[key] = item = item | {"metadata": {"uid": str(uuid.uuid4())} | item["metadata"] | version}
            self._announce(resource, kind, item)
            return item

    def remove(self, resource: str, item: JsonObject) -> None:
        with self._changed:
            if gone := self._objects.pop(_key(resource, item), None):
                self._announce(resource, "DELETED", gone)

    def _announce(self, resource: str, kind: str, item: JsonObject) -> None:
        self._events.append((resource, kind, item))
        self._changed.notify_all()

    def watch(self, resource: str, query: dict[str, str]) -> Iterator[JsonObject]:
        seen, epoch = int(query["resourceVersion"]), self._watch_epoch
        while True:
            with self._changed:
                while len(self._events) == seen and epoch == self._watch_epoch:
                    self._changed.wait()
                if epoch != self._watch_epoch:
                    return
                news, seen = self._events[seen:], len(self._events)
            yield from (
                {"type": kind, "object": item} for of, kind, item in news if of == resource and _matches(item, query)
            )

    def answer(self, method: str, path: str, query: dict[str, str], body: JsonObject) -> Answer:
        if path == "/apis/resource.k8s.io" and self.versions:
            return 200, {"versions": [{"version": version} for version in self.versions]}
        if path == "/version":
            return 200, {"gitVersion": self.git_version}
        parts = _PATH.fullmatch(path)
        if not parts or parts[1] not in (None, *self.versions):
            return _failure(404, "no such path")
        _, namespace, resource, name = parts.groups()
        if resource == "resourceslices" and (spec := body.get("spec")):
            for holder in (spec, *(device.get("basic", device) for device in spec.get("devices", []))):
                for field in self.drops:
                    holder.pop(field, None)
                if not self.has_taint_effect_none and any(t["effect"] == "None" for t in holder.get("taints", [])):
                    return _failure(422, "a taint's effect must be NoSchedule or NoExecute")
            if self.wants_counters_apart and {"devices", "sharedCounters"} <= spec.keys():
                return _failure(422, "devices and sharedCounters exclude each other")
        if "dryRun" in query:
            return 200, body
        with self._changed:
            if path.endswith("/eviction"):
                method = "DELETE"
            if method == "POST":
                taken = _key(resource, body) in self._objects
                return _failure(409, "already exists") if taken else (201, self.put(resource, body))
            if name:
                return self._answer_for_one(
                    method, resource, self._objects.get((resource, namespace or "", name)), body
                )
            items = self.items(resource, query)
            for item in items if method == "DELETE" else []:
                self.remove(resource, item)
            return 200, {"metadata": {"resourceVersion": str(len(self._events))}, "items": items}

    def _answer_for_one(self, method: str, resource: str, item: JsonObject | None, body: JsonObject) -> Answer:
        if item is None:
            return _failure(404, "not found")
        if method == "PUT":
            stale = body["metadata"]["resourceVersion"] != item["metadata"]["resourceVersion"]
            return _failure(409, "it has changed") if stale else (200, self.put(resource, body))
        if method == "DELETE":
            self.remove(resource, item)
        if method == "PATCH":
            merged = {key: item.get(key, {}) | value for key, value in body.items()}
            return 200, self.put(resource, item | merged)
        return 200, item


def _key(resource: str, item: JsonObject) -> tuple[str, str, str]:
    return resource, item["metadata"].get("namespace", ""), item["metadata"]["name"]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False
    server_bind = TCPServer.server_bind

    def __init__(self, api: StandInApiServer) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api = api


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        api, url = self.server.api, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if status := api.interfere(self.command, self.path):
            self._reply(*_failure(status, "the stand-in was told to fail"))
        elif "watch" in query:
            self._stream(api.watch(url.path.rpartition("/")[2], query))
        else:
            self._reply(*api.answer(self.command, url.path, query, body))

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def _reply(self, status: int, body: JsonObject) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, events: Iterator[JsonObject]) -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            line = json.dumps(event).encode() + b"\n"
            self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.close_connection = True  # With no last chunk, as when a connection breaks.

    def log_message(self, *_: object, **__: object) -> None:
        pass
