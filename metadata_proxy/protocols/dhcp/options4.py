"""Render the DHCPv4 options of one address ahead of time, and select a request's share. No I/O."""

import functools
import socket
from collections.abc import Collection
from itertools import repeat

from metadata_proxy.model.dns_names import DnsName
from metadata_proxy.protocols.dhcp import lease_times, packet4, policy, static_routes, values
from metadata_proxy.protocols.dhcp.dhcp_guest import DhcpGuest, Offer4
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.protocols.dhcp.lease_times import REBINDING, RENEWAL
from metadata_proxy.protocols.dhcp.packet4 import NO_ADDRESS, Dhcp4Request
from metadata_proxy.protocols.dhcp.server_addresses import ServerChoice

_NETMASK, _HOSTNAME, _DOMAIN, _MTU, _BROADCAST = 1, 12, 15, 26, 28
_SERVER_NAME, _BOOT_FILE, _FQDN, _NEXT_SERVER = 66, 67, 81, 255
_ROUTES = (policy.ROUTES, policy.WINDOWS_ROUTES)
# For these, an option without a value means that none is sent.
_WITHHELD_IF_EMPTY = (_NETMASK, policy.ROUTER, policy.RESOLVERS, _HOSTNAME, _DOMAIN, _BROADCAST)
# A BOOTP reply has room for few options, so these come first.
_FOR_BOOTP = bytes([_NETMASK, policy.ROUTER, policy.RESOLVERS, _HOSTNAME, _DOMAIN, _BROADCAST])
# The size of a reply without its routes, and the space for routes that every reply has.
_BYTES_WITHOUT_ROUTES, _MIN_ROUTE_BYTES = 400, 255
_MAX_SHORT_BYTES = 64
_NOTHING = repeat(b"")

# Most options are the same for all ports of a subnet, which then share one copy of the bytes.
_shared_option = functools.lru_cache(1024)(packet4.option)


