"""A network's own names, and queries that are forwarded from inside its namespace."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from tests.functional.compute import dns_peers
from tests.functional.compute import test_dns_differential as differential
from tests.functional.compute.dns_cases import PORTS, QUERIES, UPSTREAMS
from tests.functional.compute.dns_peers import OUTSIDE, Upstream
from tests.support import bare_dnsmasq, wait
from tests.support.dhcp_clients import Guest, Namespace
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import qdhcp

SERVER, FORWARDER = "10.0.0.2", "10.0.0.53"
OPTIONS = {
    "dnsmasq_dns_servers": FORWARDER,
    "dnsmasq_txt_record": 'lab.test,hello, two words,"a,b"',
}


def named(address, name):
    return [{"ip_address": address, "hostname": name, "fqdn": f"{name}.openstacklocal."}]


def boot(node, network, name="vm"):
    guest = node.guest(node.port(network, "10.0.0.5", dns_assignment=named("10.0.0.5", name)))
    guest.use("10.0.0.5/24")
    return guest


def forwarder(node, network, address=FORWARDER, **how):
    """A resolver that can be reached only on this network."""
    place = node.guest({"network_id": network, "mac_address": "02:00:00:00:00:53"})
    place.use(f"{address}/{64 if ':' in address else 24}")
    return Upstream(place, at=(address, 53), **how)


def ask(guest, name, kind="A", over="udp", source="", seconds=20):
    with guest.inside():
        reply = dns_peers.exchange((SERVER, 53), dns_peers.query(name, kind), over, source, seconds)
    return reply and dns_peers.outcome(reply)


def compare_with_dnsmasq(node, cases, kept, *, forwarding):
    network = node.network("10.0.0.0/24", "fd00::/64")
    ports = [
        node.neutron.create_port(
            network,
            *(ip.address for ip in each.fixed_ips),
            dns_assignment=[
                {"ip_address": ip.address, "hostname": ip.hostname, "fqdn": ip.fqdn}
                for ip in each.fixed_ips
            ],
        )
        for each in PORTS
    ]
    node.wait_ready(*ports)
    (guest := node.guest(ports[0])).use("10.0.0.5/24")
    with forwarder(node, network):
        ours = guest, (SERVER, 53), "10.0.0.5"
        differential.assert_differ_only_as_listed(cases, kept, ours, forwarding=forwarding)


def test_odd_queries_differ_from_dnsmasq_only_as_in_host_mode(running):
    compare_with_dnsmasq(running, QUERIES, differential.WITH_FORWARDER, forwarding=True)


def test_odd_forwarders_differ_from_dnsmasq_only_as_in_host_mode(running):
    compare_with_dnsmasq(running, UPSTREAMS, differential.ODD_FORWARDER, forwarding=True)


@pytest.mark.long
def test_without_a_forwarder_a_missing_name_is_refused_as_by_dnsmasq(node):
    node.start(dhcp_mode="builtin")
    kept = {k: both for k, both in differential.WITHOUT_FORWARDER.items() if both[1] != "NXDOMAIN"}
    compare_with_dnsmasq(node, QUERIES, kept, forwarding=False)


def test_queries_leave_from_the_dhcp_port_on_changing_source_ports(running):
    guest = boot(running, network := running.network("10.0.0.0/24"))
    with forwarder(running, network) as upstream:
        for number in range(320):
            assert ask(guest, f"n{number}.example.org") == [OUTSIDE]
        # A port carries at most 32 queries. The few sockets must have been used again.
        assert len({each.port for each in upstream.received}) >= 9
        assert len(ask(guest, "big.example.org", over="tcp")) == 200
        sources = {(each.address, each.over) for each in upstream.received}
        assert sources == {(SERVER, "udp"), (SERVER, "tcp")}


def test_networks_with_the_same_addresses_share_no_names_and_no_cached_answers(running):
    red, blue = (running.network("10.0.0.0/24") for _ in range(2))
    first, second = boot(running, red, "red"), boot(running, blue, "blue")
    with forwarder(running, red) as reds, forwarder(running, blue, always="absent") as blues:
        reds.ttl = blues.ttl = 300
        for over in "udp", "tcp":
            for name, kind, expected in [
                ("red", "A", [["10.0.0.5"], "NXDOMAIN"]),
                ("blue.openstacklocal", "A", ["NXDOMAIN", ["10.0.0.5"]]),
                (
                    "5.0.0.10.in-addr.arpa",
                    "PTR",
                    [["red.openstacklocal."], ["blue.openstacklocal."]],
                ),
                ("www.example.org", "A", [[OUTSIDE], "NXDOMAIN"]),
            ]:
                assert [ask(each, name, kind, over) for each in (first, second)] == expected
        for upstream in reds, blues:
            assert [each.name for each in upstream.received].count("www.example.org.") == 1


def test_a_ports_name_follows_its_changes_and_hides_a_cached_denial(running):
    guest = boot(running, network := running.network("10.0.0.0/24"))
    with forwarder(running, network) as upstream:
        upstream.ttl = 300
        assert ask(guest, "web") == "NXDOMAIN"
        port = running.port(network, "10.0.0.6", dns_assignment=named("10.0.0.6", "web"))
        assert ask(guest, "web") == ["10.0.0.6"]
        running.change(port, dns_assignment=named("10.0.0.6", "db"))
        assert (ask(guest, "web"), ask(guest, "db")) == ("NXDOMAIN", ["10.0.0.6"])
        running.neutron.remove_port(port)
        wait.until(lambda: ask(guest, "db") == "NXDOMAIN")


def test_the_txt_record_is_the_same_as_dnsmasqs(running):
    argv = [f"--txt-record={OPTIONS['dnsmasq_txt_record']}"]
    with (
        Namespace() as place,
        Guest("02:00:00:00:00:05", place) as guest,
        bare_dnsmasq.serving(place, guest.outer, dns_peers.NETWORK, [], DhcpSettings(), (), argv),
    ):
        guest.use("10.0.0.5/24")
        [theirs] = ask(guest, "lab.test", "TXT")
    assert theirs.startswith('"hello" ')
    guest = boot(running, running.network("10.0.0.0/24"))
    for over in "udp", "tcp":
        assert ask(guest, "Lab.Test", "TXT", over) == [theirs]


def test_each_address_of_the_dhcp_port_answers_but_only_the_networks_own_senders(running):
    network = running.network("10.0.0.0/24", "10.0.1.0/24", "fd00::/64")
    guest = boot(running, network)
    # It is also the router, with 192.0.2.5 behind it.
    guest.use("10.0.0.1/24", "10.0.1.1/24", "fd00::77/64", "192.0.2.5/32")
    for server in SERVER, "10.0.1.2", "fd00::2":
        assert guest.resolve(server, "vm") == ["10.0.0.5"]
    dropped = running.metric("host_dns_queries_total", "dropped")
    assert ask(guest, "vm", source="192.0.2.5", seconds=0.1) is None
    wait.until(lambda: running.metric("host_dns_queries_total", "dropped") == dropped + 1)
    with guest.inside(), dns_peers.connect((SERVER, 53), "tcp", "192.0.2.5", 5) as connection:
        assert dns_peers.read_frame(connection) is None
    # An operator asks from inside the namespace.
    assert ask(qdhcp(network), "vm") == ["10.0.0.5"]


def test_a_forwarder_at_the_agents_own_address_causes_no_loop(running):
    with running.neutron.quiet():
        network = running.network("10.0.0.0/24")
        running.neutron.create_port(
            network, FORWARDER, device_owner=DHCP_OWNER, device_id="reserved_dhcp_port"
        )
    running.neutron.cast("network_create_end", network={"id": network})
    guest = boot(running, network)
    assert running.server_address(network) == FORWARDER
    refusals = running.metric("drops_total", "dns_open_queries")
    with guest.inside():
        reply = dns_peers.exchange((FORWARDER, 53), dns_peers.query("www.example.org"))
    assert dns_peers.outcome(reply) == "REFUSED"
    assert running.metric("drops_total", "dns_open_queries") == refusals


def test_a_network_with_a_silent_forwarder_holds_up_no_other(running):
    stuck, healthy = (running.network("10.0.0.0/24") for _ in range(2))
    waiting, other = boot(running, stuck), boot(running, healthy)
    with (
        forwarder(running, stuck) as slow,
        forwarder(running, healthy),
        ThreadPoolExecutor(40) as pool,
    ):
        held = [
            pool.submit(ask, waiting, f"held.n{number}.example.org", "A", over)
            for number, over in enumerate(["udp", "tcp"] * 20)
        ]
        wait.until(lambda: len(slow.names()) == len(held))
        assert ask(other, "a.example.org") == ask(other, "b.example.org", over="tcp") == [OUTSIDE]
        slow.release()
        assert [each.result() for each in held] == [[OUTSIDE]] * len(held)


@pytest.mark.long
@pytest.mark.parametrize(("address", "source"), [(FORWARDER, SERVER), ("fd00::53", "fd00::2")])
def test_the_hosts_resolvers_are_asked_from_inside_the_namespace(node, address, source):
    (conf := node.folder / "resolv.conf").write_text(f"search example.org\nnameserver {address}\n")
    script = f'mount --bind {conf} /etc/resolv.conf && exec "$@"'
    prefix = ["unshare", "--mount", "--propagation=slave", "sh", "-c", script, "-"]
    node.start(dhcp_mode="builtin", dnsmasq_local_resolv=True, prefix=prefix)
    guest = boot(node, network := node.network("10.0.0.0/24", "fd00::/64"))
    with forwarder(node, network, address) as upstream:
        for number in range(320):
            assert ask(guest, f"n{number}.example.org") == [OUTSIDE]
        assert len({each.port for each in upstream.received}) >= 9
        assert ask(guest, "a.example.org", over="tcp") == [OUTSIDE]
        assert {each.address for each in upstream.received} == {source}
