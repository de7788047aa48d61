"""The link-local metadata addresses. The tap says who is asking, so no request needs Neutron."""

import socket
from collections.abc import Callable, Mapping, Sequence

from metadata_proxy.agents.compute.guest_entry import Seat
from metadata_proxy.http.fair_queue import Lane
from metadata_proxy.http.limits import UNKNOWN
from metadata_proxy.http.parsing import Request
from metadata_proxy.http.server import Direct, Door
from metadata_proxy.model.identity import Asker
from metadata_proxy.protocols.metadata import proxy_headers
from metadata_proxy.protocols.metadata.app import App, Identify
from metadata_proxy.protocols.metadata.listener import guests_door
from metadata_proxy.protocols.metadata.nova import Nova
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.protocols.metadata.settings import MetadataSettings

_PEER = "x-peer"
# As long as the stock agents' haproxy waits for a request's head.
_HEAD_SECONDS = 30


def _parse(headers: Mapping[str, str]) -> Asker:
    network, address = (
        headers.get(proxy_headers.NETWORK, ""),
        headers.get(proxy_headers.FORWARDED, ""),
    )
    return Asker("network", network, address, mark=headers[_PEER], by_mac=False)


def doors(
    listeners: Sequence[socket.socket],
    seat_at: Callable[[str], Seat | None],
    identify: Identify,
    own: MetadataSettings,
) -> tuple[list[Door], NovaReadiness]:
    """All listeners share one door, so that a guest's limits hold across its addresses."""

    def lane(peer: str) -> Lane:
        if not (seat := seat_at(peer)):
            return UNKNOWN
        return Lane(seat.desk.guest.port.network_id, seat.desk.guest.port.id)

    def stamp(request: Request, peer: str) -> Request:
        """Replace all the guest's headers with ours."""
        headers = {_PEER: peer}
        if seat := seat_at(peer):
            network_id = seat.desk.guest.port.network_id
            headers |= {
                proxy_headers.NETWORK: network_id,
                proxy_headers.FORWARDED: seat.address_at(peer),
            }
        return Request(request.method, request.target, headers, request.body)

    readiness = NovaReadiness(nova := Nova(own.nova))
    app = App(identify, nova, readiness.saw, _parse)
    return [guests_door(listeners, app, own, Direct(lane, stamp, _HEAD_SECONDS))], readiness
