"""The resolver reads and writes messages as bytes. dnspython must agree on what they mean."""

import ipaddress

import dns.edns
import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.reversename
import dns.rrset
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.protocols.dns import answers, cached_reply, packet, zones
from tests.support import dhcp_samples as samples

RD, AD, CD = dns.flags.RD, dns.flags.AD, dns.flags.CD
SOA = "ns.example. root.example. 1 2 3 4 {}"

any_label = st.binary(min_size=1, max_size=63) | st.sampled_from([b"WwW", b"example", b"\0"])
any_name = st.lists(any_label, max_size=3).map(lambda labels: dns.name.Name([*labels, b""]))
cookie = st.binary(min_size=8, max_size=8).map(lambda data: dns.edns.CookieOption(data, b""))
padding = st.binary(max_size=9).map(lambda data: dns.edns.GenericOption(12, data))
any_ttl = st.integers(1, 600) | st.integers(0, 2**31 - 1)


@st.composite
def queries(draw, name=any_name, kind=None, flags=None, dnssec=None):
    """A query with any id, with or without EDNS. The arguments fix what they name."""
    kind = kind or draw(st.integers(0, 2**16 - 1))
    flags = flags or draw(st.sets(st.sampled_from([RD, AD, CD])).map(sum))
    made = dns.message.make_query(draw(name), kind, id=draw(st.integers(0, 2**16 - 1)), flags=flags)
    if dnssec or draw(st.booleans()):
        wanted = draw(st.booleans()) if dnssec is None else dnssec
        options = draw(st.lists(cookie | padding, max_size=2))
        made.use_edns(0, dns.flags.DO * wanted, draw(st.integers(0, 5000)), options=options)
    return made


def parsed(query):
    return packet.parse_query(query.to_wire(max_size=2**16 - 1))


def read_reply(query, data):
    """Parse a reply that the resolver has built, and check what every such reply must have."""
    reply = dns.message.from_wire(data)
    assert query.is_response(reply)
    assert reply.question[0].name.labels == query.question[0].name.labels, "the letter case differs"
    assert (reply.edns, reply.ednsflags, list(reply.options)) == (query.edns, query.ednsflags, [])
    assert reply.flags & (RD | CD | dns.flags.RA) == query.flags & (RD | CD) | dns.flags.RA
    return reply


@given(queries())
def test_query_is_read_as_it_was_written(query):
    found, question = parsed(query), query.question[0]
    assert found.name == question.name.canonicalize().to_wire()
    assert (found.rdtype, found.rdclass, found.error) == (question.rdtype, question.rdclass, 0)
    assert (found.flags, found.edns) == (query.flags, query.ednsflags)
    assert bool(found.opt_at) == (query.edns == 0)
    assert found.udp_size == min(max(query.payload, 512), 1232)


@given(queries())
def test_forwarded_query_differs_only_in_its_id_and_size(query):
    sent = dns.message.from_wire(packet.outgoing(parsed(query), b"\0\7"))
    assert (sent.id, sent.payload) == (7, min(query.payload, 1232))
    assert (sent.flags, sent.ednsflags) == (query.flags, query.ednsflags)
    assert sent.question == query.question
    assert [each.to_wire() for each in sent.options] == [each.to_wire() for each in query.options]


@given(st.data(), st.lists(st.ip_addresses(), min_size=1, max_size=4, unique=True), st.booleans())
def test_local_answers_hold_the_ports_records(data, addresses, is_on_this_host):
    port = samples.port(*((samples.V4, str(a)) for a in addresses), names=("vm", "vm.example."))
    held = zones.build([port], "example")
    both = (held, zones.Zone()) if is_on_this_host else (zones.Zone(), held)

    def ask(name, kind):
        query = data.draw(queries(st.sampled_from([name, name.upper()]), kind))
        match = zones.look_up(parsed(query).name, (), *both)
        reply = read_reply(query, answers.from_port(parsed(query), match).message)
        assert reply.flags & dns.flags.AA
        assert all((each.name, each.ttl) == (query.question[0].name, 0) for each in reply.answer)
        return [record.to_text() for records in reply.answer for record in records]

    for kind, version in ("A", 4), ("AAAA", 6):
        expected = {each for each in addresses if each.version == version}
        assert set(map(ipaddress.ip_address, ask("vm.example", kind))) == expected
    assert ask(addresses[0].reverse_pointer, "PTR") == ["vm.example."]


