"""The scoreboard in Prometheus's format. A scrape only reads shared memory."""

import collections
from collections.abc import Iterator, Sequence

import prometheus_client
import webob
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health.process_list import ProcessList
from metadata_proxy.runtime import scoreboard
from metadata_proxy.runtime.agent_state import heartbeat_age

_PREFIX = "metadata_proxy_"


class Exporter(Collector):
    def __init__(self, services: Sequence[str], processes: ProcessList) -> None:
        self._services, self._processes = services, processes

    def handle(self, _: webob.Request) -> webob.Response:
        response = webob.Response(prometheus_client.generate_latest(self))
        response.headers["Content-Type"] = "text/plain; version=0.0.4; charset=utf-8"
        return response

    def collect(self) -> Iterator[Metric]:
        yield from map(_family, metrics.EXPORTED)
        ages = GaugeMetricFamily(
            f"{_PREFIX}heartbeat_age_seconds",
            "Time since Neutron last accepted a heartbeat; +Inf before the first.",
            labels=["service"],
        )
        for service in self._services:
            age = heartbeat_age(service)
            ages.add_metric([service], float("inf") if age is None else age)
        yield ages
        counts = GaugeMetricFamily(
            f"{_PREFIX}processes", "Running processes.", labels=["role", "state"]
        )
        running = collections.Counter((each.role, each.state) for each in self._processes.read())
        for labels, count in running.items():
            counts.add_metric(labels, count)
        yield counts


def _family(metric: scoreboard.Counter | scoreboard.Gauge | scoreboard.Histogram) -> Metric:
    name = _PREFIX + metric.name
    if isinstance(metric, scoreboard.Histogram):
        return HistogramMetricFamily(name, metric.doc, list(metric.buckets()), metric.total())
    kind = GaugeMetricFamily if isinstance(metric, scoreboard.Gauge) else CounterMetricFamily
    family = kind(name, metric.doc, labels=[metric.label] if metric.label else [])
    for value in metric.columns:
        family.add_metric([value] if metric.label else [], metric.read(value))
    return family
