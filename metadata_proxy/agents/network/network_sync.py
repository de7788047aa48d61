"""The full sync: fetch all this agent's networks at start, and when casts may have been lost."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from metadata_proxy.agents.network import host_record, network_plan
from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.agents.network.host_record import HostRecord, HostVerdict
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import backoff, disk
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import Rejected
from metadata_proxy.sources.neutron.dhcp_plugin_api import DhcpPluginApi

LOG = logging.getLogger(__name__)

HELD = (
    "Neutron lists none of the {count} networks found on disk, so host = {host} may be wrong; "
    "they keep serving. Correct it, or run `metadata-proxy-ctl resync --confirm-removal`"
)

_LONGEST_RETRY = 120
_SPACING_SECONDS = 1
# Neutron sends no cast when it takes a network from an agent that it thinks is dead.
_HELD_SECONDS = 60
_FAILURES_UNTIL_UNREADY = 3


class NetworkSync:
    """Runs a sync whenever `wanted` is set.

    `registered` returns whether Neutron has accepted a heartbeat; before that, its list may be
    wrongly empty. `held` is true while unlisted networks on disk are kept because `host` may be
    wrong.
    """

    def __init__(
        self,
        state: DesiredState,
        plugin_api: DhcpPluginApi,
        settings: DnsmasqSettings,
        host: str,
        record: HostRecord,
        wanted: threading.Event,
        registered: Callable[[], bool],
        synced: Callable[[Sequence[str]], None],
    ) -> None:
        self._state, self._plugin_api = state, plugin_api
        self._settings, self._host = settings, host
        self._wanted, self._registered, self._synced = wanted, registered, synced
        self._again_once_registered = False
        self.held = False
        self._record = record
        if record.confirmed == host:
            state.confirm_removal()
        self.problem: str | None = None  # Why syncs keep failing, if they do.

    def reported(self, reply: str) -> None:
        self._record.reported(reply)
        if reply != "alive" or self._again_once_registered:
            self._wanted.set()

    def run(self, listening: threading.Event) -> None:
        listening.wait()
        self._wanted.set()
        failures = 0
        while True:
            self._wanted.wait(_HELD_SECONDS if self.held else None)
            self._wanted.clear()
            self._record.save()
            settings = self._settings
            try:
                self._sync_once(
                    backoff.call_timeout(
                        failures, settings.call_seconds, settings.longest_call_seconds
                    )
                )
            except Unavailable as error:
                metrics.SYNCS.add("failed")
                if not failures:
                    LOG.warning("The sync failed, so nothing changes until one succeeds: %s", error)
                failures += 1
                if failures >= _FAILURES_UNTIL_UNREADY:
                    self.problem = f"syncs keep failing: {error}"
                # A reconnect to the broker, or `resync`, ends the wait early.
                self._wanted.wait(
                    backoff.back_off(failures, settings.retry_seconds, _LONGEST_RETRY)
                )
                self._wanted.set()
            else:
                metrics.SYNCS.add("done")
                metrics.LAST_SYNC.set(time.monotonic())
                failures, self.problem = 0, None
            time.sleep(_SPACING_SECONDS)

    def _sync_once(self, seconds: float) -> None:
        started = time.monotonic()
        began, registered = self._state.next_tick(), self._registered()
        snapshots, unusable = self._plugin_api.active_networks(seconds)
        self._synced(listed := [*(snapshot.network.id for snapshot in snapshots), *unusable])
        self._again_once_registered = self._state.synced(
            snapshots, began, may_remove=registered, unusable=unusable
        )
        if self._again_once_registered and self._registered():
            self._wanted.set()
        if registered and not self._record.confirmed:
            self._ask_about_unlisted()
        if not (found_on_disk := self._state.found_on_disk()):
            self._record.confirm()
        self._record.save()
        self.held = registered and bool(found_on_disk)
        ports, took = sum(len(each.ports) for each in snapshots), time.monotonic() - started
        LOG.info(
            "Synced: Neutron lists %d networks and %d ports, after %.1f s", len(listed), ports, took
        )
        if self.held:
            LOG.error("%s", HELD.format(count=len(found_on_disk), host=self._host))

    def _ask_about_unlisted(self) -> None:
        """With no saved host name, use the DHCP ports to find which networks have left."""
        unlisted = self._state.found_on_disk()
        for network_id in unlisted:
            verdict = self._check_dhcp_ports(network_id)
            if verdict is HostVerdict.HOST_IS_RIGHT:
                self._state.confirm_removal()
                for each in unlisted:
                    self._state.abandon(each)
                return
            if verdict is HostVerdict.NETWORK_HAS_LEFT:
                self._state.abandon(network_id)

    def _check_dhcp_ports(self, network_id: str) -> HostVerdict:
        numbers = self._state.segments_on_disk(network_id)
        folders = [
            network_plan.folder(self._settings.folder, network_id, number) for number in numbers
        ]
        try:
            devices = [disk.read(folder / "interface").strip() for folder in folders]
            ports = self._plugin_api.dhcp_ports(network_id)
        except (OSError, Rejected) as error:
            LOG.warning("Network %s: cannot tell whether it has left: %s", network_id, error)
            return HostVerdict.UNKNOWN
        return host_record.judge(
            network_id, devices, ports, self._host, is_established=self._record.is_established()
        )
