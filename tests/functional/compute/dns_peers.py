"""A forwarder that misbehaves on request, host mode's resolver in a thread, and a raw client."""

import asyncio
import contextlib
import socket
import threading
from dataclasses import dataclass, replace

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import dns.tsig

from metadata_proxy.model.guest import Guest
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.protocols.dns.resolver import Resolver
from metadata_proxy.protocols.dns.settings import DnsSettings, Forwarder
from metadata_proxy.protocols.dns.zone_cache import ZoneCache
from tests.support import dhcp_samples as samples

OUTSIDE = "192.0.2.1"
_SO_RCVBUFFORCE = 33


def listen(address="127.0.0.1", port=0):
    """A UDP and a TCP socket on one port, which by default is any free one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    while True:
        stream = socket.create_server((address, port), family=family, backlog=4096)
        datagram = socket.socket(family, socket.SOCK_DGRAM)
        datagram.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**22)
        try:
            datagram.bind(stream.getsockname())
        except OSError:
            stream.close()
            datagram.close()
            if port:
                raise
        else:
            return datagram, stream


@contextlib.contextmanager
def in_thread(work, namespace=None):
    """Runs a coroutine until the block ends. Yields its loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def run():
        place = namespace.inside() if namespace else contextlib.nullcontext()
        with place, asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(task.cancel)
        # pytest's time limit does not cover a fixture's teardown.
        thread.join(30)
        assert not thread.is_alive(), f"{work.__qualname__} still runs after it was cancelled"


@dataclass
class ReceivedQuery:
    data: bytes
    name: str
    over: str
    port: int
    address: str


class Upstream(contextlib.ExitStack):
    """A fake DNS forwarder. The first label of a queried name selects its behaviour.

    `always` selects one behaviour for all names. A name that starts with "held" is answered only
    after `release` is called. `ttl` is that of all answers. It is 0 at first, so that no cache
    makes a reply depend on the queries before it.
    """

    def __init__(self, namespace=None, always=None, at=("127.0.0.1", 0)):
        super().__init__()
        self.received, self._always, self._released = [], always, asyncio.Event()
        with namespace.inside() if namespace else contextlib.nullcontext():
            self._udp, self._tcp = map(self.enter_context, listen(*at))
        self.port, self.ttl = self._udp.getsockname()[1], 0
        self.forwarder = Forwarder(at[0], self.port)
        self._loop = self.enter_context(in_thread(self._serve()))

    def release(self):
        self._loop.call_soon_threadsafe(self._released.set)

    def names(self):
        return {each.name for each in list(self.received)}

    async def _serve(self):
        async def datagram(data, peer):
            async for reply in self._replies(data, "udp", peer):
                self._udp.sendto(reply, peer)

        async def stream(reader, writer):
            peer = writer.get_extra_info("peername")
            ended = contextlib.suppress(OSError, EOFError, asyncio.CancelledError)
            with contextlib.closing(writer), ended:
                while data := await reader.readexactly(int.from_bytes(await reader.readexactly(2))):
                    async for reply in self._replies(data, "tcp", peer):
                        writer.write(framed(reply))
                    if b"\6closes" in data:
                        return

        self._udp.setblocking(False)
        # From Python 3.12, `async with server` would wait for the resolver's idle connections.
        with contextlib.closing(await asyncio.start_server(stream, sock=self._tcp)):
            async with asyncio.TaskGroup() as tasks:
                while True:
                    received = await asyncio.get_running_loop().sock_recvfrom(self._udp, 2**16)
                    tasks.create_task(datagram(*received))

    async def _replies(self, data, over, peer):
        try:
            query = dns.message.from_wire(data, keyring=KEY, ignore_trailing=True)
            name = query.question[0].name.to_text().lower()
        except (dns.exception.DNSException, IndexError):
            yield data[:2] + b"\x81\x81" + bytes(8)
            return
        if query.flags & dns.flags.QR:
            return
        is_repeat = name.startswith("lossy.") and name in self.names()
        self.received.append(ReceivedQuery(data, name, over, peer[1], peer[0]))
        how = self._always or name.partition(".")[0]
        if how.startswith("held"):
            await self._released.wait()
        if how == "slow":
            await asyncio.sleep(2.5)
        if how != "silent" and (how != "lossy" or is_repeat or over == "tcp"):
            for reply in _replies(query, how.removeprefix("held-"), over, self.ttl):
                yield reply


KEY = dns.tsig.Key("key.example.", b"sixteen bytes...")
_CODES = {"refused": "REFUSED", "servfail": "SERVFAIL", "notimp": "NOTIMP", "absent": "NXDOMAIN"}
_SIZES = {"medium": 50, "oversized": 50, "big": 200, "huge": 4000}


