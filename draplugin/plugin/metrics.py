"""The metrics that driver and shim both have. Imported only when asked for, to keep the shim small."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import CollectorRegistry

from draplugin.kubelet.checkpoint import pending_unprepares
from draplugin.plugin.peers import Flag
from draplugin.plugin.probes import serve_pages
from draplugin.plugin.runtime import PluginRuntime
from draplugin.plugin.stats import BUCKET_SECONDS, CALLS


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"draplugin_{name}", text, value)


def gauges(name: str, text: str, labels: str, rows: Iterable[tuple[Sequence[str], float]]) -> Metric:
    family = GaugeMetricFamily(f"draplugin_{name}", text, labels=labels.split())
    for values, value in rows:
        family.add_metric(values, value)
    return family


class _Collector:
    def __init__(self, runtime: PluginRuntime, more: Callable[[], Iterable[Metric]]) -> None:
        self._runtime = runtime
        self._more = more

    def collect(self) -> Iterator[Metric]:
        runtime = self._runtime
        yield from self._calls()
        yield gauge("oldest_call_age_seconds", "Age of the oldest unanswered call", runtime.service.stats.oldest_age())
        yield gauge("in_front", "Whether the kubelet talks to this process", runtime.election.is_leader())
        yield gauge("draining", "Whether this process was told to stop", runtime.peers.me.has(Flag.DRAINING))
        yield gauge("driver_present", "Whether the node has an active driver", bool(runtime.peers.active_driver()))
        yield gauge("claims", "Claims that the kubelet has not unprepared", len(pending_unprepares(runtime.checkpoint)))
        yield from self._more()

    def _calls(self) -> Iterator[Metric]:
        totals = self._runtime.service.stats.totals()
        calls = CounterMetricFamily("draplugin_calls", "The kubelet's calls, one a claim", labels=["call", "outcome"])
        times = HistogramMetricFamily("draplugin_call_duration_seconds", "Time to answer the kubelet", labels=["call"])
        bounds = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]
        for call in CALLS:
            for outcome in ("ok", "error"):
                calls.add_metric([call, outcome], totals[call, outcome])
            counts = itertools.accumulate(totals[call, index] for index in range(len(bounds)))
            times.add_metric([call], list(zip(bounds, counts, strict=True)), totals[call, "seconds"])
        yield from (calls, times)


def serve_metrics(port: int, runtime: PluginRuntime, more: Callable[[], Iterable[Metric]] = tuple) -> None:
    registry = CollectorRegistry()
    registry.register(_Collector(runtime, more))
    serve_pages(port, "--metrics-port", {"/metrics": lambda: ("200 OK", generate_latest(registry).decode())})
