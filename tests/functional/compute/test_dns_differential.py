"""Real dnsmasq and host mode, with the same ports and forwarder, give the same DNS replies."""

import contextlib
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import pytest

from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from tests.functional.compute import dns_peers
from tests.functional.compute.dns_cases import CLIENT_PORT, PORTS, QUERIES, UPSTREAMS
from tests.functional.compute.dns_peers import KEY, NETWORK, Host, Upstream
from tests.lab import install
from tests.support import bare_dnsmasq, wait
from tests.support.dhcp_clients import Namespace

DNSMASQ, GUEST = ("10.0.0.2", 53), "10.0.0.5"
NOTHING, NO_DATA, ADDRESS = "nothing", "NOERROR AA RA", "NOERROR RA 192.0.2.1"
LOCAL_ADDRESS = f"{NO_DATA} 10.0.0.6"
NO_QUERY = {"a response", "half a header"}
OPCODES = ("notify", "status", "update")

# Each intended difference: dnsmasq's reply, then host mode's. docs/host-dns.md lists them too.
ALWAYS = {
    # RFC 6891 requires BADVERS for an unsupported EDNS version.
    "local, edns 1": (f"{LOCAL_ADDRESS} edns", "BADVERS edns"),
    # A query's records are limited, since each costs time.
    "local, nine records": (LOCAL_ADDRESS, "FORMERR"),
    # RFC 1035 has a code for a query that cannot be read.
    "local, cut short": (NOTHING, "FORMERR"),
    "outside, cut short": (NOTHING, "FORMERR"),
    # Guests are not told what software this is.
    "version": (f'{NO_DATA} "dnsmasq"', "NOTIMP"),
}
WITH_FORWARDER = ALWAYS | {
    "outside, nine records": (ADDRESS, "FORMERR"),
    # Only one question is allowed (RFC 9619), and it must be readable.
    **{f"{where}, two questions": ("SERVFAIL", "FORMERR") for where in ("local", "outside")},
    ("a name that points at itself", "udp"): ("malformed", "FORMERR"),
    ("a name that points at itself", "tcp"): (NOTHING, "FORMERR"),
    # These would come from the host's address, which a forwarder may trust with more than queries.
    **{f"local, {opcode}": ("NXDOMAIN", "NOTIMP") for opcode in OPCODES},
    **{f"outside, {opcode}": (ADDRESS, "NOTIMP") for opcode in OPCODES},
    "local, transfer": (NO_DATA, "REFUSED"),
    "outside, transfer": (ADDRESS, "REFUSED"),
    # A port's name is answered whatever else the query holds, but only in the Internet class.
    "local, any class": (NO_DATA, LOCAL_ADDRESS),
    "local, an answer record": (NO_DATA, LOCAL_ADDRESS),
    "local, hesiod class": (NO_DATA, "NXDOMAIN"),
    # A port's addresses come from Neutron alone, so a slow forwarder does not delay them.
    "no address of that family, but one outside": (ADDRESS, NO_DATA),
    # These names exist, and NXDOMAIN would deny all that is at or beneath them (RFC 8020).
    "reverse of another type": ("NXDOMAIN", NO_DATA),
    "reverse zone": ("NXDOMAIN", NO_DATA),
}
WITHOUT_FORWARDER = ALWAYS | {
    # dnsmasq refuses all that it would have forwarded. We give the same replies as above.
    "local, any class": ("REFUSED", LOCAL_ADDRESS),
    "local, an answer record": ("REFUSED", LOCAL_ADDRESS),
    "a name that points at itself": ("malformed", "FORMERR"),
    ("a response", "tcp"): ("REFUSED", NOTHING),
    **dict.fromkeys(
        ["local, two questions", "outside, two questions", "outside, nine records", "no question"],
        ("REFUSED", "FORMERR"),
    ),
    **{
        f"{where}, {opcode}": ("REFUSED", "NOTIMP")
        for where, opcode in itertools.product(("local", "outside"), OPCODES)
    },
    # We know the local names, and clients take a refusal for a broken server.
    **dict.fromkeys(
        [
            *("local, unknown type", "local, txt", "mx of a port", "reverse of another type"),
            *("no address of that family", "no address of that family, but one outside"),
            *("the domain", "the domain's soa", "above another domain", "reverse zone"),
        ],
        ("REFUSED", NO_DATA),
    ),
    **dict.fromkeys(
        [
            *("missing", "missing short name", "localhost", "a dot inside a label"),
            *("beneath a port", "search list", "reverse of a free address"),
        ],
        ("REFUSED", "NXDOMAIN"),
    ),
}
ODD_FORWARDER = {
    # The error tells the guest to ask again without EDNS, though it lacks the question.
    "noedns-bare, edns": (NOTHING, "FORMERR"),
    # A damaged reply counts as the forwarder's failure, wherever the damage is.
    **dict.fromkeys(["malformed, edns", "badaddress, edns"], ("malformed", "SERVFAIL edns")),
    # A guest that trusts a validating forwarder needs the AD flag.
    "authentic": (ADDRESS, "NOERROR RA AD 192.0.2.1"),
    "authentic, edns": (f"{ADDRESS} edns", "NOERROR RA AD 192.0.2.1 edns"),
    # Some clients discard a reply that spells the question differently.
    "uppercase": (f"{ADDRESS} respelled", ADDRESS),
    "uppercase, edns": (f"{ADDRESS} respelled edns", f"{ADDRESS} edns"),
    # A guest without EDNS accepts at most 512 bytes.
    ("oversized", "udp"): ("NOERROR RA 50 records", "NOERROR TC"),
    # dnsmasq leaves it to the guest to ask again.
    ("lossy", "udp"): (NOTHING, ADDRESS),
    ("lossy, edns", "udp"): (NOTHING, f"{ADDRESS} edns"),
}