_digits = st.sampled_from(
    ["0", "00", "7", "07", "10", "99", "199", "255", "256", "300", "a", "7\n"]
)


@given(
    st.ip_addresses().map(lambda address: address.reverse_pointer)
    | st.lists(_digits, min_size=3, max_size=5).map(lambda each: ".".join(each) + ".in-addr.arpa")
)
def test_reverse_names_stand_for_the_same_addresses(text):
    try:
        expected = ipaddress.ip_address(dns.reversename.to_address(dns.name.from_text(text))).packed
    except dns.exception.SyntaxError:
        expected = None
    assert zones.reverse_address(packet.name_from_text(text)) == expected


@st.composite
def replies(draw, query):
    """A forwarder's reply with compressed names, and the seconds for which it may be cached."""
    reply, name = dns.message.make_response(query, True), query.question[0].name
    code = draw(st.sampled_from([0, 0, dns.rcode.NXDOMAIN]))
    has_data = not code and draw(st.booleans())
    ttls = [3600 if has_data else 300]

    def add(section, owner, kind, *texts):
        ttls.append(draw(any_ttl))
        section.append(dns.rrset.from_text_list(owner, ttls[-1], "IN", kind, texts))

    if draw(st.booleans()):
        add(reply.answer, name, "CNAME", "alias.cdn.example.")
        name = "alias.cdn.example."
    if has_data:
        add(reply.answer, name, "MX", "1 a.cdn.example.", "2 b.cdn.example.")
    elif draw(st.integers(0, 3)):
        ttls.append(draw(any_ttl))
        add(reply.authority, "example.", "SOA", SOA.format(ttls[-1]))
    else:
        ttls.append(0)
    if draw(st.booleans()):
        add(reply.additional, "a.cdn.example.", "AAAA", "2001:db8::1")
    reply.flags |= draw(st.sampled_from([0, dns.flags.AA, AD]))
    if query.edns == 0:
        reply.use_edns(0, query.ednsflags, 4096, options=query.options)
    reply.set_rcode(code)
    return reply, min(ttls)


@given(st.data(), any_name, st.sampled_from([RD, RD | AD, RD | CD]), st.booleans())
def test_cached_reply_is_the_forwarders_with_the_remaining_ttl(data, name, flags, dnssec):
    spellings = st.sampled_from([name, dns.name.Name([each.upper() for each in name.labels])])
    first, second = (data.draw(queries(spellings, "MX", flags, dnssec)) for _ in range(2))
    assert cached_reply.key_of(parsed(first), "p") == cached_reply.key_of(parsed(second), "p")
    assert cached_reply.key_of(parsed(first), "p")
    sent, seconds = data.draw(replies(first))
    relayed = packet.relayed(parsed(first), sent.to_wire(max_size=4096, want_shuffle=False))
    cached = cached_reply.parse(parsed(first), relayed, now=1000)
    if not seconds:
        assert cached is None
        return
    assert cached.rebuild(parsed(second), 1000 + seconds) is None
    age = data.draw(st.integers(0, seconds - 1))
    reply = read_reply(second, cached.rebuild(parsed(second), 1000 + age))
    assert (reply.rcode(), reply.sections[1:]) == (sent.rcode(), sent.sections[1:])
    assert {each.ttl for section in reply.sections[1:] for each in section} == {seconds - age}
    assert reply.flags & (dns.flags.AA | AD) == sent.flags & AD
