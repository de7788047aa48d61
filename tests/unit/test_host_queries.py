"""Which DNS queries host mode reads, and how much of each."""

import dns.edns
import dns.flags
import dns.message
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.dhcp.host import resolver

PLAIN = dns.message.make_query("a.example", "A", id=7).to_wire()
WITH_EDNS = dns.message.make_query("a.example", "A", id=7, use_edns=0).to_wire()


def with_record(section):
    query = dns.message.make_query("a.example", "A")
    getattr(query, section).append(dns.rrset.from_text("a.example.", 0, "IN", "NS", "a.example."))
    return query.to_wire()


@pytest.mark.parametrize("name", [".", "a.example.", "a." * 127, "x" * 63 + "."])
def test_a_question_is_read(name):
    query = dns.message.make_query(name, "AAAA")
    assert resolver.parse(query.to_wire()) == query


def test_edns_gives_its_size_and_flags_but_no_option():
    """Padding, for one, could make a reply longer than the size that was asked for."""
    padding = dns.edns.GenericOption(dns.edns.OptionType.PADDING, bytes(8))
    sent = dns.message.make_query("a", "A", payload=900, want_dnssec=True, options=[padding])
    query = resolver.parse(sent.to_wire())
    assert (query.payload, query.ednsflags, list(query.options)) == (900, dns.flags.DO, [])


@pytest.mark.parametrize("section", ["answer", "authority", "additional"])
def test_records_are_refused_since_their_names_can_be_slow_to_expand(section):
    assert resolver.parse(with_record(section)) is None


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PLAIN[:2] + b"\x80" + PLAIN[3:], id="a response"),
        pytest.param(PLAIN[:2] + b"\x20" + PLAIN[3:], id="a notify"),
        pytest.param(PLAIN[:5] + b"\0" + PLAIN[6:12], id="no question"),
        pytest.param(PLAIN[:5] + b"\2" + PLAIN[6:] + PLAIN[12:], id="two questions"),
        pytest.param(PLAIN[:12] + b"\xc0\x0c" + PLAIN[-4:], id="a name that points at itself"),
        pytest.param(PLAIN[:12] + b"\1a" * 128 + PLAIN[-5:], id="a name that is too long"),
        pytest.param(PLAIN + b"\0", id="bytes after the end"),
    ],
)
def test_anything_else_is_dropped(data):
    assert resolver.parse(data) is None


@given(st.integers(0, len(WITH_EDNS) - 1), st.binary(max_size=4), st.integers(0, 60))
def test_a_damaged_query_is_dropped_or_can_be_answered(at, damage, size):
    data = (WITH_EDNS[:at] + damage + WITH_EDNS[at + len(damage) :])[:size]
    if query := resolver.parse(data):
        assert dns.message.make_response(query).to_wire()[:2] == data[:2]
