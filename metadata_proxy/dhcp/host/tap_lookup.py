"""From a guest's connection to its instance, by the tap that the connection came through."""

import time
from collections.abc import Callable

from metadata_proxy.dhcp.host.claims import claim_of
from metadata_proxy.dhcp.host.roster import Roster
from metadata_proxy.metadata import identity
from metadata_proxy.metadata.asker import Asker, Unknown
from metadata_proxy.metadata.identity import Identity
from metadata_proxy.peers import Unavailable


class TapLookup:
    """`want_lookup` asks for a sync, which is what confirms a new tap."""

    def __init__(self, roster: Roster, want_lookup: Callable[[], None]) -> None:
        self._roster, self._want_lookup = roster, want_lookup

    def identify(self, asker: Asker, request_id: str, deadline: float) -> Identity:
        while time.monotonic() < deadline:
            claims = self._roster.claims
            if not (seat := self._roster.seat_at(asker.mark)):
                break
            if claim := claims.get(seat.tap):
                port = seat.desk.guest.port
                if claim != claim_of(port):
                    raise Unknown(f"port {port.id} has gone to another instance since its tap came")
                identity.check_ids(port.id, claim.instance_id, claim.project_id)
                return Identity(
                    claim.instance_id, claim.project_id, port.id, port.network_id, "tap"
                )
            self._want_lookup()
            time.sleep(0.05)
        raise Unavailable("neutron", "no lookup has confirmed this tap yet")
