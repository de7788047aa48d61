"""The DHCP worker in host mode: its parts, its threads, and what it says of itself."""

import functools
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from metadata_proxy.agents.compute import metadata_listener, readiness, rule_sync, taps
from metadata_proxy.agents.compute.guest_table import Roster
from metadata_proxy.agents.compute.packet_loop import Responder
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.state_file import Store
from metadata_proxy.agents.compute.state_saver import Saver
from metadata_proxy.agents.compute.tap_lookup import TapLookup
from metadata_proxy.agents.compute.tap_pinner import Devices, Pinner
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import Door
from metadata_proxy.monitoring import metrics
from metadata_proxy.privileged import nft_rules, system
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dns.resolver import Resolver
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.runtime.thread_group import Crew
from metadata_proxy.sources.neutron.client import Client
from metadata_proxy.sources.neutron.source import Follower

LOG = logging.getLogger(__name__)


def description(roster: Roster) -> dict[str, object]:
    """With no topic and its own agent type, Neutron lists it but schedules nothing on it."""
    networks = roster.inventory.networks.values()
    counts = {
        "networks": len(networks),
        "subnets": sum(len(network.subnets) for network in networks),
        "ports": len(roster.seats),
    }
    return {"topic": "N/A", "configurations": counts}


class HostAgent:
    """`local` holds the metadata service's settings, if guests get metadata from this worker."""

    def __init__(
        self,
        settings: Settings,
        own: HostSettings,
        local: MetadataSettings | None,
        client: Client,
        folder: Path | None,
    ) -> None:
        self._settings, self._crew = settings, Crew()
        store, devices = Store(folder, settings.host, taps.epoch()), Devices()
        self._taps, self._is_synced = taps.Taps(), False
        self._diverter = rule_sync.Diverter(self._diversions, own)
        roster = self._roster = Roster(own, self._changed, local_metadata=bool(local))
        self._saver = Saver(lambda: store.save(*roster.snapshot()))
        self._pinner = Pinner(roster, devices)
        present = self._taps.present()
        saved, states = store.load(devices.pins(present))
        self._has_saved = saved is not None
        roster.restore(present, saved or roster.inventory, states)
        self._pinner.update()
        follower = self._follower = Follower(
            client, settings.host, own, roster, self._fetched, local_metadata=bool(local)
        )
        self._skipped: set[tuple[str, str]] = set()
        self._unmatched: set[taps.Tap] = set()
        if not self._has_saved:
            follower.sync.now()

        sockets = rule_sync.open_gate()
        datagrams, streams, listeners = (
            [each for name, each in sockets.items() if name.startswith(kind)]
            for kind in ("dns-udp", "dns-tcp", "http")
        )
        self._responder = Responder(sockets["frames"], roster, follower.news_is_due)
        resolver = self._resolver = Resolver(
            roster.guest_at, lambda: roster.inventory, follower.names, own.dns
        )
        identify = TapLookup(roster, devices, follower.sync.for_guest).identify
        self.doors: list[Door] = []
        self._nova: NovaReadiness | None = None
        if local:
            self.doors, self._nova = metadata_listener.doors(
                listeners, roster.seat_at, identify, local
            )
        self._crew.start("responder", self._respond)
        self._diverter.start(self._crew)
        self._crew.start("resolver", functools.partial(resolver.run, datagrams, streams))
        self._crew.start("taps", self._follow_taps)
        self._crew.start("pins", self._pinner.run)
        self._crew.start("saver", self._saver.run)
        follower.start(self._crew)

    def _respond(self) -> None:
        try:
            self._responder.run()
        except OSError:
            if not self._diverter.closed:  # Closing deletes the device that it reads.
                raise

    def _diversions(self) -> dict[int, nft_rules.Diversion]:
        return {seat.diversion.slot: seat.diversion for seat in self._roster.seats.values()}

    def _changed(self) -> None:
        self._diverter.changed.set()
        roster = self._roster
        metrics.GUESTS.set(len(roster.seats))
        metrics.UNMATCHED.set(len(readiness.unmatched(roster.inventory, roster.states)))
        metrics.UNUSABLE.set(len(roster.inventory.unusable) + len(roster.unserved))
        if self._is_synced:  # Until then the file knows at least as much as we do.
            self._saver.request()

    def _fetched(self) -> None:
        self._has_saved = self._is_synced = True
        self._pinner.changed.set()
        self._saver.request()
        unmatched = set(readiness.unmatched(*self._roster.snapshot()))
        if new := unmatched - self._unmatched:
            host, names = self._settings.host, readiness.names(new)
            LOG.warning("Neutron lists no usable port on host %s for %s", host, names)
        self._unmatched = unmatched
        present = [seat.desk.guest for seat in self._roster.seats.values()]
        skipped = {(g.port.id, reason) for g in present for reason in g.offer.extras.skipped}
        for port_id, reason in skipped - self._skipped:
            LOG.warning("Port %s: skipped the option %s", port_id, reason)
        self._skipped = skipped

    def _follow_taps(self) -> None:
        while True:
            self._taps.wait()
            time.sleep(0.005)  # Making a device takes several events.
            self._follower.taps_changed(self._taps.present())
            # A tap's joining the switch shows only as a change of its flags.
            self._pinner.changed.set()
            self._diverter.devices_changed()

    def stop(self, for_good: bool) -> None:
        """In a reload the rules stay, and drop what they capture, until the next worker's come."""
        if for_good:
            self._diverter.close()
        self._saver.finish()
        self._follower.hints.pushes.close()

    def describe(self) -> dict[str, object]:
        return description(self._roster)

    def reported(self, reply: str) -> None:
        self._follower.reported(reply)

    def unreadiness(self) -> str | None:
        sync, roster = self._follower.sync, self._roster
        if not self._has_saved:
            return "first sync: waiting for Neutron's list" + f"; {sync.error}" * bool(sync.error)
        if self._diverter.applied is None:
            return self._diverter.error or "diverting guests' frames"
        return (
            self._diverter.error
            or sync.problem()
            or readiness.serves_nobody(self._settings.host, *roster.snapshot(), roster.unserved)
            or self._pinner.error
            or None
        )

    def problems(self) -> dict[str, str]:
        """What else keeps all guests from being served, by part."""
        checks = [self._diverter.problems, self._resolver.problems]
        checks += [self._nova.problems] if self._nova else []
        # In turn, their waits could outlast the probe's deadline.
        with ThreadPoolExecutor(len(checks), "problems") as pool:
            results = [pool.submit(check) for check in checks]
        return {part: why for each in results for part, why in each.result().items()}

    def trouble(self) -> str | None:
        if time.monotonic() - self._responder.turned_at > self._settings.child_timeout:
            return "its responder is stuck"
        if self._diverter.is_stuck():
            return "its privileged helper does not answer"
        if not system.has_device(nft_rules.STACK):
            return f"its device {nft_rules.STACK} has been deleted"
        if self._roster.builder.last_slot > nft_rules.MAX_SLOT // 8 * 7:
            return "its private addresses are running out"
        return self._crew.trouble()

    def networks(self) -> list[dict[str, object]]:
        error = self._diverter.error or self._follower.sync.error
        applied = self._diverter.applied or {}
        unusable = readiness.network_errors(*self._roster.snapshot(), self._roster.unserved)
        found: dict[str, list[bool]] = {network_id: [] for network_id in unusable}
        for seat in self._roster.seats.values():
            in_place = applied.get(seat.diversion.slot) == seat.diversion
            found.setdefault(seat.desk.guest.network.id, []).append(in_place)
            if refusal := self._diverter.refused.get(seat.diversion.slot):
                unusable[seat.desk.guest.network.id] = f"{seat.tap.name}: {refusal}"

        def state(network_id: str) -> str:
            if network_id in unusable:
                return "failing"
            return "served" if all(found[network_id]) else "failing" if error else "pending"

        return [
            {
                "id": network_id,
                "state": state(network_id),
                "ports": len(ports),
                "pids": [],
                "error": unusable.get(network_id, error),
            }
            for network_id, ports in sorted(found.items())
        ]

    def offer(self, port_id: str) -> dict[str, object] | None:
        for guest in (seat.desk.guest for seat in self._roster.seats.values()):
            if guest.port.id == port_id:
                return policy.describe(guest.port, guest.offer, guest.network, guest.options)
        return None

    def resync(self, *, confirm_removal: bool) -> None:
        self._follower.sync.now()
