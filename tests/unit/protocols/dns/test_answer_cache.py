"""What the DNS cache keeps, for whom, and in how much memory."""

import tracemalloc

import dns.edns
import dns.flags
import dns.message
import dns.rcode
import dns.rrset
import dns.tsig
import pytest

from metadata_proxy.protocols.dns import answer_cache, cached_reply, packet
from metadata_proxy.protocols.dns.answer_cache import AnswerCache

RD, AD, CD = dns.flags.RD, dns.flags.AD, dns.flags.CD
LIMIT = 2**16


def query(name="a.example", kind="A", **how):
    return dns.message.make_query(name, kind, **how)


def key(sent, project="project"):
    return cached_reply.key_of(packet.parse_query(sent.to_wire()), project)


def response(sent, count=1):
    reply = dns.message.make_response(sent)
    addresses = [f"192.0.2.{number}" for number in range(count)]
    reply.answer.append(dns.rrset.from_text_list(sent.question[0].name, 60, "IN", "A", addresses))
    return reply


def entry(sent, data):
    asked = packet.parse_query(sent.to_wire())
    return cached_reply.parse(asked, packet.relayed(asked, data), now=0)


def store(network, name):
    sent = query(name)
    network.fill(key(sent), entry(sent, response(sent).to_wire()))


def has(network, name, now=0):
    sent = query(name)
    return bool(network.reply(key(sent), packet.parse_query(sent.to_wire()), now))


def test_queries_that_may_get_different_replies_have_different_keys():
    keys = [key(query(flags=RD | each)) for each in (0, AD, CD, AD | CD)]
    keys += [key(query(want_dnssec=True)), key(query(kind="AAAA")), key(query("b.example"))]
    keys.append(key(query(), "another project"))
    assert all(keys)
    assert len(set(keys)) == len(keys)


def changed(sent, change):
    change(sent)
    return sent


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(query(flags=0), id="no recursion"),
        pytest.param(query(flags=RD | 0x40), id="the reserved flag"),
        pytest.param(query(kind="ANY"), id="any type"),
        pytest.param(query(rdclass="CH"), id="another class"),
        pytest.param(query(use_edns=1), id="a later EDNS version"),
        pytest.param(query(ednsflags=0x4000), id="an unknown EDNS flag"),
        pytest.param(query(options=[dns.edns.ECSOption("192.0.2.0", 24)]), id="a client subnet"),
        pytest.param(
            query(options=[dns.edns.GenericOption(code, bytes(8)) for code in (10, 65001)]),
            id="an unknown option after a cookie",
        ),
        pytest.param(
            query(options=[dns.edns.CookieOption(bytes(8), bytes(16))]), id="a server cookie"
        ),
        pytest.param(
            changed(query(), lambda sent: sent.use_tsig(dns.tsig.Key("key.", b"secret"))),
            id="a signature",
        ),
        pytest.param(
            changed(query(use_edns=0), lambda sent: sent.answer.extend(response(sent).answer)),
            id="a record",
        ),
    ],
)
def test_unusual_query_has_no_key(sent):
    assert key(sent) is None


@pytest.mark.parametrize("code", ["SERVFAIL", "REFUSED", "FORMERR", "BADVERS", "BADCOOKIE"])
def test_failure_is_not_cached_even_with_records(code):
    reply = response(sent := query(use_edns=0))
    reply.set_rcode(dns.rcode.from_text(code))
    assert entry(sent, reply.to_wire()) is None


def test_truncated_overlong_and_odd_replies_are_not_cached():
    sent = query(use_edns=0)
    whole = response(sent).to_wire()
    record, opt = whole[-27:-11], whole[-11:]
    long_record = b"\xc0\x0c\0\1\0\3\0\0\0\x3c" + (4096).to_bytes(2) + bytes(4096)
    assert entry(sent, whole)
    for data in (
        whole[:2] + bytes([whole[2] | 2]) + whole[3:],
        whole.replace(record, record[:6] + b"\x80\0\0\1" + record[10:]),  # A negative TTL.
        whole[:11] + b"\2" + whole[12:] + record,  # A record after the OPT record.
        whole.replace(record + opt, long_record + opt),
        response(sent, packet.CHECKED_RECORDS).to_wire(max_size=4096),
    ):
        assert entry(sent, data) is None


