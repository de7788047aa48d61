"""What a reporter with no master does for itself: its log, systemd's protocol and reloads."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings
from metadata_proxy.monitoring.logs import senders, writer
from metadata_proxy.runtime.systemd import SystemdNotifier

LOG = logging.getLogger(__name__)


class StandaloneReporter:
    """Create it before reading the config, so that no later SIGHUP is missed."""

    def __init__(self, read: Callable[[], Settings]) -> None:
        self._read = read
        self._environment = dict(os.environ)  # Before the notifier unsets systemd's variables.
        self._notifier = SystemdNotifier()
        self._got_sighup = False
        signal.signal(signal.SIGHUP, self._on_sighup)
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGTERM))

    def _on_sighup(self, *_: object) -> None:
        self._got_sighup = True

    def begin(self, settings: Settings) -> Callable[[], None]:
        """Open the log and notify systemd. Returns the function that pings the watchdog."""
        _check_logging(settings)
        writer.set_up(settings.conf)
        for handler in logging.root.handlers:
            handler.addFilter(senders.MessagingLogFilter())
        self._notifier.send("READY=1", "STATUS=Running")
        return self._notifier.ping_watchdog

    def must_reload(self, running: Settings) -> bool:
        """Whether a SIGHUP has come, and the config can be used."""
        if not self._got_sighup:
            return False
        self._got_sighup = False
        self._notifier.reloading()
        try:
            new = self._read()
            _check_logging(new)
            # The master refuses these changes too, so its workers keep their sockets.
            if new.worker_services != running.worker_services:
                raise ConfigError("a change of services or serve_routers needs a restart")
            if new.state_path != running.state_path:
                raise ConfigError("a change of state_path needs a restart")
        except ConfigError as error:
            reason = " ".join(str(error).split())
            LOG.error("Reload refused, so the old config stays: %s", reason)
            self._notifier.send("READY=1", f"STATUS=Running; last reload refused: {reason}")
            return False
        LOG.info("Reloading the config")
        return True

    def reexecute(self) -> NoReturn:
        """Reload by exec, which keeps the pid and is sure to end the old transport's threads."""
        for number in signal.SIGHUP, signal.SIGUSR2:
            signal.signal(number, signal.SIG_IGN)  # This outlasts the exec; a handler would not.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)


def _check_logging(settings: Settings) -> None:
    writer.check(settings.conf)
    senders.levels(settings.conf)