class RenderedOptions:
    """Everything that replies say about one of a guest's addresses, in wire format.

    The options depend on which `server` addresses the reply names, and on the request's `tags`.
    """

    __slots__ = (
        "_boot_file",
        "_default_lease",
        "_forced",
        "_has_default_hostname",
        "_hostname",
        "_long",
        "_server_name",
        "_settings",
        "_short",
        "_timers",
        "_unasked",
        "next_server",
        "server",
        "server_id",
    )

    def __init__(
        self,
        guest: DhcpGuest,
        subnet_id: str,
        name: DnsName,
        server: ServerChoice,
        tags: Collection[str],
    ) -> None:
        self.server, self.server_id = server, socket.inet_aton(server.server_id)
        self._settings = guest.dhcp_settings
        self._hostname = name.fqdn.partition(".")[0].lower().encode()
        offer, cidr = guest.offer4(subnet_id, name.address, server), guest.subnets[subnet_id].cidr
        selected = guest.select(4, offer.options, tags)
        given = {code: _data(each, self.server_id) for code, each in selected.items()}
        renewal, rebinding = (int.from_bytes(given.pop(c, b"")) for c in (RENEWAL, REBINDING))
        self._timers = renewal, rebinding
        self._default_lease = lease_times.lease_options(self._settings, renewal, rebinding)
        self.next_server = given.pop(_NEXT_SERVER, self.server_id)[:4]
        self._has_default_hostname = _HOSTNAME not in given

        always = {_NETMASK: cidr.netmask.packed, _BROADCAST: cidr.broadcast_address.packed}
        if guest.network.mtu:
            always[_MTU] = min(guest.network.mtu, 2**16 - 1).to_bytes(2)
        domain = self._settings.domain.removesuffix(".").encode()
        known = always | {_DOMAIN: domain, _HOSTNAME: self._hostname} | given
        for code in known.keys() & _ROUTES:
            known[code] = _with_required_routes(known[code], offer, known.get(policy.ROUTER, b""))
        self._server_name = known.get(_SERVER_NAME, b"")
        self._boot_file = known.get(_BOOT_FILE, b"")
        # The codes that every client gets, and those for a client that lists none.
        self._forced = bytes(code for code in always if code not in given)
        self._unasked = bytes(code for code in known if code not in (_SERVER_NAME, _BOOT_FILE))
        # Short options are complete. Long ones are only values, as routes may have to be trimmed.
        self._short: dict[int, bytes] = {}
        self._long: dict[int, bytes] = {}
        for code, value in known.items():
            # Some boot ROMs expect these strings to end in a zero byte.
            sent = value + b"\0" if code in (_SERVER_NAME, _BOOT_FILE) else value
            if len(value) > _MAX_SHORT_BYTES and code != _NETMASK:
                self._long[code] = sent
            elif value or code not in _WITHHELD_IF_EMPTY:
                self._short[code] = _shared_option(code, sent)

    def lease(self, request: Dhcp4Request) -> bytes:
        """Return the lease time and the timers. A client may ask for a shorter lease."""
        if len(asked := request.options.get(packet4.LEASE_TIME, b"")) == 4:
            return lease_times.lease_options(self._settings, *self._timers, int.from_bytes(asked))
        return self._default_lease

    def select(
        self, request: Dhcp4Request, max_bytes: int, is_offer: bool
    ) -> tuple[bytes, bytes, bytes]:
        """Return the options for this request, and the reply's server name and boot file fields.

        The options keep the client's order, with two exceptions. The netmask comes before the
        router (RFC 2132), and long options come last, so that they cannot displace short ones.
        """
        asked = request.options
        first, wanted = self._forced, asked.get(packet4.WANTED, self._unasked)
        if request.kind == packet4.BOOTP:  # Its boot file fits only in the header.
            first, wanted = _FOR_BOOTP, self._unasked
        codes = b"\1" + first + wanted if _NETMASK in wanted else first + wanted
        unsent = self._short.copy()  # Taking each option out sends it once, however often listed.
        # A client that has sent another hostname may reject an offer that renames it.
        own_name = asked.get(_HOSTNAME) if is_offer and _FQDN not in asked else None
        if own_name and self._has_default_hostname and self._is_another_name(own_name):
            unsent.pop(_HOSTNAME, None)
        options = b"".join(map(unsent.pop, codes, _NOTHING))
        if self._long:
            options += self._long_options(codes, max_bytes)
        if _FQDN in asked and len(asked[_FQDN]) >= 3:
            options += self._fqdn(asked[_FQDN][0])
        return (
            options,
            b"" if not self._server_name or _SERVER_NAME in codes else self._server_name,
            b"" if not self._boot_file or _BOOT_FILE in codes else self._boot_file,
        )

    def _is_another_name(self, name: bytes) -> bool:
        return name.rstrip(b"\0").lower() not in (b"", self._hostname)

    def _long_options(self, codes: bytes, max_bytes: int) -> bytes:
        room = max(max_bytes - _BYTES_WITHOUT_ROUTES, _MIN_ROUTE_BYTES)
        listed = {code: self._long[code] for code in codes if code in self._long}
        return b"".join(
            packet4.option(code, static_routes.last(value, room) if code in _ROUTES else value)
            for code, value in listed.items()
        )

    def _fqdn(self, flags: int) -> bytes:
        """Build the FQDN option (RFC 4702). The flags say that the server does the DNS updates."""
        domain, in_labels = self._settings.domain.removesuffix("."), flags & 4
        name = ".".join(filter(None, (self._hostname.decode(), domain)))
        text = values.domain_bytes(name)[: None if domain else -1] if in_labels else name.encode()
        return packet4.option(_FQDN, bytes([in_labels | (1 if flags & 1 else 3), 255, 255]) + text)


def _data(option: DhcpOption, server_id: bytes) -> bytes:
    data = option.value.data
    if not option.value.addresses:
        return data
    parts = (data[at : at + 4] for at in range(0, len(data), 4))
    return b"".join(server_id if part == NO_ADDRESS else part for part in parts)


def _with_required_routes(given: bytes, offer: Offer4, routers: bytes) -> bytes:
    """Add the routes to the server, which a port's own routes option would otherwise replace."""
    if not given and offer.required_routes and routers:
        # RFC 3442: once there are routes, the client ignores the router option.
        given = static_routes.default_route(routers[:4])
    return static_routes.merge(given, offer.required_routes)
