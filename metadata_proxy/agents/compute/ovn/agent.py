"""The OVN worker: a tap server for metadata, with ports from the southbound database."""

import logging
import threading
from pathlib import Path

from metadata_proxy.agents.compute import readiness, tap_state
from metadata_proxy.agents.compute.ovn import probe_socket, takeover
from metadata_proxy.agents.compute.ovn.explainer import OvnExplainer
from metadata_proxy.agents.compute.ovn.localport_plugger import LocalportPlugger
from metadata_proxy.agents.compute.ovn.services import OvnServices
from metadata_proxy.agents.compute.ovn.settings import OvnSettings
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.compute.tap_pinner import TapDevices
from metadata_proxy.agents.compute.tap_server import TapServer
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.model.inventory import UnusableRecord
from metadata_proxy.sources.ovn.source import OvnSource
from metadata_proxy.sources.ovn.switch import SwitchState

LOG = logging.getLogger(__name__)

# If Open vSwitch's database does not answer for this long, the saved guests are served without it.
_FIRST_SYNC_SECONDS = 5


class OvnAgent:
    source_name, is_routed = "OVN", False

    def __init__(
        self, settings: Settings, own: OvnSettings, folder: Path | None, succession: Succession
    ) -> None:
        self._settings, self._succession, self._probe_path = (
            settings,
            succession,
            own.metadata.socket,
        )
        self._unusable: set[UnusableRecord] = set()
        server = self.server = TapServer(settings, OvnServices(), self, folder, succession)
        source = self.source = OvnSource(own.local_switch, own.southbound, server.threads)
        plugger = self._plugger = LocalportPlugger(server, source, succession.is_owner)
        self.explainer = OvnExplainer(server, source)
        self._has_synced = threading.Event()
        # Inherited rules already keep guests from the stock agent, even if they are in doubt.
        if not server.is_inherited or server.rules.applied == {}:
            server.may_redirect.clear()
        server.start(source, own.metadata, self._on_synced)
        server.threads.start("localports", plugger.run)
        server.threads.start("probe socket", lambda: probe_socket.keep_linked(self._probe_path))
        if not server.may_redirect.is_set():
            threading.Thread(None, self._take_over, "take-over", daemon=True).start()

    def _take_over(self) -> None:
        if self.server.store.has_inventory and not self._has_synced.wait(_FIRST_SYNC_SECONDS):
            self._has_synced.set()
        server, plugger = self.server, self._plugger
        takeover.take_over(server, plugger, self._has_synced, lambda: self._switch().bridge)

    def _switch(self) -> SwitchState:
        return self.source.switch or SwitchState()

    def drop_flow_bridge(self) -> str | None:
        if (switch := self._switch()).datapath is None:
            return None
        return switch.bridge if switch.datapath == "netdev" else ""

    def devices(self) -> TapDevices:
        """The source gives each port the instances that its interface names."""
        return TapDevices(switch_instances=lambda: None)

    def _on_synced(self) -> None:
        self._has_synced.set()
        self._plugger.changed.set()
        self.server.rules.devices_changed()
        unusable = {*self.server.table.inventory.unusable}
        for record in unusable - self._unusable:
            LOG.warning("No metadata, since %s", record)
        self._unusable = unusable

    def prepare_stop(self) -> None:
        # A worker that is stopped on its own gets a successor, which must not inherit the filter.
        if not self._succession.refuse_successors():
            return
        try:
            takeover.hold_back_connections(self._succession.sockets_of("http"))
        except OSError as error:  # The rules must be removed all the same.
            LOG.warning("Connections that begin during the stop may be reset: %s", error)

    def stop(self, final: bool) -> None:
        if self.server.stop(final):
            self._plugger.close()
            probe_socket.unlink(self._probe_path)

    def describe(self) -> dict[str, object]:
        """What the reporter needs. `chassis` is empty until Open vSwitch has been read."""
        switch = self._switch()
        return {"host": self._settings.host, "chassis": switch.chassis, "bridge": switch.bridge}

    def problems(self) -> dict[str, str]:
        source = self.source
        found = self.server.problems(source.local.problems, self._southbound_problems)
        return found | ({"sync": why} if (why := self._readiness_error()) else {})

    def _southbound_problems(self) -> dict[str, str]:
        return self.source.southbound.problems() if self.source.switch else {}

    def _readiness_error(self) -> str | None:
        if not self.server.store.has_inventory:
            waiting = "first sync: waiting for OVN's ports"
            return "; ".join(filter(None, [waiting, self.source.status().last_error]))
        return self.server.readiness_error(self._plugger.error or self._serves_nobody())

    def _serves_nobody(self) -> str | None:
        """Report a host whose guests all fail. One guest's fault is shown only by `guests`."""
        inventory, states = self.server.table.snapshot()
        ports = {t: p for t, p in tap_state.match(states, inventory).items() if p.admin_state_up}
        if ports and all(port.is_disputed() for port in ports.values()):
            return (
                "no guest is served: Open vSwitch and the southbound database disagree on every "
                "port's instance; check that ovn-northd runs, and see `metadata-proxy-ctl guests`"
            )
        if inventory.ports:
            return None
        if inventory.unusable:
            return f"no guest is served: {inventory.unusable[0]}"
        attached = {each.name for each in self._switch().interfaces}
        if taps := [tap for tap in readiness.unmatched(inventory, states) if tap.name in attached]:
            return (
                f"the southbound database has no port for any tap ({readiness.names(taps)}); "
                "check ovn_sb_connection, or delete the taps if they are left over"
            )
        return None

    def guests(self) -> list[GuestStatus]:
        listed = self.server.guests()
        inventory = self.server.table.inventory
        problems = {each.problem for each in listed}
        # A port without a tap has no device by which it would be listed.
        return listed + [
            GuestStatus("failing", each.id, network_id=each.network_id, problem=str(each))
            for each in inventory.unusable
            if str(each) not in problems
        ]
