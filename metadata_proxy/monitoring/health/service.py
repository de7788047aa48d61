"""The health process's read-only routes. It serves no guests, so their load cannot delay it."""

import functools
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import webob

from metadata_proxy.http.routes import Handler, Routes, json_reply
from metadata_proxy.http.server import HttpListener, WorkerApp
from metadata_proxy.model.constants import CALICO
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health import status
from metadata_proxy.monitoring.health.checks import Failing, HealthChecks
from metadata_proxy.monitoring.health.process_list import ProcessList
from metadata_proxy.monitoring.health.scrape_check import ScrapeCheck
from metadata_proxy.monitoring.health.worker_problems import WorkerProblems
from metadata_proxy.monitoring.prometheus import Exporter
from metadata_proxy.runtime.agent_state import heartbeat_age

SOCKET = "health.sock"
PUBLIC = "public"
DEADLINE_SECONDS = 15


def verdict(failing: Failing) -> webob.Response:
    return json_reply({"ok": not failing, "failing": failing}, 503 if failing else 200)


def open_folders(folders: Mapping[str, Path]) -> dict[str, Path]:
    """Open the folders, and return paths to them that work after root drops its capabilities."""
    return {
        service: Path(f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}")
        for service, folder in folders.items()
    }


def build(
    folders: Mapping[str, Path],
    services: Sequence[str],
    mode: str,
    listeners: Mapping[str, socket.socket],
    processes: ProcessList,
    worker_problems: WorkerProblems,
) -> WorkerApp:
    """`folders` has the private folder of each of `services` that has workers of its own."""
    checks = HealthChecks(folders, processes, worker_problems)
    scrape_check = ScrapeCheck(services, mode, checks.ready)
    reported = [] if mode == CALICO else list(folders)
    exporter = Exporter(services, reported, mode, processes, scrape_check)

    @functools.cache
    def healthcheck_handler() -> Handler:
        # Few deployments use this route, and oslo.middleware takes 2 MiB with its templates.
        from metadata_proxy.monitoring.health import healthcheck

        return healthcheck.handler(checks.ready)

    def overview(_: webob.Request) -> webob.Response:
        now, running, master_status = time.monotonic(), processes.read(), processes.master_status()
        started = min((each.started for each in running), default=now)
        overdue = {s: status.overdue(s, master_status.report_interval, started) for s in folders}
        return json_reply(
            {
                "services": list(services),
                "mode": mode,
                "last_sync_age": now - synced if (synced := metrics.LAST_SYNC.read()) else None,
                "processes": [
                    {"role": p.role, "pid": p.pid, "state": p.state, "age": round(now - p.started)}
                    for p in running
                ],
                "heartbeat_age": {service: heartbeat_age(service) for service in reported},
                "heartbeats_overdue": {service: why for service, why in overdue.items() if why},
                "reload_refused": master_status.reload_refused,
            }
        )

    public: dict[str, Handler] = {
        "GET /livez": lambda _: verdict(checks.live()),
        "GET /readyz": lambda _: verdict(checks.ready()),
        "GET /healthcheck": lambda request: healthcheck_handler()(request),
        "GET /metrics": exporter.handle,
    }
    for_ctl: dict[str, Handler] = {
        "GET /overview": overview,
        "GET /live": lambda _: json_reply(checks.live()),
        "GET /ready": lambda _: json_reply(checks.ready()),
    }
    return WorkerApp(
        [
            HttpListener(
                [listener], Routes(public if name == PUBLIC else for_ctl), 16, DEADLINE_SECONDS
            )
            for name, listener in listeners.items()
        ]
    )
