"""The metrics that driver and shim both have. Imported only when asked for, to keep the shim small."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import CollectorRegistry

from draplugin.kubelet.probes import serve_pages
from draplugin.kubelet.siblings import Flag
from draplugin.shim.endpoint import Endpoint
from draplugin.shim.tally import BUCKET_SECONDS, CALLS


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"draplugin_{name}", text, value)


def gauges(name: str, text: str, labels: str, rows: Iterable[tuple[Sequence[str], float]]) -> Metric:
    family = GaugeMetricFamily(f"draplugin_{name}", text, labels=labels.split())
    for values, value in rows:
        family.add_metric(values, value)
    return family


class _Collector:
    def __init__(self, endpoint: Endpoint, more: Callable[[], Iterable[Metric]]) -> None:
        self._endpoint = endpoint
        self._more = more

    def collect(self) -> Iterator[Metric]:
        endpoint = self._endpoint
        yield from self._calls()
        yield gauge("oldest_call_age_seconds", "Age of the oldest unanswered call", endpoint.tally.oldest_age())
        yield gauge("in_front", "Whether the kubelet talks to this process", endpoint.front.is_mine())
        yield gauge("draining", "Whether this process was told to stop", endpoint.siblings.me.has(Flag.DRAINING))
        yield gauge("driver_present", "Whether the node has an active driver", bool(endpoint.siblings.active_driver()))
        yield gauge("claims", "Claims that the kubelet has not released", len(endpoint.owed()))
        yield from self._more()

    def _calls(self) -> Iterator[Metric]:
        totals = self._endpoint.tally.totals()
        calls = CounterMetricFamily("draplugin_calls", "The kubelet's calls, one a claim", labels=["call", "outcome"])
        times = HistogramMetricFamily("draplugin_call_duration_seconds", "Time to answer the kubelet", labels=["call"])
        bounds = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]
        for call in CALLS:
            for outcome in ("ok", "error"):
                calls.add_metric([call, outcome], totals[call, outcome])
            counts = itertools.accumulate(totals[call, index] for index in range(len(bounds)))
            times.add_metric([call], list(zip(bounds, counts, strict=True)), totals[call, "seconds"])
        yield from (calls, times)


def serve_metrics(port: int, endpoint: Endpoint, more: Callable[[], Iterable[Metric]] = tuple) -> None:
    registry = CollectorRegistry()
    registry.register(_Collector(endpoint, more))
    serve_pages(port, "--metrics-port", {"/metrics": lambda: ("200 OK", generate_latest(registry).decode())})
