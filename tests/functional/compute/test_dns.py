"""DNS for guests: the names of their own network only, and forwarding where it is allowed."""

import contextlib
import socketserver
import threading
import time
from unittest import mock

import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.reversename
import dns.rrset
import pytest

from metadata_proxy.protocols.dns.zone_cache import REFETCH_SECONDS
from tests.functional.compute import dns_peers
from tests.lab import install
from tests.support import wait
from tests.support.compute_host import SERVER_V4, SERVER_V6
from tests.support.dhcp_clients import DEVICE

ELSEWHERE = {"binding:host_id": "node-2"}
EVERY_WAY = pytest.mark.parametrize(
    "way", [(server, over) for server in (SERVER_V4, SERVER_V6) for over in ("udp", "tcp")], ids=str
)


def ask(vm, name, kind="A", way=(SERVER_V4, "udp")):
    """Return the reply's records as text, or the name of its error code."""
    server, over = way
    name = dns.reversename.from_address(name) if kind == "PTR" else name
    with vm.inside():
        reply = getattr(dns.query, over)(dns.message.make_query(name, kind), server, timeout=10)
    if reply.rcode() or reply.flags & dns.flags.TC:
        return dns.rcode.to_text(reply.rcode()) if reply.rcode() else "truncated"
    return sorted(record.to_text() for records in reply.answer for record in records)


def named(name, *addresses):
    fields = {"hostname": name, "fqdn": f"{name}.openstacklocal."}
    return {"dns_assignment": [{"ip_address": each, **fields} for each in addresses]}


def tenant(site, name):
    """Return a guest whose network has a port with this name on another host."""
    network, far = site.network("10.0.0.0/24", "2001:db8::/64"), ("10.0.0.6", "2001:db8::6")
    site.port(network, *far, **named(name, *far), **ELSEWHERE)
    return site.boot(network, "10.0.0.5", "2001:db8::5").configure()


def tenant_with_names(site, name):
    """Like `tenant`, but wait for the network's names. On a busy machine, early queries fail."""
    vm = tenant(site, name)
    wait.until(lambda: ask(vm, name) == ["10.0.0.6"], what="the network's names")
    return vm


def fetches(site, vm):
    return site.neutron.lookups.count({"network_id": [vm.port["network_id"]]})


@pytest.fixture(scope="module")
def red(running):
    return tenant_with_names(running, "red")


@pytest.fixture(scope="module")
def blue(running):
    vm = tenant_with_names(running, "blue")
    vm.run("ethtool", "-K", DEVICE, "tx", "on")  # As virtio does: checksums are left unfinished.
    return vm


@EVERY_WAY
def test_guest_resolves_only_the_names_of_its_own_network(red, blue, way):
    for vm, own, other in (red, "red", "blue"), (blue, "blue", "red"):
        assert ask(vm, f"{own}.openstacklocal", "A", way) == ["10.0.0.6"]
        assert ask(vm, own.upper(), "AAAA", way) == ["2001:db8::6"]
        assert ask(vm, own, "MX", way) == []
        for address in "10.0.0.6", "2001:db8::6":
            assert ask(vm, address, "PTR", way) == [f"{own}.openstacklocal."]
        assert ask(vm, f"{other}.openstacklocal", "A", way) == "NXDOMAIN"
        assert ask(vm, "www.example.org", "A", way) == "REFUSED"


def test_replies_keep_the_dnssec_flags_and_refuse_a_later_edns(red):
    def reply_to(**how):
        with red.inside():
            return dns.query.udp(dns.message.make_query("red", "A", **how), SERVER_V4, timeout=10)

    plain, validating = reply_to(use_edns=0), reply_to(want_dnssec=True, flags=dns.flags.CD)
    assert (plain.flags & dns.flags.CD, plain.ednsflags) == (0, 0)
    assert (validating.flags & dns.flags.CD, validating.ednsflags) == (dns.flags.CD, dns.flags.DO)
    assert reply_to(use_edns=1).rcode() == dns.rcode.BADVERS


def test_names_are_fetched_at_the_first_query_and_not_at_each_miss(running):
    vm = tenant(running, "green")
    assert fetches(running, vm) == 0
    wait.until(lambda: ask(vm, "absent") == "NXDOMAIN", what="the first fetch")
    assert {ask(vm, f"absent-{n}") for n in range(100)} == {"NXDOMAIN"}
    assert 1 <= fetches(running, vm) <= 3