def summary(asked, data):
    """Summarize what a client acts on: the code, the flags, the records and the EDNS options."""
    if data is None:
        return NOTHING
    assert data[:2] == asked[:2]
    mac = b""
    with contextlib.suppress(dns.exception.DNSException):
        mac = dns.message.from_wire(asked, keyring=KEY).mac
    try:
        reply = dns.message.from_wire(data, keyring=KEY, request_mac=mac, ignore_trailing=True)
    except dns.exception.DNSException:
        return "malformed"
    words = [dns.rcode.to_text(reply.rcode())]
    if reply.flags & dns.flags.TC:
        return f"{words[0]} TC"
    if not reply.rcode():
        words += dns.flags.to_text(reply.flags & ~dns.flags.QR & ~dns.flags.RD).split()
    records = sorted(record.to_text() for records in reply.answer for record in records)
    records = [re.sub(r"dnsmasq-[^\"]*", "dnsmasq", each) for each in records]
    words += records if len(records) < 4 else [f"{len(records)} records"]
    if reply.question and not asked[12:].startswith(reply.question[0].name.to_wire()):
        words.append("respelled")
    if reply.edns >= 0:
        words += ["edns", *dns.flags.edns_to_text(reply.ednsflags).split()]
        # dnsmasq explains its own errors (RFC 8914), which changes nothing that a client does.
        words += [f"option{each.otype:d}" for each in reply.options if each.otype != 15]
    return " ".join(words + ["signed"] * reply.had_tsig)


@contextlib.contextmanager
def host_mode(forwarding):
    """Yield a guest's namespace, its resolver, and the address from which it asks."""
    with Namespace() as place, Upstream(place) as upstream:
        forwarders = (upstream.forwarder,) * forwarding
        with Host([CLIENT_PORT], PORTS, place, forwarders=forwarders) as host:
            with place.inside():
                wait.until(lambda: host.ask("web") == ["10.0.0.6"], what="the network's names")
            yield place, host.address, "127.0.0.5"


def compare(cases, expected, ours, *, forwarding):
    """Return dnsmasq's reply and ours for each case and transport. See `host_mode` for `ours`."""
    install.apt(*bare_dnsmasq.PACKAGES)
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(Namespace())
        place.ip("link add near up type veth peer name far", "link set far up")
        place.ip(f"address add {GUEST}/32 dev near")
        theirs = stack.enter_context(Upstream(place))
        servers = (f"127.0.0.1#{theirs.port}",) * forwarding
        stack.enter_context(
            bare_dnsmasq.serving(place, "near", NETWORK, PORTS, DhcpSettings(), servers)
        )

        # dnsmasq merges concurrent queries for one name, so those are sent one at a time.
        names = {case: data[12:].partition(b"\0")[0].lower() for case, data in cases.items()}
        turns = {name: threading.Lock() for name in names.values()}

        def ask(side, case, over):
            guest, server, source = [(place, DNSMASQ, GUEST), ours][side]
            # Where silence is expected, a second of it is enough.
            is_silent = expected.get((case, over), ("", ""))[side] == NOTHING or case in NO_QUERY
            turn = turns[names[case]] if (side, over) == (0, "udp") else contextlib.nullcontext()
            with turn, guest.inside():
                reply = dns_peers.exchange(
                    server, cases[case], over, source, 1 if is_silent else 20
                )
            return summary(cases[case], reply)

        # dnsmasq serves 20 connections at once.
        pools = {over: stack.enter_context(ThreadPoolExecutor(16)) for over in ("udp", "tcp")}
        asking = {
            (case, over): [pools[over].submit(ask, side, case, over) for side in (0, 1)]
            for case in cases
            for over in pools
            if over == "tcp" or len(cases[case]) < 1500
        }
        return {key: tuple(each.result() for each in both) for key, both in asking.items()}


def assert_differ_only_as_listed(cases, kept, ours, *, forwarding):
    expected = {
        (case, over): kept.get((case, over)) or kept[case]
        for case, over in itertools.product(cases, ("udp", "tcp"))
        if case in kept or (case, over) in kept
    }
    replies = compare(cases, expected, ours, forwarding=forwarding)
    assert {key: both for key, both in replies.items() if both[0] != both[1]} == expected
    unanswered = {case for (case, _), both in replies.items() if both[1] == NOTHING}
    assert unanswered <= NO_QUERY


@pytest.mark.parametrize(
    ("cases", "forwarding", "kept"),
    [
        pytest.param(QUERIES, True, WITH_FORWARDER, id="odd queries"),
        pytest.param(QUERIES, False, WITHOUT_FORWARDER, id="odd queries, no forwarder"),
        pytest.param(UPSTREAMS, True, ODD_FORWARDER, id="odd forwarders"),
    ],
)
def test_the_replies_differ_only_as_listed(cases, forwarding, kept):
    with host_mode(forwarding) as ours:
        assert_differ_only_as_listed(cases, kept, ours, forwarding=forwarding)