@pytest.mark.parametrize("owner", ["a.example.", "edge.cdn.example."])
@pytest.mark.parametrize(("kind", "prefix"), [("A", "192.0.2."), ("AAAA", "2001:db8::")])
def test_each_cached_address_comes_first_in_turn(owner, kind, prefix):
    sent, addresses = query(kind=kind, use_edns=0), [f"{prefix}{number}" for number in (1, 2, 3)]
    reply = dns.message.make_response(sent)
    if owner != "a.example.":
        reply.answer.append(dns.rrset.from_text("a.example.", 60, "IN", "CNAME", owner))
    reply.answer.append(dns.rrset.from_text_list(owner, 60, "IN", kind, addresses))
    reply.authority.append(dns.rrset.from_text("example.", 60, "IN", "NS", f"ns.{owner}"))
    cached, asked = entry(sent, reply.to_wire()), packet.parse_query(sent.to_wire())
    rebuilt = [dns.message.from_wire(cached.rebuild(asked, 0)) for _ in range(6)]
    assert all(each.sections == reply.sections for each in rebuilt)
    assert sorted(each.answer[-1][0].address for each in rebuilt) == sorted(addresses * 2)


@pytest.mark.parametrize(
    "between",
    [
        pytest.param(b"\xc0\x0e\0\1\0\1\0\0\0\x3c\0\4abcd", id="another name's address"),
        pytest.param(b"\xc0\x0c\0\x10\0\1\0\0\0\x3c\0\4\3abc", id="another type"),
        pytest.param(b"\1a\xc0\x0e\0\1\0\1\0\0\0\x3c\0\4abcd", id="another compression"),
    ],
)
def test_addresses_keep_their_order_if_another_record_lies_between_them(between):
    whole = response(sent := query(), 2).to_wire()
    data = whole[:7] + b"\3" + whole[8:-16] + between + whole[-16:]
    cached, asked = entry(sent, data), packet.parse_query(sent.to_wire())
    assert {cached.rebuild(asked, 0)[12:] for _ in range(3)} == {data[12:]}


def test_least_recently_used_answer_is_dropped_first():
    network = AnswerCache(LIMIT).of_network("red")
    store(network, "idle.example")
    store(network, "busy.example")
    for number in range(200):
        store(network, f"{number}.example")
        assert has(network, "busy.example")
        assert network.size <= LIMIT
    assert (has(network, "idle.example"), has(network, "199.example")) == (False, True)


def test_replaced_and_expired_answers_give_back_their_memory():
    cache = AnswerCache(LIMIT)
    for _ in range(2):
        store(cache.of_network("red"), "a.example")
    assert has(cache.of_network("red"), "a.example", now=59)
    assert not has(cache.of_network("red"), "a.example", now=60)
    assert cache.size() == 0


def test_further_networks_get_no_cache_until_one_leaves():
    cache, names = AnswerCache(LIMIT), list(map(str, range(answer_cache.MAX_NETWORKS)))
    for name in names:
        store(cache.of_network(name), "a.example")
    assert cache.of_network("late") is None
    cache.keep_only(names[1:])
    assert not has(cache.of_network("late"), "a.example")
    assert all(has(cache.of_network(name), "a.example") for name in names[1:])


def test_only_the_first_of_several_open_queries_may_fill_the_cache():
    network, asked = AnswerCache(LIMIT).of_network("red"), key(query())
    assert [network.claim(asked) for _ in range(3)] == [True, False, False]
    network.fill(asked, None)
    assert network.claim(asked)


@pytest.mark.parametrize(
    ("records", "domain"), [(1, "example"), (2, "x." * 120), (60, "example"), (1, "x." * 120)]
)
def test_full_cache_takes_no_more_memory_than_its_limit(records, domain):
    sent = query(f"0000.{domain}")
    data, reply = sent.to_wire(), response(sent, records).to_wire(max_size=4096)
    tracemalloc.start()
    try:
        network = AnswerCache(LIMIT).of_network("red")
        for number in range(500):
            label = b"\4%04d" % number
            asked = packet.parse_query(data[:12] + label + data[17:])
            cached = cached_reply.parse(asked, reply[:12] + label + reply[17:], now=0.5)
            network.fill(cached_reply.key_of(asked, "project"), cached)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/dns/*")])
    finally:
        tracemalloc.stop()
    assert LIMIT / 2 < sum(each.size for each in held.traces) <= LIMIT
