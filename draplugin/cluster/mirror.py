"""A local copy of a few API objects, kept current by a watch."""

import time
from collections.abc import Callable
from http import HTTPStatus

from draplugin.cluster.api import Api, ApiError, Object
from draplugin.timing import Loop

# A watch that ends sooner than this counts as a failure, and is followed by a growing pause.
_HEALTHY_WATCH_SECONDS = 1


class Mirror:
    def __init__(
        self, api: Api, what: str, path: Callable[[], str], fields: str, on_change: Callable[[], None]
    ) -> None:
        self._api = api
        self._path = path
        self._query = {"fieldSelector": fields}
        self._on_change = on_change
        # By name; None until the first list. Replaced, never changed, so any thread may read it.
        self.objects: dict[str, Object] | None = None
        # Why the objects may be out of date.
        self.failure: str | None = None
        self._loop = Loop(f"watching {what}", self._list_and_watch)

    def start(self) -> None:
        self._loop.start()

    def _list_and_watch(self) -> float:
        try:
            path = self._path()
            listed = self._api.request("GET", path, query=self._query)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._api.rediscover()
            self._set_failure(str(error))
            raise
        self._set_failure(None)
        objects = {item["metadata"]["name"]: item for item in listed["items"] or []}
        self._replace(objects)
        version: str | None = listed["metadata"]["resourceVersion"]
        # A watch that runs its time is taken up where it ended, since a list costs the server far more.
        while version:
            started = time.monotonic()
            try:
                version = self._watch(path, objects, version)
            except ApiError:
                if time.monotonic() - started < _HEALTHY_WATCH_SECONDS:
                    raise
                break
            time.sleep(max(0, started + _HEALTHY_WATCH_SECONDS - time.monotonic()))
        return 0

    def _watch(self, path: str, objects: dict[str, Object], version: str) -> str | None:
        """The version that it got to; None if the server has forgotten it."""
        for event in self._api.watch(path, self._query | {"resourceVersion": version}):
            if event["type"] == "ERROR":
                if (code := event["object"].get("code")) == HTTPStatus.GONE:
                    return None
                raise ApiError(f"the API server ended a watch with {code}: {event['object'].get('message')}", code)
            metadata = event["object"]["metadata"]
            version = metadata["resourceVersion"]
            if event["type"] == "DELETED":
                objects.pop(metadata["name"], None)
            elif event["type"] != "BOOKMARK":
                objects[metadata["name"]] = event["object"]
            self._replace(objects)
        return version

    def _set_failure(self, failure: str | None) -> None:
        if failure != self.failure:
            self.failure = failure
            self._on_change()

    def _replace(self, objects: dict[str, Object]) -> None:
        if objects != self.objects:
            self.objects = dict(objects)
            self._on_change()
