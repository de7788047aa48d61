"""Tracks whether one of several Nova hosts can serve guests, by checking it in the background.

A failed check or a guest's request can mark the host as failing. Only a passed check marks it as
working, so no guest waits to find out whether the host has recovered.
"""

import logging
import threading
import time

from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.protocols.metadata.nova_check import NovaMisconfigured, NovaProbes
from metadata_proxy.protocols.metadata.nova_host import NovaHost
from metadata_proxy.runtime.upstream_health import Unavailable

LOG = logging.getLogger(__name__)

_CHECK_SECONDS = 5
# The gap between checks doubles while the host keeps failing, or keeps being suspected.
_FIRST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 1, 16
# How often a working host is asked for its versions when nothing has failed.
_IDLE_SECONDS = 60
_RECENTLY_SERVED_SECONDS = 20
# At most this many outages of one host are logged per period.
_LOGGED_OUTAGES, _LOG_PERIOD_SECONDS = 5, 600


class HostMonitor:
    """One host's state. `lock` guards the states of all hosts, and is held only briefly."""

    def __init__(self, host: NovaHost, probes: NovaProbes, lock: "threading.Lock") -> None:
        self.host, self._probes, self._lock = host, probes, lock
        self.works = False
        self.problem: str | None = None  # None while it works, and before its first check.
        self.is_misconfigured = False
        self.served_at = float("-inf")
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._suspects_secret = False
        self._logged_at: list[float] = []
        self._outage_is_logged = False

    def start(self) -> None:
        """Start the checks, unless they are running. Raises RuntimeError at the thread limit."""
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="nova-check", daemon=True)
                self._thread.start()

    def suspect(self, *, with_secret: bool) -> None:
        """Have the host checked soon. Checking the secret leaves lines in Nova's log."""
        self._suspects_secret |= with_secret
        self._wake.set()

    def failed(self, reason: str, *, misconfigured: bool = False) -> None:
        with self._lock:
            is_news = not self.problem or (misconfigured and not self.is_misconfigured)
            self.works, self.problem = False, reason
            self.is_misconfigured |= misconfigured
            # An outage that began while the log's limit was reached is logged later, if it lasts.
            if (is_news or not self._outage_is_logged) and self._may_log():
                self._outage_is_logged = True
                LOG.warning("Nova host %s is failing: %s", self.host.authority, reason)
        self._wake.set()

    def _passed(self) -> None:
        with self._lock:
            if self._outage_is_logged:
                LOG.info("Nova host %s works again", self.host.authority)
            self.works, self.problem = True, None
            self.is_misconfigured = self._outage_is_logged = False

    def _may_log(self) -> bool:
        now = time.monotonic()
        self._logged_at = [at for at in self._logged_at if now - at < _LOG_PERIOD_SECONDS]
        if len(self._logged_at) >= _LOGGED_OUTAGES:
            return False
        self._logged_at.append(now)
        return True

    def _run(self) -> None:
        gap = _FIRST_GAP_SECONDS
        while True:
            self._wake.clear()
            self.check()
            time.sleep(gap)
            gap = min(2 * gap, _LONGEST_GAP_SECONDS)
            if self.works and not self._wake.is_set():
                gap = _FIRST_GAP_SECONDS
                self._wake.wait(_IDLE_SECONDS)

    def check(self) -> None:
        """Ask the host whether it is Nova and, if in doubt, whether it accepts the secret."""
        with_secret, self._suspects_secret = self._suspects_secret or not self.works, False
        try:
            nova_check.check_api(self._probes, _CHECK_SECONDS)
            if with_secret:
                self._check_secret()
        except Unavailable as error:
            reason = error.reason.removeprefix(f"{self.host.authority}: ")
            self.failed(reason, misconfigured=isinstance(error, NovaMisconfigured))
        else:
            if with_secret:
                self._passed()

    def _check_secret(self) -> None:
        try:
            nova_check.check_secret(self._probes, _CHECK_SECONDS)
        except NovaMisconfigured:
            raise
        except Unavailable:
            # Nova may fail only for the made-up instance, which is in no cell. But a host that
            # ignores signatures could fail in the same way, and must get no guest's request.
            if not nova_check.refuses_forgery(self._probes, _CHECK_SECONDS):
                raise
            self.is_misconfigured = False
            if time.monotonic() - self.served_at > _RECENTLY_SERVED_SECONDS:
                raise
