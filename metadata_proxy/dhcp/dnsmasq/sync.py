"""Fetch all our networks: at the start, and whenever casts may have been missed."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from metadata_proxy import metrics, pacing
from metadata_proxy.dhcp.dnsmasq.calls import Calls
from metadata_proxy.dhcp.dnsmasq.settings import DnsmasqSettings
from metadata_proxy.dhcp.dnsmasq.state import State
from metadata_proxy.peers import Unavailable

LOG = logging.getLogger(__name__)

HELD = (
    "Neutron lists none of the {count} networks found on disk, so host = {host} may be wrong; "
    "they keep serving. Correct it, or run `metadata-proxy-ctl resync --confirm-removal`"
)

_LONGEST_RETRY = 120
_SPACING_SECONDS = 1
_FAILURES_UNTIL_UNREADY = 3


class Sync:
    """`registered` says if Neutron has accepted a heartbeat; until then it may list nothing."""

    def __init__(
        self,
        state: State,
        calls: Calls,
        own: DnsmasqSettings,
        host: str,
        wanted: threading.Event,
        registered: Callable[[], bool],
        synced: Callable[[Sequence[str]], None],
    ) -> None:
        self._state, self._calls, self._own, self._host = state, calls, own, host
        self._wanted, self._registered, self._synced = wanted, registered, synced
        self._again_once_registered = False
        self.held = False
        self.problem: str | None = None  # Why syncs keep failing, if they do.

    def reported(self, reply: str) -> None:
        if reply != "alive" or self._again_once_registered:
            self._wanted.set()

    def run(self, listening: threading.Event) -> None:
        listening.wait()
        self._wanted.set()
        failures = 0
        while self._wanted.wait():
            self._wanted.clear()
            own = self._own
            try:
                self._once(
                    pacing.call_timeout(failures, own.call_seconds, own.longest_call_seconds)
                )
            except Unavailable as error:
                metrics.SYNCS.add("failed")
                if not failures:
                    LOG.warning("The sync failed, so nothing changes until one succeeds: %s", error)
                failures += 1
                if failures >= _FAILURES_UNTIL_UNREADY:
                    self.problem = f"syncs keep failing: {error}"
                # A reconnect or an operator ends the wait.
                self._wanted.wait(pacing.back_off(failures, own.retry_seconds, _LONGEST_RETRY))
                self._wanted.set()
            else:
                metrics.SYNCS.add("done")
                failures, self.problem = 0, None
            time.sleep(_SPACING_SECONDS)

    def _once(self, seconds: float) -> None:
        began, registered = self._state.begin(), self._registered()
        snapshots, unusable = self._calls.active_networks(seconds)
        self._synced(listed := [*(snapshot.network.id for snapshot in snapshots), *unusable])
        self._again_once_registered = self._state.synced(
            snapshots, began, may_remove=registered, unusable=unusable
        )
        if self._again_once_registered and self._registered():
            self._wanted.set()
        unclaimed = self._state.unclaimed()
        self.held = registered and bool(unclaimed)
        LOG.info("Synced: Neutron lists %d networks", len(listed))
        if self.held:
            LOG.error("%s", HELD.format(count=len(unclaimed), host=self._host))
