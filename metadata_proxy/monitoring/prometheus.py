"""Serves /metrics: the scoreboard, the processes and the node's readiness."""

import collections
import math
import time
from collections.abc import Iterator, Mapping, Sequence

import prometheus_client
import webob
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from metadata_proxy import __version__
from metadata_proxy.http.routes import json_reply
from metadata_proxy.model.constants import CALICO, OVN_SERVICE
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health.process_list import ProcessList
from metadata_proxy.monitoring.health.scrape_check import ScrapeCheck
from metadata_proxy.runtime import scoreboard
from metadata_proxy.runtime.agent_state import heartbeat_age

_PREFIX = "metadata_proxy_"

_METADATA = {"metadata", OVN_SERVICE}
# The services whose worker syncs ports and has a privileged helper.
_SYNCING = {"dhcp", OVN_SERVICE}
# The modes whose worker answers DHCP and DNS itself.
_ANSWERING = {"host", "builtin", CALICO}
_ON_TAPS, _HTTP = {"host", CALICO, OVN_SERVICE}, {*_METADATA, "builtin"}
# A metric is left out unless one of these services or modes runs. The others are on every node.
_NEEDS = {
    metrics.REQUEST_SECONDS: _METADATA,
    metrics.NOT_FOUND: _METADATA,
    metrics.NETWORKS: {"dhcp"},
    metrics.DHCP_REPLIES: _ANSWERING,
    metrics.DNS_SECONDS: _ANSWERING,
}
# The services or modes that count the drops of each limit.
_ENFORCERS = {
    **dict.fromkeys(["frame_rate", "packet_rate", "connection_rate"], _ON_TAPS),
    "dns_rate": {"host", CALICO},
    **dict.fromkeys(["dns_buffer", "dns_open_queries", "dns_connections"], _ANSWERING),
    **dict.fromkeys(["metadata_connections", "metadata_queue", "metadata_reply_memory"], _HTTP),
    "metadata_rate": {"builtin"},
}


class _Scrape(Collector):
    def __init__(self, families: Sequence[Metric]) -> None:
        self._families = families

    def collect(self) -> Sequence[Metric]:
        return [family for family in self._families if family.samples]


class Exporter:
    """`mode` is the DHCP service's `dhcp_mode`, or else the one service that runs.

    `reported` are those of `services` that have a heartbeat.
    """

    def __init__(
        self,
        services: Sequence[str],
        reported: Sequence[str],
        mode: str,
        processes: ProcessList,
        check: ScrapeCheck,
    ) -> None:
        self._services, self._reported, self._mode = services, reported, mode
        self._processes, self._check = processes, check

    def handle(self, request: webob.Request) -> webob.Response:
        if (checks := request.GET.get("checks", "true")) not in ("true", "false"):
            return json_reply({"error": "checks must be true or false"}, 400)
        # The check comes first because it may wait, and the other values should be current.
        families = [*self._readiness()] if checks == "true" else []
        families += [self._build_info(), *self._counts(), *self._ages(), *self._usage()]
        response = webob.Response(prometheus_client.generate_latest(_Scrape(families)))
        response.headers["Content-Type"] = "text/plain; version=0.0.4; charset=utf-8"
        return response

    def _build_info(self) -> Metric:
        doc = "Always 1. The labels give the agent's version and mode."
        return _gauge("build_info", doc, ["version", "mode"], {(__version__, self._mode): 1})

    def _readiness(self) -> Iterator[Metric]:
        found = self._check()
        if found.ready is not None:
            yield _gauge("ready", "1 if /readyz would return 200.", [], {(): found.ready})
        yield _gauge(
            "peer_up",
            "1 if the peer works, 0 if it fails; missing while that is unknown.",
            ["peer"],
            {(peer,): is_up for peer, is_up in found.peers_up.items()},
        )

    def _counts(self) -> Iterator[Metric]:
        running = {*self._services, self._mode}
        for metric in metrics.EXPORTED:
            if metric in _NEEDS and not _NEEDS[metric] & running:
                continue
            family = _family(metric)
            if metric is metrics.DROPS:
                family.samples = [
                    each for each in family.samples if _ENFORCERS[each.labels["limit"]] & running
                ]
            yield family

    def _ages(self) -> Iterator[Metric]:
        ages = {(service,): heartbeat_age(service) for service in self._reported}
        yield _gauge(
            "heartbeat_age_seconds",
            "Time since a heartbeat was last accepted; +Inf before the first.",
            ["service"],
            {labels: math.inf if age is None else age for labels, age in ages.items()},
        )
        if _SYNCING.intersection(self._services):
            synced = metrics.LAST_SYNC.read()
            yield _gauge(
                "last_sync_age_seconds",
                "Time since the last successful sync; +Inf before the first.",
                [],
                {(): time.monotonic() - synced if synced else math.inf},
            )

    def _usage(self) -> Iterator[Metric]:
        running = self._processes.read()
        counts = collections.Counter[tuple[str, ...]]((p.role, p.state) for p in running)
        yield _gauge("processes", "Running processes.", ["role", "state"], counts)
        cpu = _family(metrics.CPU_SECONDS)
        cpu.samples = [each for each in cpu.samples if each.value]
        yield cpu
        memory: dict[tuple[str, ...], float] = {}
        for role in metrics.MEMORY_BYTES.columns:
            writers = _SYNCING if role == "helper" else {role}
            rows = [each.scoreboard_row for each in running if each.role in writers]
            if total := metrics.MEMORY_BYTES.total(rows, role):
                memory[role,] = total
        yield _gauge(metrics.MEMORY_BYTES.name, metrics.MEMORY_BYTES.doc, ["role"], memory)


def _gauge(
    name: str, doc: str, labels: Sequence[str], values: Mapping[tuple[str, ...], float]
) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, doc, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


def _family(metric: scoreboard.Counter | scoreboard.Gauge | scoreboard.Histogram) -> Metric:
    name = _PREFIX + metric.name
    if isinstance(metric, scoreboard.Histogram):
        return HistogramMetricFamily(name, metric.doc, list(metric.buckets()), metric.total())
    kind = GaugeMetricFamily if isinstance(metric, scoreboard.Gauge) else CounterMetricFamily
    family = kind(name, metric.doc, labels=[metric.label] if metric.label else [])
    for value in metric.columns:
        family.add_metric([value] if metric.label else [], metric.read(value))
    return family