@pytest.mark.long
def test_search_list_misses_do_not_refetch_the_names(running):
    vm = tenant(running, "white")
    wait.until(lambda: ask(vm, "www.example.org.openstacklocal") == "NXDOMAIN")
    running.wait_for_fanouts()
    running.port(vm.port["network_id"], "10.0.0.7", **named("new", "10.0.0.7"), **ELSEWHERE)
    past_the_rate_limit = time.monotonic() + REFETCH_SECONDS + 1
    while time.monotonic() < past_the_rate_limit:
        assert ask(vm, "www.example.org.openstacklocal") == "NXDOMAIN"
        time.sleep(0.1)
    assert fetches(running, vm) == 1
    assert ask(vm, "new") == ["10.0.0.7"]


@pytest.mark.long
def test_names_follow_ports_added_and_removed_on_other_hosts(running, red):
    network = red.port["network_id"]
    assert ask(red, "red") == ["10.0.0.6"]
    new = running.port(network, "10.0.0.7", **named("new", "10.0.0.7"), **ELSEWHERE)
    wait.until(lambda: ask(red, "new") == ["10.0.0.7"], interval=0.1)
    running.neutron.remove_port(new)
    wait.until(lambda: ask(red, "new") == "NXDOMAIN", interval=0.1)


def test_unknown_name_gives_servfail_while_neutron_is_down(running):
    vm = tenant(running, "grey")
    with running.neutron.failing():
        assert ask(vm, "grey") == "SERVFAIL"
        assert ask(vm, "host-10-0-0-5") == ["10.0.0.5"]


