"""Unusual DNS queries, and queries that make `dns_peers.Upstream` give unusual replies."""

import dns.edns
import dns.flags
import dns.message
import dns.opcode
import dns.reversename
import dns.rrset
import dns.update

from tests.functional.compute.dns_peers import KEY, port, query
from tests.support.dhcp_samples import V4, V6

CLIENT_PORT = port(5, "vm", subnets=(V4, V6))
PORTS = [
    CLIENT_PORT,
    port(6, "web", subnets=(V4, V6)),
    port(7, "four"),
    port(8, "db", "team.example"),
    *(port(number, "pair") for number in (9, 10)),
    *(port(number, "crowd") for number in range(100, 150)),
]


def _reverse(address):
    return dns.reversename.from_address(address).to_text()


def _option(code, data):
    return {"use_edns": 0, "options": [dns.edns.GenericOption(code, data)]}


def _changed(name, change):
    message = dns.message.make_query(name, "A")
    change(message)
    return message.to_wire()


def _with_record(section, count=1):
    records = dns.rrset.from_text_list("a.example.", 0, "IN", "TXT", map(str, range(count)))
    return lambda message: getattr(message, section).append(records)


def _variants(name):
    plain, edns = query(name), query(name, use_edns=0)
    return {
        "plain": plain,
        "mixed case": query(name.title()),
        "any type": query(name, "ANY"),
        "unknown type": query(name, "TYPE65280"),
        "txt": query(name, "TXT"),
        "any class": query(name, rdclass="ANY"),
        "hesiod class": query(name, rdclass="HS"),
        "no recursion": query(name, flags=0),
        "checking disabled": query(name, flags=dns.flags.RD | dns.flags.CD),
        "authentic data": query(name, flags=dns.flags.RD | dns.flags.AD),
        "edns": edns,
        "edns 1": query(name, use_edns=1),
        "edns size 0": query(name, use_edns=0, payload=0),
        "edns size 65535": query(name, use_edns=0, payload=65535),
        "dnssec": query(name, want_dnssec=True),
        "cookie": query(name, **_option(10, b"8 bytes.")),
        "padding": query(name, **_option(12, bytes(300))),
        "client subnet": query(name, use_edns=0, options=[dns.edns.ECSOption("10.0.0.0", 24)]),
        "unknown option": query(name, **_option(65001, b"abc")),
        # The query is signed at collection, so its signature must stay valid for a whole run.
        "tsig": _changed(name, lambda message: message.use_tsig(KEY, fudge=2**16 - 1)),
        "an additional record": _changed(name, _with_record("additional")),
        "an answer record": _changed(name, _with_record("answer")),
        "nine records": _changed(name, _with_record("additional", 9)),
        "trailing bytes": plain + b"\0\0",
        "cut short": plain[:-2],
        "two questions": plain[:5] + b"\2" + plain[6:] + plain[12:],
        "notify": _changed(name, lambda message: message.set_opcode(dns.opcode.NOTIFY)),
        "status": _changed(name, lambda message: message.set_opcode(dns.opcode.STATUS)),
        "update": dns.update.UpdateMessage(name).to_wire(),
        "transfer": query(name, "AXFR"),
        "long": query(name, **_option(65001, bytes(20_000))),
    }


_NAMES = {
    "short name": ("web", "A"),
    "own name": ("vm.openstacklocal", "AAAA"),
    "no address of that family": ("four.openstacklocal", "AAAA"),
    "mx of a port": ("web.openstacklocal", "MX"),
    "shared name": ("pair", "A"),
    "many addresses": ("crowd", "A"),
    "another domain": ("db.team.example", "A"),
    "no address of that family, but one outside": ("db.team.example", "AAAA"),
    "the domain": ("openstacklocal", "A"),
    "the domain's soa": ("openstacklocal", "SOA"),
    "above another domain": ("example", "A"),
    "missing": ("missing.openstacklocal", "A"),
    "missing short name": ("missing", "A"),
    "beneath a port": ("x.web.openstacklocal", "A"),
    "search list": ("www.example.org.openstacklocal", "A"),
    "a dot inside a label": (r"web\.openstacklocal", "A"),
    "odd bytes": (r"\000\255\010.example.org", "A"),
    "longest name": ("a." * 127, "A"),
    "root": (".", "NS"),
    "localhost": ("localhost", "A"),
    "an address as a name": ("192.0.2.9", "A"),
    "reverse": (_reverse("10.0.0.6"), "PTR"),
    "reverse in upper case": (_reverse("fd00::6").upper(), "PTR"),
    "reverse in another domain": (_reverse("10.0.0.8"), "PTR"),
    "reverse of any type": (_reverse("10.0.0.6"), "ANY"),
    "reverse of another type": (_reverse("10.0.0.6"), "SRV"),
    "reverse of a free address": (_reverse("10.0.0.99"), "PTR"),
    "reverse of another network": (_reverse("10.9.9.9"), "PTR"),
    "reverse zone": ("0.0.10.in-addr.arpa", "SOA"),
    "reverse with a bad octet": ("999.0.0.10.in-addr.arpa", "PTR"),
}
QUERIES = {
    **{f"local, {how}": data for how, data in _variants("web.openstacklocal").items()},
    # dnsmasq merges concurrent queries for one name, so each case has its own name.
    **{
        f"outside, {how}": _variants(f"www{number}.example.org")[how]
        for number, how in enumerate(_variants("a"))
    },
    **{case: query(*asked) for case, asked in _NAMES.items()},
    "many addresses with edns": query("crowd", use_edns=0, payload=1232),
    "version": query("version.bind", "TXT", rdclass="CH"),
    "server id": query("id.server", "TXT", rdclass="CH"),
    "no question": query("a")[:4] + bytes(8),
    "a name that points at itself": query("a")[:12] + b"\xc0\x0c\0\1\0\1",
    "a response": query("a")[:2] + b"\x81" + query("a")[3:],
    "half a header": query("a")[:6],
}

_BEHAVIOURS = (
    "refused servfail notimp absent noedns noedns-bare badcookie truncated unknown norecursion "
    "authentic authoritative medium big huge wrongid wrongname noise twice uppercase trailing "
    "malformed badaddress oversized closes slow lossy"
)
UPSTREAMS = {
    f"{how}{suffix}": query(f"{how}.{label}.example.org", **options)
    for how in _BEHAVIOURS.split()
    for suffix, label, options in [("", "a", {}), (", edns", "b", {"use_edns": 0, "payload": 4096})]
    if suffix or how != "badcookie"
}
