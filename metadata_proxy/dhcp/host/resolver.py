"""DNS for guests: the names of their own network, and the rest forwarded if that is allowed."""

import asyncio
import contextlib
import ipaddress
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import dns.asyncbackend
import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.opcode
import dns.rcode
import dns.rdata
import dns.rdataclass
import dns.reversename
import dns.rrset
from dns.message import Message
from dns.rdatatype import AAAA, ANY, PTR, A

from metadata_proxy import metrics
from metadata_proxy.dhcp.host import names as zones
from metadata_proxy.dhcp.host.forwarding import MAX_QUERY_BYTES, Forwarders
from metadata_proxy.dhcp.host.guests import Guest
from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.host.names import Names, Zone
from metadata_proxy.dhcp.host.settings import DnsSettings
from metadata_proxy.peers import Unavailable

OPEN_PER_GUEST = 64
OPEN_IN_ALL = 4096
TCP_IDLE_SECONDS = 10

_NAMES_SECONDS = 2


def preload() -> None:
    """dnspython imports these on first use, when the worker may no longer be able to read them."""
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")


def subject(name: dns.name.Name, guest: Guest) -> str | None:
    """The name or address to look for among the network's own, if it could be one of those."""
    with contextlib.suppress(dns.exception.DNSException, ValueError):
        address = ipaddress.ip_address(dns.reversename.to_address(name.canonicalize()))
        return str(address) if any(address in s.cidr for s in guest.network.subnets) else None
    text = name.to_text().lower()
    domains = {zones.absolute(own.fqdn).partition(".")[2] for own in guest.offer.names}
    domains.add(zones.absolute(guest.rules.domain))
    is_local = len(name) == 2 or any(text.endswith(f".{domain}") for domain in domains if domain)
    return text if is_local else None


def from_zone(query: Message, key: str, zone: Zone) -> Message | None:
    question = query.question[0]
    if key in zone.names:
        records = {PTR: [zone.names[key]]}
    elif held := zone.addresses.get(key):
        records = {A: [a for a in held if ":" not in a], AAAA: [a for a in held if ":" in a]}
    else:
        return None
    reply = _reply(query, dns.rcode.NOERROR)
    reply.flags |= dns.flags.AA
    for kind, texts in records.items():
        if texts and question.rdtype in (kind, ANY):
            reply.answer.append(dns.rrset.from_text_list(question.name, 0, "IN", kind, texts))
    return reply


def _reply(query: Message, code: dns.rcode.Rcode) -> Message:
    reply = dns.message.make_response(query, recursion_available=True, our_payload=MAX_QUERY_BYTES)
    reply.set_rcode(code)
    # Without these, a validating guest takes us to know no DNSSEC (RFC 3225 and 4035).
    reply.flags |= query.flags & dns.flags.CD
    if query.ednsflags & dns.flags.DO:
        reply.want_dnssec()
    return reply


def _relayed(query: Message, got: Message) -> Message:
    reply = _reply(query, dns.rcode.from_flags(got.flags, 0))
    reply.flags |= got.flags & (dns.flags.TC | dns.flags.AD)
    reply.answer, reply.authority, reply.additional = got.answer, got.authority, got.additional
    return reply