def _replies(query, how, over, ttl):
    reply = dns.message.make_response(query, recursion_available=how != "norecursion")
    question = query.question[0]
    name = question.name
    if name.to_text().lower().endswith(("openstacklocal.", "arpa.")) or len(name) == 2:
        how = how if how in _CODES or question.rdtype == dns.rdatatype.TXT else "absent"

    def add(kind, *texts):
        reply.answer.append(dns.rrset.from_text_list(name, ttl, "IN", kind, texts))

    if how in _CODES:
        reply.set_rcode(dns.rcode.from_text(_CODES[how]))
        if ttl:
            soa = f"ns. root. 1 1 1 1 {ttl}"
            reply.authority.append(dns.rrset.from_text(".", ttl, "IN", "SOA", soa))
    elif how.startswith("noedns") and query.edns >= 0:
        reply.use_edns(False)
        reply.set_rcode(dns.rcode.FORMERR)
        reply.question = [] if how == "noedns-bare" else reply.question
    elif how == "badcookie" or query.edns > 0:
        reply.set_rcode(dns.rcode.BADVERS if query.edns else dns.rcode.BADCOOKIE)
    elif how == "truncated" and over == "udp":
        reply.flags |= dns.flags.TC
    elif how == "unknown":
        add("TYPE65280", r"\# 3 010203")
    elif question.rdtype == dns.rdatatype.TXT:
        add("TXT", "text")
    else:
        add("A", OUTSIDE)
    reply.flags |= {"authentic": dns.flags.AD, "authoritative": dns.flags.AA}.get(how, 0)
    if query.edns == 0 and reply.edns == 0:
        reply.use_edns(0, reply.ednsflags | query.ednsflags, 4096, options=query.options)
    if how in _SIZES:
        reply.use_edns(False)
    wire = reply.to_wire(max_size=2**16 - 1)
    end = 12 + len(name.to_wire())
    if count := _SIZES.get(how):
        # Rendering thousands of records with dnspython would take most of a test's time.
        more = b"".join(wire[-16:-4] + n.to_bytes(4) for n in range(1, count))
        whole = wire[:6] + count.to_bytes(2) + wire[8:] + more
        is_cut = over == "udp" and how != "oversized" and len(whole) > max(512, query.payload)
        return [wire[:2] + bytes([wire[2] | 2]) + wire[3:] if is_cut else whole]
    other_id = bytes([wire[0] ^ 1]) + wire[1:-1] + b"\x63"
    odd = {
        "wrongid": [other_id, wire] if over == "udp" else [wire],
        "wrongname": [wire[:13] + b"x" + wire[14:], wire] if over == "udp" else [wire],
        "noise": [wire[:5], wire] if over == "udp" else [wire],
        "twice": [wire, wire] if over == "udp" else [wire],
        "uppercase": [wire[:12] + wire[12:end].upper() + wire[end:]],
        "trailing": [wire + b"\0\0"],
        "malformed": [wire[:-2]],
        "badaddress": [wire[:-6] + b"\0\3abc"],
    }
    return odd.get(how, [wire])


def framed(data):
    return len(data).to_bytes(2) + data


def read_frame(connection):
    """Read the next DNS message from a TCP connection. Return None if the connection has ended."""
    data, size = b"", 2
    with contextlib.suppress(ConnectionError):
        while more := connection.recv(size - len(data)):
            data += more
            size = 2 + int.from_bytes(data[:2]) if len(data) >= 2 else 2
            if len(data) == size:
                return data[2:]
    return None


def query(name, kind="A", **how):
    return dns.message.make_query(name, kind, **how).to_wire(max_size=2**16 - 1)


def exchange(server, data, over="udp", source="", seconds=20):
    """Send a query and return the reply's bytes, or None if there is no reply."""
    with connect(server, over, source, seconds) as client, contextlib.suppress(TimeoutError):
        client.sendall(data if over == "udp" else framed(data))
        return client.recv(2**16) if over == "udp" else read_frame(client)
    return None


def connect(server, over, source="", seconds=20):
    client = socket.socket(type=socket.SOCK_DGRAM if over == "udp" else socket.SOCK_STREAM)
    client.settimeout(seconds)
    if over == "udp":
        client.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**22)
    client.bind((source, 0))
    with contextlib.suppress(ConnectionResetError):  # The caller then reads end-of-stream.
        client.connect(server)
    return client


def outcome(data):
    """Return a reply's records as text, or the name of its error code."""
    reply = dns.message.from_wire(data)
    if reply.rcode():
        return dns.rcode.to_text(reply.rcode())
    return sorted(record.to_text() for records in reply.answer for record in records)


NETWORK = samples.network(samples.V4, samples.V6)


def port(number, name, domain="openstacklocal", subnets=(samples.V4,)):
    placed = [(subnet, str(subnet.cidr[number])) for subnet in subnets]
    return samples.port(*placed, number=1000 + number, names=(name, f"{name}.{domain}."))


class Host(contextlib.ExitStack):
    """The real resolver on loopback. The guest with port number `n` sends from any 127.x.0.n.

    `bound` are the ports on this host. `listed` is the network's ports as Neutron would list them,
    or a function that returns that list. `sockets` are another Host's, to be taken over.
    """

    def __init__(self, bound, listed=(), namespace=None, sockets=None, **settings):
        super().__init__()
        self.listed, self.fetches = listed, 0
        self.bind(bound)
        self.names = ZoneCache(self._fetch, "openstacklocal")
        resolver = self.resolver = Resolver(
            lambda peer: self._guests.get(peer.rpartition(".")[2]),
            lambda: self.inventory,
            self.names,
            DnsSettings(**settings),
        )
        with namespace.inside() if namespace else contextlib.nullcontext():
            datagram, stream = self.sockets = sockets or [*map(self.enter_context, listen())]
        self.address = datagram.getsockname()
        self.loop = self.enter_context(in_thread(resolver.serve([datagram], [stream]), namespace))

    def bind(self, ports, routed=()):
        by_id = {each.id: each for each in ports}
        networks = {each.network_id: replace(NETWORK, id=each.network_id) for each in ports}
        self.inventory = Inventory(by_id, networks, (), frozenset(routed))
        self._guests = {
            each.fixed_ips[0].address.rpartition(".")[2]: Guest(each, networks[each.network_id])
            for each in ports
        }

    def _fetch(self, _):
        self.fetches += 1
        return self.listed() if callable(self.listed) else list(self.listed)

    def connect(self, over, guest=5, alias=0):
        return connect(self.address, over, f"127.{alias}.0.{guest}")

    def ask(self, name, kind="A", over="udp", guest=5):
        return outcome(exchange(self.address, query(name, kind), over, f"127.0.0.{guest}"))
