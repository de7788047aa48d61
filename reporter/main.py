"""The `metadata-proxy-reporter` command, run by the master or as a unit of its own."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from setproctitle import setproctitle

from metadata_proxy import meditation, pulse, scoreboard, supervision
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.options import STOCK_NAMES
from metadata_proxy.config.settings import Settings, load
from metadata_proxy.logs import senders, writer
from metadata_proxy.neutron.client import Client
from metadata_proxy.systemd import Notifier
from reporter.heartbeat import Heartbeat

LOG = logging.getLogger(__name__)

PROGRAM = "metadata-proxy-reporter"

# A call blocked for this long may be waiting on a broken transport; a new process has a new one.
_WEDGED_SECONDS = 60
_PARTING_SECONDS = 2


def main() -> None:
    stopping: list[int] = []
    for number in signal.SIGTERM, supervision.RETIRE:
        signal.signal(number, lambda number, _: stopping.append(number))
    inheritance = supervision.inheritance()
    try:
        settings = load(sys.argv[1:], PROGRAM)
        show_progress = (
            _join_master(settings, inheritance) if inheritance else _stand_alone(settings)
        )
    except ConfigError as error:
        print(f"{PROGRAM}: {error}", file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    signal.signal(signal.SIGUSR2, lambda _, frame: meditation.report(settings.conf, frame))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    setproctitle(f"{PROGRAM} ({', '.join(STOCK_NAMES[name] for name in settings.services)})")
    # Threads may be blocked inside oslo.messaging, and a normal exit would wait for them.
    os._exit(_report(settings, show_progress, lambda: bool(stopping)))


def _join_master(settings: Settings, inheritance: supervision.Inheritance) -> Callable[[], None]:
    scoreboard.attach(inheritance.scoreboard, inheritance.row)
    senders.send_to(socket.socket(fileno=inheritance.log), senders.levels(settings.conf))
    pulse.enter(inheritance.pulse, pulse.Phase.READY)
    return lambda: pulse.beat(inheritance.pulse)


def _stand_alone(settings: Settings) -> Callable[[], None]:
    writer.check(settings.conf)
    writer.set_up(settings.conf)
    for handler in logging.root.handlers:
        handler.addFilter(senders.Unrepeated())
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGTERM))
    notifier = Notifier()
    notifier.send("READY=1")
    return notifier.pat_watchdog


def _report(
    settings: Settings, show_progress: Callable[[], None], stopping: Callable[[], bool]
) -> int:
    client = Client(settings.conf, f"reporter-{'-'.join(settings.services)}")
    stop = threading.Event()
    threads = []
    for service in settings.services if settings.report_interval else ():
        folder = settings.private_folder(service)
        heartbeat = Heartbeat(service, folder, settings.report_interval, client)
        threads.append(threading.Thread(target=heartbeat.run, args=[stop], name=service))
        threads[-1].start()
    while not stopping():
        if client.overdue_seconds() > _WEDGED_SECONDS:
            LOG.warning("A report has hung for %d s; starting afresh", _WEDGED_SECONDS)
            return 1
        if not all(thread.is_alive() for thread in threads):
            return 1
        show_progress()
        time.sleep(0.2)
    stop.set()
    for thread in threads:
        thread.join(_PARTING_SECONDS)
    return 0