def serve_upstream(site, port, address):
    """Run a forwarder that answers with `address`, or REFUSED if None. Return the names asked."""
    asked = []

    def answer(data, max_bytes):
        reply = dns.message.make_response(dns.message.from_wire(data))
        asked.append(name := reply.question[0].name.to_text())
        many = [f"192.0.2.{n}" for n in range(100)] if name.startswith("many.") else [address]
        if address:
            reply.answer.append(dns.rrset.from_text_list(name, 60, "IN", "A", many))
        else:
            reply.set_rcode(dns.rcode.REFUSED)
        return reply.to_wire(max_size=max_bytes, prefer_truncation=True)

    class Datagram(socketserver.DatagramRequestHandler):
        def handle(self):
            self.wfile.write(answer(self.packet, 1232))

    class Stream(socketserver.StreamRequestHandler):
        def handle(self):
            reply = answer(self.rfile.read(int.from_bytes(self.rfile.read(2))), 2**16 - 1)
            self.wfile.write(len(reply).to_bytes(2) + reply)

    for kind, handler in (socketserver.UDPServer, Datagram), (socketserver.TCPServer, Stream):
        with site.host.inside():
            server = site.enter_context(kind(("127.0.0.1", port), handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        site.callback(server.shutdown)
    return asked


def test_queries_are_forwarded_by_domain_and_past_a_refusing_forwarder(site):
    general, special = (
        serve_upstream(site, 5301, "192.0.2.1"),
        serve_upstream(site, 53, "192.0.2.2"),
    )
    refusing = serve_upstream(site, 5302, None)
    site.broker.chmod(0o777)
    servers = "127.0.0.1#5302,127.0.0.1#5301,/corp.example/127.0.0.1"
    site.start("dhcp", dnsmasq_dns_servers=servers, metadata_proxy_user="nobody")
    vm = tenant_with_names(site, "red")
    for server in SERVER_V4, SERVER_V6:
        for over in "udp", "tcp":
            assert ask(vm, "www.example.org", "A", (server, over)) == ["192.0.2.1"]
            assert ask(vm, "www.corp.example", "A", (server, over)) == ["192.0.2.2"]
            assert ask(vm, "red", "A", (server, over)) == ["10.0.0.6"]
    assert (set(general), set(special)) == ({"www.example.org."}, {"www.corp.example."})
    assert len(refusing) == 1, "a forwarder that refuses goes to the back"
    assert ask(vm, "many.example.org") == "truncated"
    assert len(ask(vm, "many.example.org", "A", (SERVER_V4, "tcp"))) == 100


def test_nothing_is_forwarded_by_default(running, red):
    asked = serve_upstream(running, 53, "192.0.2.1")
    assert (ask(red, "www.example.org"), asked) == ("REFUSED", [])


def forwarding_to(site, **options):
    upstream = site.enter_context(dns_peers.Upstream(site.host))
    site.start(dnsmasq_dns_servers=f"127.0.0.1#{upstream.port}", **options)
    return upstream


def test_routed_forwards_only_behind_a_router_with_an_external_gateway(site):
    upstream = forwarding_to(site, host_dns_forwarding="routed")
    guests = {}
    for name in "isolated", "internal", "external":
        network = site.network("10.0.0.0/24")
        if name != "isolated":
            site.neutron.add_router(network, "10.0.0.1", external=name == "external")
        guests[name] = site.boot(network, "10.0.0.5").configure()
    for over in "udp", "tcp":
        got = {n: ask(vm, f"{n}.example.org", "A", (SERVER_V4, over)) for n, vm in guests.items()}
        assert got == {"isolated": "REFUSED", "internal": "REFUSED", "external": ["192.0.2.1"]}
    assert ask(guests["isolated"], "host-10-0-0-5") == ["10.0.0.5"]
    assert upstream.names() == {"external.example.org."}


def test_networks_with_the_same_addresses_have_separate_caches(site):
    upstream = forwarding_to(site, host_dns_cache_kib=8)
    upstream.ttl, project = 600, {"project_id": "one-project"}
    red, blue = (
        site.boot(site.network("10.0.0.0/24"), "10.0.0.5", **project).configure() for _ in range(2)
    )
    assert ask(red, "www.example.org") == ["192.0.2.1"]
    with mock.patch.object(upstream, "_always", "absent"):
        assert ask(blue, "www.example.org") == "NXDOMAIN"
        for number in range(30):
            ask(blue, f"www.{number}.example.org")
        assert ask(red, "www.example.org") == ["192.0.2.1"]
    assert ask(blue, "www.example.org") == ["192.0.2.1"], "its own names have displaced the denial"
    wait.until(lambda: site.metric("host_dns_queries_total", "cached") == 1, what="the metric")


def test_dns_flood_with_1024_descriptors_leaves_other_guests_served(site):
    upstream = forwarding_to(site, prefix=["prlimit", "--nofile=1024:1024"])
    greedy, modest = tenant_with_names(site, "red"), tenant_with_names(site, "blue")
    asked = len(upstream.names())
    with contextlib.ExitStack() as stack, greedy.inside():
        for number in range(300):
            client = stack.enter_context(dns_peers.connect((SERVER_V4, 53), "tcp"))
            queries = (dns_peers.query(f"held.{number}.{n}.example.org") for n in range(4))
            with contextlib.suppress(ConnectionError):
                client.sendall(b"".join(map(dns_peers.framed, queries)))
        wait.until(lambda: len(upstream.names()) >= asked + 256, what="the open queries")
        assert max(each.num_fds() for each in site.agent.children()) < 300
        for over in "udp", "tcp":
            assert ask(modest, "www.example.org", "A", (SERVER_V4, over)) == ["192.0.2.1"]
        assert modest.fetch().status == 200


def test_burst_within_the_rate_limit_is_answered_in_full(site):
    # A forwarder in this process would fall behind on a busy machine. dnsmasq ends with the
    # namespace.
    install.apt("dnsmasq-base")
    alone = ["--conf-file=/dev/null", "--pid-file=", "--no-resolv", "--no-hosts"]
    site.host.run("dnsmasq", *alone, "--port=5353", "--address=/example.org/192.0.2.1")
    site.start(dnsmasq_dns_servers="127.0.0.1#5353")
    vm = tenant_with_names(site, "red")
    with vm.inside(), dns_peers.connect((SERVER_V4, 53), "udp") as client:
        for name, address in ("red", "10.0.0.6"), ("www.example.org", "192.0.2.1"):
            # Send as many at once as the limit on open queries allows.
            for _ in range(2):
                for _ in range(256):
                    client.send(dns_peers.query(name))
                assert [dns_peers.outcome(client.recv(512)) for _ in range(256)] == [
                    [address]
                ] * 256
