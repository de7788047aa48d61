"""Fuzz the code that reads DHCP requests and DNS queries. The first byte picks the target."""

import argparse
import asyncio
import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["metadata_proxy", "dns"],
    # These read no packets, and would only slow the start.
    exclude=[f"metadata_proxy.{each}" for each in ("config", "privileged", "monitoring", "http")],
):
    import dns.edns
    import dns.exception
    import dns.message
    import dns.rdata
    import dns.rrset

    from metadata_proxy.agents.frame_handler import FrameHandler  # noqa: F401 - to be instrumented
    from metadata_proxy.agents.network.builtin import dhcp_responder  # noqa: F401 - likewise
    from metadata_proxy.model.errors import MalformedPacket
    from metadata_proxy.model.inventory import Inventory
    from metadata_proxy.protocols.dns import cached_reply, packet, zone_cache, zones
    from metadata_proxy.protocols.dns.answer_cache import AnswerCache
    from metadata_proxy.protocols.dns.answers import DnsAnswer
    from metadata_proxy.protocols.dns.forwarder_pool import ForwarderPool
    from metadata_proxy.protocols.dns.limits import Quota
    from metadata_proxy.protocols.dns.query_handler import QueryHandler

    dns.rdata.load_all_types()

from tests.support import dhcp_served
from tests.support import host_packets as packets
from tests.support.dhcp_samples import DUAL, V4, V6

_OPTIONS = [
    ("tag:ipxe,67", "boot", 4),
    *((str(n), "x" * 250, v) for n in (224, 225) for v in (4, 6)),
]
FRAME_HANDLER = packets.handler([*DUAL, (V4, "10.0.0.6"), (V6, "fd00::6")], options=_OPTIONS)
GUEST = FRAME_HANDLER.guest
INVENTORY = Inventory({GUEST.port.id: GUEST.port})
ZONE_CACHE = zone_cache.ZoneCache(lambda _: [GUEST.port], GUEST.dhcp_settings.domain)
QUERY_HANDLER = QueryHandler(
    lambda: INVENTORY,
    ZONE_CACHE,
    AnswerCache(0),
    ForwarderPool((), Quota(1, 1)),
    Quota(1, 1),
    routed_only=False,
)
FORWARDED = dns.message.make_query("example.org", "A", id=1, use_edns=0)
LOOP = asyncio.new_event_loop()


def reply_to(handler, frame):
    with contextlib.suppress(MalformedPacket):
        return handler.respond(frame)[1]
    return None


def check_frame(frame):
    reply = reply_to(FRAME_HANDLER, frame)
    assert reply == reply_to(packets.handler_of(GUEST), frame), "an earlier frame changed the reply"
    if reply:
        assert reply[:6] in (frame[6:12], b"\xff" * 6)
        assert packets.marked_for(reply) == packets.MARK
        assert len(reply) <= 14 + GUEST.network.mtu


async def awaited(deferred):
    return await deferred()


def check_query(data):
    if query := packet.parse_query(data):
        answer = QUERY_HANDLER.answer(query, GUEST, over_tcp=False)
        if not isinstance(answer, DnsAnswer):
            answer = LOOP.run_until_complete(awaited(answer))
        reply = packet.fitted(query, answer.message, query.udp_size)
        assert reply[:2] == data[:2]
        assert len(reply) <= packet.MAX_UDP_BYTES
        # Without the opcode, since dnspython expects the sections of an update to be a zone's.
        dns.message.from_wire(reply[:2] + bytes([reply[2] & 0x87]) + reply[3:])
        assert len(packet.outgoing(query, b"id")) <= len(data)
        if address := zones.reverse_address(query.name):
            assert zones.reverse_prefix(query.name).network_address.packed == address
        if cached_reply.key_of(query, "project") and (sent := readable(query.data)):
            assert sent.question[0].name.canonicalize().to_wire() == query.name
            assert (sent.question[0].rdtype, sent.ednsflags) == (query.rdtype, query.edns)
            assert not any(sent.sections[1:])
            assert all(each.otype != dns.edns.ECS for each in sent.options)


