"""The `metadata-proxy-reporter` command, run by the master or as a unit of its own."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence

from setproctitle import setproctitle

from metadata_proxy.config import files
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings, load
from metadata_proxy.model.constants import OVN_SERVICE
from metadata_proxy.monitoring import guru_report
from metadata_proxy.monitoring.logs import senders
from metadata_proxy.monitoring.usage import UsageMeter
from metadata_proxy.runtime import kernel, liveness, scoreboard, supervision
from reporter.report_loop import ReportLoop
from reporter.standalone import StandaloneReporter

LOG = logging.getLogger(__name__)

PROGRAM = "metadata-proxy-reporter"

_JOIN_SECONDS = 2


def main() -> None:
    kernel.limit_malloc()
    stopping: list[int] = []
    for number in signal.SIGTERM, supervision.RETIRE:
        signal.signal(number, lambda number, _: stopping.append(number))
    for number in signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    inherited = supervision.inherited_fds()
    standalone = None if inherited else StandaloneReporter(_read)
    try:
        settings = _read()
        if inherited:
            show_progress = _join_master(settings, inherited)
        elif standalone:
            show_progress = standalone.begin(settings)
        heartbeats = _heartbeats(settings)
    except ConfigError as error:
        print(f"{PROGRAM}: {error}", file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    signal.signal(signal.SIGUSR2, lambda _, frame: guru_report.report(settings.conf, frame))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    setproctitle(f"{PROGRAM} ({', '.join(map(settings.stock_name, settings.worker_services))})")
    status = _report(
        heartbeats,
        show_progress,
        lambda: bool(stopping or (standalone and standalone.must_reload(settings))),
    )
    if standalone and not stopping and status == 0:
        standalone.reexecute()
    # Threads may be blocked inside oslo.messaging, and a normal exit would wait for them.
    os._exit(status)


def _read() -> Settings:
    """Read the config. Default files are found under the master's name, so both read the same."""
    paths, rest = files.split_arguments(sys.argv[1:], "metadata-proxy")
    named = [f"--config-file={path}" for path in paths]
    return load([*named, "--config-dir", os.devnull, *rest], PROGRAM)


def _join_master(settings: Settings, inherited: supervision.InheritedFds) -> Callable[[], None]:
    scoreboard.attach(inherited.scoreboard, inherited.row)
    senders.send_to(socket.socket(fileno=inherited.log), senders.levels(settings.conf))
    liveness.enter(inherited.liveness, liveness.Phase.READY)
    usage = UsageMeter("reporter")

    def show_progress() -> None:
        liveness.beat(inherited.liveness)
        usage.record()

    return show_progress


def _heartbeats(settings: Settings) -> list[ReportLoop]:
    """Each kind is imported only if it is used, because imports are most of our memory."""
    if not (interval := settings.report_interval):
        return []
    if not settings.uses_broker:
        from metadata_proxy.sources.ovn import endpoints
        from reporter.ovn_heartbeat import OvnHeartbeat

        folder = settings.private_folder(OVN_SERVICE)
        return [OvnHeartbeat(folder, interval, endpoints.southbound(settings.conf))]
    from metadata_proxy.sources.neutron.client import RpcClient
    from reporter.heartbeat import Heartbeat

    process = f"reporter-{'-'.join(settings.worker_services)}"
    client = RpcClient(settings.conf, process, one_sender=settings.host_mode)
    spread = (settings.conf.host_start_spread or 0) if settings.host_mode else 0
    return [
        Heartbeat(service, settings.private_folder(service), interval, client, spread)
        for service in settings.worker_services
    ]


def _report(
    heartbeats: Sequence[ReportLoop],
    show_progress: Callable[[], None],
    stopping: Callable[[], bool],
) -> int:
    stop = threading.Event()
    threads = [threading.Thread(None, each.run, each.service, [stop]) for each in heartbeats]
    for thread in threads:
        thread.start()
    while not stopping():
        if failure := next(filter(None, (each.failure() for each in heartbeats)), None):
            LOG.warning("%s; exiting to be restarted", failure)
            return 1
        if not all(thread.is_alive() for thread in threads):
            return 1
        # If a heartbeat is stuck, stop showing progress, so the master or systemd kills us.
        if not any(heartbeat.is_stuck() for heartbeat in heartbeats):
            show_progress()
        time.sleep(0.2)
    stop.set()
    for thread in threads:
        thread.join(_JOIN_SECONDS)
    return 0