class Resolver:
    """`guest_at` finds the guest by the private address that its tap's rule has given it."""

    def __init__(
        self,
        guest_at: Callable[[str], Guest | None],
        inventory: Callable[[], Inventory],
        names: Names,
        settings: DnsSettings,
    ) -> None:
        self._guest_at, self._inventory, self._names = guest_at, inventory, names
        self._forwarders = Forwarders(settings.forwarders)
        self._open: Counter[str | None] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, datagrams: Sequence[socket.socket], streams: Sequence[socket.socket]) -> None:
        async def serve() -> None:
            servers = [await asyncio.start_server(self._converse, sock=each) for each in streams]
            await asyncio.gather(
                *(server.serve_forever() for server in servers), *map(self._receive, datagrams)
            )

        asyncio.run(serve())

    @contextlib.contextmanager
    def _room_for(self, guest: Guest) -> Iterator[bool]:
        self._open.update((None, guest.port.id))
        try:
            yield self._open[None] <= OPEN_IN_ALL and self._open[guest.port.id] <= OPEN_PER_GUEST
        finally:
            self._open.subtract((None, guest.port.id))
            if not self._open[guest.port.id]:
                del self._open[guest.port.id]

    async def _receive(self, listener: socket.socket) -> None:
        async def respond(data: bytes, peer: tuple[str, int]) -> None:
            if reply := await self._answer(data, peer[0], over_tcp=False):
                with contextlib.suppress(OSError):
                    listener.sendto(reply, peer)

        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            task = loop.create_task(respond(*await loop.sock_recvfrom(listener, MAX_QUERY_BYTES)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = (writer.get_extra_info("peername") or [""])[0]
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            if not (guest := peer and self._guest_at(peer)):
                return
            with self._room_for(guest) as has_room:
                while has_room:
                    async with asyncio.timeout(TCP_IDLE_SECONDS):
                        if (size := int.from_bytes(await reader.readexactly(2))) > MAX_QUERY_BYTES:
                            return
                        data = await reader.readexactly(size)
                        if not (reply := await self._answer(data, peer, over_tcp=True)):
                            return
                        writer.write(len(reply).to_bytes(2) + reply)
                        await writer.drain()
                    # One connection must not be a way round the kernel's limit on queries.
                    await asyncio.sleep(0.005)

    async def _answer(self, data: bytes, peer: str, *, over_tcp: bool) -> bytes | None:
        query = parse(data)
        if not (query and (guest := self._guest_at(peer))):
            metrics.QUERIES.add("dropped")
            return None
        with self._room_for(guest) as has_room:
            if not has_room or query.question[0].rdclass != dns.rdataclass.IN:
                reply, result = _reply(query, dns.rcode.REFUSED), "refused"
            elif query.edns > 0:
                reply, result = _reply(query, dns.rcode.BADVERS), "refused"
            else:
                reply, result = await self._resolve(query, guest, over_tcp=over_tcp)
        metrics.QUERIES.add(result)
        room = 2**16 - 1 if over_tcp else max(512, min(query.payload, MAX_QUERY_BYTES))
        return reply.to_wire(max_size=room, prefer_truncation=True)

    async def _resolve(
        self, query: Message, guest: Guest, *, over_tcp: bool
    ) -> tuple[Message, str]:
        name = query.question[0].name
        if key := subject(name, guest):
            zone = await self._zone(guest, key)
            own = zone or zones.zone([guest.port], guest.rules.domain)
            if reply := from_zone(query, key, own):
                return reply, "local"
            if zone is None:
                return _reply(query, dns.rcode.SERVFAIL), "failed"
        if chosen := self._forwarders.chosen_for(name):
            if got := await self._forwarders.ask(query, chosen, over_tcp=over_tcp):
                return _relayed(query, got), "forwarded"
            return _reply(query, dns.rcode.SERVFAIL), "failed"
        if key:
            return _reply(query, dns.rcode.NXDOMAIN), "local"
        return _reply(query, dns.rcode.REFUSED), "refused"

    async def _zone(self, guest: Guest, key: str) -> Zone | None:
        zone, is_fresh = self._names.held(guest.network.id)
        # A search list makes every lookup begin with a miss. Only a name of one label, with or
        # without the domain, could be a port that is new.
        if zone and (
            is_fresh if key in zone.addresses or key in zone.names else _is_deep(key, guest)
        ):
            return zone
        fetch = self._names.refresh(guest.network.id)
        if not fetch.done():
            with contextlib.suppress(TimeoutError, Unavailable):
                waiting = asyncio.wrap_future(fetch)
                waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
                await asyncio.wait_for(asyncio.shield(waiting), _NAMES_SECONDS)
        return self._names.held(guest.network.id)[0]


def _is_deep(key: str, guest: Guest) -> bool:
    fqdns = [guest.rules.domain and f"x.{guest.rules.domain}", *(n.fqdn for n in guest.offer.names)]
    return key[-1] == "." and key.count(".") > max(zones.absolute(f).count(".") for f in fqdns)


def parse(data: bytes) -> Message | None:
    """None for anything but one plain question.

    Nothing after it but the fixed part of an OPT record is read. Compressed names there could
    take half a second to expand, and a request for padding could make the reply too long.
    """
    end = 12
    while end < len(data) and 0 < data[end] < 64:
        end += 1 + data[end]
    question, opt = data[: end + 5], data[end + 5 : end + 14]
    counts = b"\0\1\0\0\0\0\0" + bytes([bool(opt)])
    if (data[4:12], data[end : end + 1]) != (counts, b"\0") or opt[:3] not in (b"", b"\0\0\x29"):
        return None
    try:
        query = dns.message.from_wire(question + (opt and opt + bytes(2)))
    except (dns.exception.DNSException, ValueError):
        return None
    is_plain = query.opcode() == dns.opcode.QUERY and not query.flags & dns.flags.QR
    return query if is_plain else None
