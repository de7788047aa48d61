"""Which DNS queries host mode reads, and what it makes of a forwarder's replies."""

import dns.edns
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.protocols.dns import packet

PLAIN = dns.message.make_query("a.example", "A", id=7).to_wire()
WITH_EDNS = dns.message.make_query("a.example", "A", id=7, use_edns=0).to_wire()


def with_records(section, count):
    query = dns.message.make_query("a.example", "A")
    names = [f"ns{number}.a.example." for number in range(count)]
    getattr(query, section).append(dns.rrset.from_text("a.example.", 0, "IN", "NS", *names))
    return query.to_wire()


def answered(data):
    reply = dns.message.make_response(dns.message.from_wire(data))
    reply.answer.append(dns.rrset.from_text("a.example.", 60, "IN", "A", "192.0.2.1"))
    return reply.to_wire()


def damaged(data):
    def damage(at, new, size):
        return (data[:at] + new + data[at + len(new) :])[:size]

    return st.builds(
        damage, st.integers(0, len(data) - 1), st.binary(max_size=4), st.integers(0, 60)
    )


@pytest.mark.parametrize("name", [".", "A.example.", "a." * 127, "x" * 63 + "."])
def test_question_is_read(name):
    query = packet.parse_query(dns.message.make_query(name, "AAAA").to_wire())
    in_wire_form = dns.name.from_text(name).canonicalize().to_wire()
    assert (query.name, query.rdtype, query.rdclass, query.error) == (in_wire_form, 28, 1, 0)
    assert packet.name_from_text(name) == in_wire_form


def test_edns_size_and_flags_are_read_but_options_are_not_echoed():
    """Padding, for one, could make a reply longer than the size that was asked for."""
    padding = dns.edns.GenericOption(dns.edns.OptionType.PADDING, bytes(8))
    sent = dns.message.make_query("a", "A", payload=900, want_dnssec=True, options=[padding])
    query = packet.parse_query(sent.to_wire())
    reply = dns.message.from_wire(packet.reply(query, dns.rcode.NOERROR))
    assert (query.udp_size, reply.ednsflags, list(reply.options)) == (900, dns.flags.DO, [])


@pytest.mark.parametrize(("asked", "allowed"), [(1, 512), (900, 900), (4096, 1232)])
def test_size_of_a_datagram_is_kept_within_bounds(asked, allowed):
    query = packet.parse_query(dns.message.make_query("a", "A", payload=asked).to_wire())
    assert query.udp_size == allowed
    assert dns.message.from_wire(packet.outgoing(query, b"id")).payload == min(asked, allowed)


@pytest.mark.parametrize("section", ["answer", "authority", "additional"])
def test_records_per_query_are_limited(section):
    assert packet.parse_query(with_records(section, 8)).error == dns.rcode.NOERROR
    assert packet.parse_query(with_records(section, 9)).error == dns.rcode.FORMERR


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PLAIN[:5] + b"\0" + PLAIN[6:12], id="no question"),
        pytest.param(PLAIN[:5] + b"\2" + PLAIN[6:] + PLAIN[12:], id="two questions"),
        pytest.param(PLAIN[:12] + b"\xc0\x0c" + PLAIN[-4:], id="a name that points at itself"),
        pytest.param(PLAIN[:12] + b"\2aa" + b"\1a" * 126 + PLAIN[-5:], id="a name one too long"),
        pytest.param(WITH_EDNS[:11] + b"\2" + WITH_EDNS[12:] + WITH_EDNS[-11:], id="two OPTs"),
        pytest.param(WITH_EDNS[:-1] + b"\1", id="a record that is cut short"),
    ],
)
def test_query_that_cannot_be_read_is_a_format_error(data):
    assert packet.parse_query(data).error == dns.rcode.FORMERR


@pytest.mark.parametrize("data", [answered(PLAIN), PLAIN[:11]], ids=["a response", "too short"])
def test_message_that_is_not_a_query_is_dropped(data):
    assert packet.parse_query(data) is None


def test_bytes_after_the_end_are_not_forwarded():
    assert packet.outgoing(packet.parse_query(PLAIN + b"more"), PLAIN[:2]) == PLAIN


@given(damaged(WITH_EDNS))
def test_damaged_query_is_dropped_or_can_be_answered(data):
    if query := packet.parse_query(data):
        reply = packet.reply(query, query.error)
        # dnspython expects the sections of an update to be a zone's.
        assert dns.message.from_wire(reply[:2] + b"\x80" + reply[3:]).id == int.from_bytes(data[:2])


@given(damaged(answered(PLAIN)))
def test_damaged_reply_is_ignored_or_answers_the_guests_question(data):
    if reply := packet.relayed(packet.parse_query(PLAIN), data):
        assert (reply[:2], reply[4:6], reply[12 : len(PLAIN)]) == (PLAIN[:2], b"\0\1", PLAIN[12:])


@pytest.mark.parametrize(("name", "kind"), [("b.example", "A"), ("a.example", "AAAA")])
def test_reply_to_another_question_is_ignored(name, kind):
    other = answered(dns.message.make_query(name, kind).to_wire())
    assert packet.relayed(packet.parse_query(PLAIN), other) is None
