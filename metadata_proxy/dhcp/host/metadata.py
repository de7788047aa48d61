"""The link-local metadata addresses. The tap says who is asking, so no request needs Neutron."""

import dataclasses
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from metadata_proxy.dhcp.host import guests
from metadata_proxy.dhcp.host.roster import Roster
from metadata_proxy.metadata import asker, identity
from metadata_proxy.metadata.app import App
from metadata_proxy.metadata.asker import Asker, Unknown
from metadata_proxy.metadata.identity import Identity
from metadata_proxy.metadata.nova import Nova
from metadata_proxy.metadata.service import guests_door
from metadata_proxy.metadata.settings import MetadataSettings
from metadata_proxy.peers import Unavailable
from metadata_proxy.privileged import capture
from metadata_proxy.web.parsing import Request
from metadata_proxy.web.server import Door

_PEER = "x-peer"


class ByTap:
    """`want_lookup` asks for a sync, which is what confirms a new tap."""

    def __init__(self, roster: Roster, want_lookup: Callable[[], None]) -> None:
        self._roster, self._want_lookup = roster, want_lookup

    def stamp(self, request: Request, peer: str) -> Request:
        """Replace all the guest's headers with ours."""
        headers = {_PEER: peer}
        if seat := self._roster.seat_at(peer):
            port, slot = seat.desk.guest.port, capture.slot_of(peer)
            used = (address for address, each in seat.diversion.addresses if each == slot)
            first = port.fixed_ips[0].address if port.fixed_ips else "::"
            headers |= {asker.NETWORK: port.network_id, asker.FORWARDED: next(used, first)}
        return Request(request.method, request.target, headers, request.body)

    def parse(self, headers: Mapping[str, str]) -> Asker:
        network, address = headers.get(asker.NETWORK, ""), headers.get(asker.FORWARDED, "")
        return Asker("network", network, address, mark=headers[_PEER], by_mac=False)

    def identify(self, asker: Asker, request_id: str, deadline: float) -> Identity:
        while time.monotonic() < deadline:
            claims = self._roster.claims
            if not (seat := self._roster.seat_at(asker.mark)):
                break
            if claim := claims.get(seat.tap):
                port = seat.desk.guest.port
                if claim != guests.claim_of(port):
                    raise Unknown(f"port {port.id} has gone to another instance since its tap came")
                identity.check_ids(port.id, claim.instance_id, claim.project_id)
                return Identity(
                    claim.instance_id, claim.project_id, port.id, port.network_id, "tap"
                )
            self._want_lookup()
            time.sleep(0.05)
        raise Unavailable("neutron", "no lookup has confirmed this tap yet")


def doors(listeners: Sequence[socket.socket], by_tap: ByTap, own: MetadataSettings) -> list[Door]:
    app = App(by_tap.identify, Nova(own.nova), by_tap.parse)
    return [
        dataclasses.replace(guests_door(each, app, own), stamp=by_tap.stamp) for each in listeners
    ]
