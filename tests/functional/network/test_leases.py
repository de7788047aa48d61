"""Real clients get and renew their leases, and a freed address goes to its next owner."""

import socket

import pytest
from dpkt import dhcp

from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.dhcp_clients import CLIENTS, DEVICE, offered
from tests.support.network_node import address, option, qdhcp

V4, V6 = "10.0.0.0/24", "fd00:1::/64"


def take(node, port, *options):
    wanted = (dhcp.DHCP_OPT_REQ_IP, socket.inet_aton(address(port)))
    server = (dhcp.DHCP_OPT_SERVER_ID, socket.inet_aton(node.server_address(port["network_id"])))
    reply = node.ask(port, kind=dhcp.DHCPREQUEST, options=[wanted, server, *options])
    assert offered(reply) == address(port)
    node.ask(port, options=options)  # The lease file is written before the next answer.


@pytest.fixture(scope="module")
def dual(running):
    return running.network(V4, V6)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_gets_its_leases_and_names(running, dual, client):
    number = 10 + CLIENTS.index(client)
    v4, v6 = f"10.0.0.{number}", f"fd00:1::{number}"
    names = [{"ip_address": ip, "hostname": client, "fqdn": f"{client}.test."} for ip in (v4, v6)]
    guest = running.guest(running.port(dual, v4, v6, dns_assignment=names))
    servers = {version: running.server_address(dual, version) for version in (4, 6)}
    lease = guest.lease(client)
    assert (lease.address, lease.hostname) == (v4, client)
    assert (lease.routers, lease.resolvers) == (["10.0.0.1"], [servers[4]])
    if client != "udhcpc":  # It knows only IPv4.
        lease = guest.lease(client, 6)
        assert (lease.address, lease.resolvers) == (v6, [servers[6]])
    guest.use(f"{v4}/24", f"{v6}/64")
    assert guest.resolve(servers[4], f"{client}.test") == [v4]
    assert guest.resolve(servers[6], f"{client}.test", "AAAA") == [v6]


def test_unknown_mac_is_offered_nothing(running, dual):
    port = running.port(dual, "10.0.0.20")
    assert running.ask(port | {"mac_address": "fa:16:3e:ff:ff:ff"}, seconds=0.5) is None
    running.assert_offered(port)


def test_host_routes_keep_the_default_route(running):
    network = running.network()
    routes = [{"destination": "192.0.2.0/24", "nexthop": "10.0.0.9"}]
    running.neutron.add_subnet(network, V4, host_routes=routes)
    asked = [(dhcp.DHCP_OPT_PARAM_REQ, bytes([3, 121, 249]))]
    given = dict(running.ask(running.port(network, "10.0.0.5"), options=asked).opts)
    assert given[121] == given[249] == bytes([24, 192, 0, 2, 10, 0, 0, 9, 0, 10, 0, 0, 1])
    assert (given[3], given[26]) == (bytes([10, 0, 0, 1]), (1450).to_bytes(2))


def test_leases_are_renewed_after_dnsmasq_restarts(running):
    network = running.network(V4, V6)
    port = running.port(network, "10.0.0.5", "fd00:1::5")
    guest = running.guest(port)
    guest.lease("udhcpc")
    server_id = guest.lease("dhclient", 6)["dhcp6_server_id"]
    guest.use("10.0.0.5/24")
    old = running.daemon(network)
    running.neutron.add_subnet(network, "10.0.1.0/24")
    running.port(network, "10.0.1.5")
    assert running.daemon(network) != old
    assert "fd00:1::5" in running.leases(network)
    reply = guest.ask(DEVICE, guest.mac, dhcp.DHCPREQUEST, address="10.0.0.5")
    assert dict(reply.opts)[dhcp.DHCP_OPT_MSGTYPE] == bytes([dhcp.DHCPACK])
    assert guest.lease("dhcpcd", 4).address == offered(reply) == "10.0.0.5"
    duid = bytes(int(part, 16) for part in server_id.split(":")).hex(":")
    assert f"duid {duid}" in running.file(network, "leases").read_text()


