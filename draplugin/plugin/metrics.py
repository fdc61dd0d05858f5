"""The metrics that driver and shim both have. Imported only when asked for, to keep the shim small."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import Counter, Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import CollectorRegistry

from draplugin.kubelet.checkpoint import pending_unprepares
from draplugin.plugin.peers import Flag
from draplugin.plugin.probes import serve_pages
from draplugin.plugin.runtime import PluginRuntime
from draplugin.plugin.service import CallStats

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 45)


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"draplugin_{name}", text, value)


def gauges(name: str, text: str, labels: str, rows: Iterable[tuple[Sequence[str], float]]) -> Metric:
    family = GaugeMetricFamily(f"draplugin_{name}", text, labels=labels.split())
    for values, value in rows:
        family.add_metric(values, value)
    return family


class _Collector(CallStats):
    def __init__(self, runtime: PluginRuntime, more: Callable[[], Iterable[Metric]]) -> None:
        self._runtime = runtime
        self._more = more
        # Of the calls in flight, by thread.
        self._began: dict[int, float] = {}
        self._calls = Counter("draplugin_calls", "The kubelet's calls, one a claim", ["call", "outcome"], registry=None)
        self._times = Histogram(
            "draplugin_call_duration_seconds",
            "Time to answer the kubelet",
            ["call"],
            registry=None,
            buckets=_BUCKET_SECONDS,
        )
        # Each series is there from the start, so that its first increase shows.
        for call in ("prepare", "unprepare"):
            self._times.labels(call)
            for outcome in ("ok", "error"):
                self._calls.labels(call, outcome)

    @contextmanager
    def timing(self, call: str) -> Iterator[None]:
        self._began[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            self._times.labels(call).observe(time.monotonic() - self._began.pop(threading.get_ident()))

    def count(self, call: str, outcome: str) -> None:
        self._calls.labels(call, outcome).inc()

    def collect(self) -> Iterator[Metric]:
        runtime, now = self._runtime, time.monotonic()
        yield from (*self._calls.collect(), *self._times.collect())
        oldest = min(list(self._began.values()), default=now)
        yield gauge("oldest_call_age_seconds", "Age of the oldest unanswered call", max(now - oldest, 0))
        yield gauge("in_front", "Whether the kubelet talks to this process", runtime.election.is_leader())
        yield gauge("draining", "Whether this process was told to stop", runtime.peers.me.has(Flag.DRAINING))
        yield gauge("driver_present", "Whether the node has an active driver", bool(runtime.peers.active_driver()))
        yield gauge("claims", "Claims that the kubelet has not unprepared", len(pending_unprepares(runtime.checkpoint)))
        yield from self._more()


def serve_metrics(port: int, runtime: PluginRuntime, more: Callable[[], Iterable[Metric]] = tuple) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    runtime.service.stats = collector = _Collector(runtime, more)
    registry.register(collector)
    serve_pages(port, "--metrics-port", {"/metrics": lambda: ("200 OK", generate_latest(registry).decode())})