def readable(data):
    """Return the message as dnspython reads it, or None if dnspython rejects it."""
    with contextlib.suppress(dns.exception.DNSException):
        return dns.message.from_wire(data, ignore_trailing=True, one_rr_per_rrset=True)
    return None


def check_forwarders_reply(data):
    query = packet.parse_query(FORWARDED.to_wire())
    if reply := packet.relayed(query, data):
        assert reply[:2] == query.data[:2]
        assert reply[12:].startswith(query.question)
        if cached := cached_reply.parse(query, reply, now=0):
            check_cached(reply, cached.rebuild(query, 0), cached.expires_at)


def check_cached(reply, rebuilt, seconds):
    """Names are not compared: a compressed name could point at a TTL, which the cache rewrites."""
    if (before := readable(reply)) and (after := readable(rebuilt)):
        assert (after.rcode(), list(after.options)) == (before.rcode(), [])
        assert before.rcode() in (0, 3)
        for old, new in zip(before.sections[1:], after.sections[1:], strict=True):
            assert [each.rdtype for each in new] == [each.rdtype for each in old]
            assert all(each.ttl >= seconds for each in old)
            assert all(each.ttl == seconds for each in new)


# With a message wrapped for it, the fuzzer need not find the lengths in the headers.
TARGETS = (
    check_frame,
    lambda message: check_frame(packets.frame4(message)),
    lambda message: check_frame(packets.frame6(message)),
    check_query,
    check_forwarders_reply,
    *dhcp_served.CHECKS,
)


def check(data):
    if data:
        TARGETS[data[0] % len(TARGETS)](data[1:])


def queries():
    reverse = ["5.0.0.10.in-addr.arpa", "5." + "0." * 29 + "d.f.ip6.arpa"]
    options = [dns.edns.ECSOption("10.0.0.0", 24), dns.edns.GenericOption(12, bytes(8))]
    for name in "host-10-0-0-5", "host-fd00--5.openstacklocal", "example.org", *reverse:
        yield dns.message.make_query(name, "ANY", id=1).to_wire()
        query = dns.message.make_query(name, "A", id=1, use_edns=0, options=options)
        yield query.to_wire()
        query.additional.append(dns.rrset.from_text(f"{name}.", 0, "IN", "TXT", "text"))
        yield query.to_wire()


def seeds():
    for frame in packets.valid_frames():
        yield b"\0" + frame
        yield b"\1" + frame[42:] if frame[12:14] == b"\x08\0" else b"\2" + frame[62:]
    for query in queries():
        yield b"\3" + query
    for check, data in dhcp_served.valid_inputs():
        yield bytes([TARGETS.index(check)]) + data
    records = {"A": "192.0.2.1", "CNAME": "a.example.org.", "SOA": "ns.org. root.org. 1 2 3 4 50"}
    for kinds in ["A"], ["CNAME", "A"], ["CNAME", "SOA"]:
        reply = dns.message.make_response(FORWARDED)
        for kind in kinds:
            section = reply.authority if kind == "SOA" else reply.answer
            section.append(dns.rrset.from_text("example.org.", 60, "IN", kind, records[kind]))
        yield b"\4" + reply.to_wire()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.packets", description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--corpus", type=Path, help="a folder that keeps inputs between runs")
    parser.add_argument("--replay", type=Path, help="check only this input, such as a saved crash")
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    logging.disable(logging.WARNING)
    if args.replay:
        return check(args.replay.read_bytes())
    if not args.corpus:
        # libFuzzer ends its process without unwinding, so another must remove the folder.
        with tempfile.TemporaryDirectory() as folder:
            again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--corpus", folder]
            return subprocess.call(again)
    args.corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (args.corpus / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={args.seconds}", "-max_len=1515", "-timeout=10", "-verbosity=0"]
    crashes = f"-artifact_prefix={tempfile.gettempdir()}{os.sep}"
    atheris.Setup([sys.argv[0], *limits, "-print_final_stats=1", crashes, str(args.corpus)], check)
    return atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main())