@pytest.mark.parametrize("delete_is_lost", [False, True])
def test_the_next_owner_gets_a_leased_address(running, delete_is_lost):
    network, addresses = running.network(V4, V6), ("10.0.0.5", "fd00:1::5")
    first = running.port(network, *addresses)
    take(running, first, (dhcp.DHCP_OPT_CLIENT_ID, b"\0own"))
    running.guest(first).lease("dhcpcd", 6)
    dnsmasq = running.daemon(network)
    wait.until(lambda: set(running.leases(network)) == set(addresses))
    if delete_is_lost:
        running.neutron.delete_port(first["id"])
    else:
        running.neutron.remove_port(first)
        wait.until(lambda: not running.leases(network), what="both releases")
    heir = running.port(network, *addresses)
    running.assert_offered(heir)
    assert running.guest(heir).lease("dhcpcd", 6).address == "fd00:1::5"
    assert running.daemon(network) == dnsmasq


def test_a_crash_before_the_release_does_not_leave_the_old_lease(running):
    network = running.network(V6)
    first = running.port(network, "fd00:1::5")
    running.guest(first).lease("dhcpcd", 6)
    wait.until(lambda: running.leases(network))
    dnsmasq = running.freeze(network)
    running.neutron.change_port(first, mac_address=(mac := "fa:16:3e:bb:bb:bb"))
    wait.until(lambda: mac in running.file(network, "host").read_text())
    running.agent.child(DHCP_WORKER).kill()
    running.neutron.ready.clear()
    dnsmasq.resume()
    running.wait_ready(first)
    assert running.leases(network) == {}
    assert running.guest(first | {"mac_address": mac}).lease("dhcpcd", 6).address == "fd00:1::5"


def test_a_lost_release_is_sent_again(running):
    network = running.network(V4)
    first = running.port(network, "10.0.0.5")
    take(running, first)
    dnsmasq = running.daemon(network)
    rules = """table ip t { chain c { type filter hook input priority 0
        iif lo udp dport 67 numgen inc mod 1000 == 0 counter drop; }; }"""
    qdhcp(network).run("nft", "-f", "-", input=rules)
    running.neutron.remove_port(first)
    running.assert_offered(running.port(network, "10.0.0.5"))
    assert "packets 1 " in qdhcp(network).run("nft", "list", "ruleset")
    assert running.daemon(network) == dnsmasq


def test_only_a_client_id_set_on_the_port_causes_a_release(running):
    network = running.network(V4)
    own_id = running.port(network, "10.0.0.5")
    given_id = running.port(network, "10.0.0.6", **option("client-id", "first"))
    take(running, own_id, (dhcp.DHCP_OPT_CLIENT_ID, b"\0windows"))
    take(running, given_id, (dhcp.DHCP_OPT_CLIENT_ID, b"first"))
    before = running.leases(network)
    assert set(before) == {"10.0.0.5", "10.0.0.6"}
    running.port(network, "10.0.0.7")
    assert running.leases(network) == before
    running.change(given_id, **option("client-id", "second"))
    assert running.leases(network) == {"10.0.0.5": before["10.0.0.5"]}


@pytest.mark.parametrize(
    ("name", "value"),
    [("tftp-server", "a\n3,6.6.6.6"), ("client-id", "a\n6.6.6.6"), ("3,6.6.6.6\n66", "a")],
)
def test_a_line_break_in_an_option_reaches_no_file(running, dual, name, value):
    port = running.port(dual, "10.0.0.30", **option(name, value))
    running.assert_offered(port)
    for file in "host", "opts", "addn_hosts":
        assert "6.6.6.6" not in running.file(dual, file).read_text()
    wait.until(lambda: f"Port {port['id']}: skipped" in running.agent.output)
    running.neutron.remove_port(port)


def test_late_casts_change_nothing(running):
    network = running.network(V4)
    old, deleted = running.port(network, "10.0.0.5"), running.port(network, "10.0.0.6")
    new = running.change(old, mac_address="fa:16:3e:aa:aa:aa")
    running.neutron.remove_port(deleted)
    running.neutron.cast("port_update_end", port=old)
    running.neutron.cast("port_update_end", port=deleted)
    running.port(network, "10.0.0.7")
    running.assert_offered(new)
    hosts = running.file(network, "host").read_text()
    assert old["mac_address"] not in hosts
    assert deleted["mac_address"] not in hosts


def test_a_reload_after_answering_a_tagged_host_leaves_it_served(running):
    """Debian's dnsmasq 2.90 can crash on that reload."""
    network = running.network(V4, V6)
    tagged = running.port(network, "10.0.0.5", "fd00:1::5", **option("tftp-server", "10.0.0.9"))
    guest = running.guest(tagged)
    for number in range(6, 9):
        take(running, tagged)
        assert guest.lease("dhcpcd", 6).address == "fd00:1::5"
        running.assert_offered(running.port(network, f"10.0.0.{number}"), tagged)
