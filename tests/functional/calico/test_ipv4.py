"""DHCPv4 and DNS on routed taps, with metadata left to Felix."""

import http.server
import ipaddress
import socket
import threading

import dns.message
import dns.query
import pytest

from tests.support import dhcp_probe, wait
from tests.support.calico_deployment import ack, set_up, wait_offered
from tests.support.running_client import CLIENTS, RunningClient

OPTIONS = {"dhcp_renewal_time": 3, "dns_domain": "cloud.example"}


def addresses(data):
    return [socket.inet_ntoa(data[at : at + 4]) for at in range(0, len(data), 4)]


def routes(reply, code=121):
    def destination(each):
        return ipaddress.ip_network((each[1:-4].ljust(4, b"\0"), each[0]))

    found = dhcp_probe.routes(reply.get(code, b""))
    return {str(destination(each)): socket.inet_ntoa(each[-4:]) for each in found}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_leases_renews_resolves_and_reaches_its_neighbour(running, client):
    prefix = f"10.1.{CLIENTS.index(client)}"
    network = running.network(f"{prefix}.0/24")
    neighbour = set_up(running.boot(network, f"{prefix}.6", fqdn="db.cloud.example."))
    vm = running.boot(network, f"{prefix}.5")
    with RunningClient(vm, client, "eth0") as leases:
        assert leases.resolvers("eth0") == [f"{prefix}.1"]
        leases.wait_for_renewals()
        assert vm.resolve(f"{prefix}.1", "db.cloud.example") == [f"{prefix}.6"]
        with neighbour.inside():
            server = socket.create_server((f"{prefix}.6", 22))
        with server, vm.connect(f"{prefix}.6", 22) as connection:
            assert connection.getsockname()[0] == f"{prefix}.5"


def test_the_lease_has_the_subnets_values_and_the_gateway_as_its_server(running):
    vm = running.boot(running.network("10.2.0.0/23"), "10.2.0.5")
    reply = ack(vm)
    assert reply["address"] == "10.2.0.5"
    assert [addresses(reply[code]) for code in (54, 3, 6)] == [["10.2.0.1"]] * 3
    assert addresses(reply[1]) == ["255.255.254.0"]
    assert (reply[12], reply[15]) == (b"host-10-2-0-5", b"cloud.example")
    assert "169.254.169.254/32" not in routes(reply)


def test_the_host_name_is_the_first_label_of_the_fqdn(running):
    vm = running.boot(running.network("10.3.0.0/24"), "10.3.0.5", fqdn="web.cloud.example.")
    assert ack(vm)[12] == b"web"


def test_host_routes_come_with_the_default_route(running):
    route = {"destination": "198.51.100.0/24", "nexthop": "10.4.0.9"}
    running.neutron.add_subnet(network := running.network(), "10.4.0.0/24", host_routes=[route])
    reply = ack(running.boot(network, "10.4.0.5"))
    wanted = {"198.51.100.0/24": "10.4.0.9", "0.0.0.0/0": "10.4.0.1"}
    assert routes(reply) == routes(reply, 249) == wanted


def test_the_mtu_follows_the_taps(running):
    vm = running.boot(running.network("10.5.0.0/24"), "10.5.0.5")
    assert int.from_bytes(ack(vm)[26]) == 1500
    running.host.ip(f"link set {vm.outer} mtu 1440")
    wait.until(lambda: int.from_bytes(ack(vm)[26]) == 1440, what="the new MTU")


def test_an_allowed_address_pair_is_never_leased(running):
    pairs = [{"ip_address": "10.6.0.2"}, {"ip_address": "203.0.113.0/28"}]
    vm = running.boot(running.network("10.6.0.0/24"), "10.6.0.5", allowed_address_pairs=pairs)
    assert ack(vm)["address"] == "10.6.0.5"


def test_a_subnet_without_a_gateway_is_served_from_a_link_local_address(running):
    running.neutron.add_subnet(network := running.network(), "10.7.0.0/24", gateway_ip=None)
    vm = running.boot(network, "10.7.0.5")
    with RunningClient(vm, "dhclient", "eth0") as leases:
        [resolver] = leases.resolvers("eth0")
        assert ipaddress.ip_address(resolver).is_link_local
        assert vm.resolve(resolver, "host-10-7-0-5") == ["10.7.0.5"]
        leases.wait_for_renewals()
    assert 3 not in ack(vm)


@pytest.mark.parametrize("over", ["udp", "tcp"])
def test_only_this_hosts_guests_on_the_same_network_have_names(running, over):
    prefix = f"10.8.{int(over == 'tcp')}"
    own, other = running.network(f"{prefix}.0/24"), running.network(f"{prefix}.0/24")
    running.port(own, f"{prefix}.6", fqdn="near.cloud.example.")
    running.port(own, f"{prefix}.7", fqdn="far.cloud.example.", **{"binding:host_id": "node-2"})
    running.port(other, f"{prefix}.8", fqdn="alien.cloud.example.")
    vm = set_up(running.boot(own, f"{prefix}.5"))

    def ask(name):
        with vm.inside():
            query = dns.message.make_query(f"{name}.cloud.example", "A")
            reply = getattr(dns.query, over)(query, f"{prefix}.1", timeout=10)
        return [each.to_text() for records in reply.answer for each in records]

    assert [ask(each) for each in ("near", "far", "alien")] == [[f"{prefix}.6"], [], []]


def test_metadata_reaches_felixs_nova_from_the_guests_own_address(running):
    class Nova(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(body := self.client_address[0].encode()))
            self.end_headers()
            self.wfile.write(body)

    with running.host.inside():
        nova = http.server.HTTPServer(("127.0.0.1", 8775), Nova)
    running.host.pass_metadata_to(8775)
    vm = running.boot(running.network("10.9.0.0/24"), "10.9.0.5")
    with nova, RunningClient(vm, "dhclient", "eth0"):
        threading.Thread(target=nova.handle_request, daemon=True).start()
        assert vm.fetch().body == b"10.9.0.5"


def test_other_traffic_to_the_gateway_is_left_to_the_host(running):
    vm = set_up(running.boot(running.network("10.10.0.0/24"), "10.10.0.5"))
    running.host.ip("address add 10.10.0.1/32 dev lo")
    with running.host.inside():
        server = socket.create_server(("10.10.0.1", 22))
    with server, vm.connect("10.10.0.1", 22):
        assert server.accept()[1][0] == "10.10.0.5"
    assert vm.resolve("10.10.0.1", "host-10-10-0-5") == ["10.10.0.5"]


@pytest.mark.parametrize("first", ["tap", "endpoint"])
def test_a_migrating_guest_is_served_where_tap_and_endpoint_meet(running, first):
    address = f"10.11.0.{5 + (first == 'tap')}"
    away = running.port(running.network("10.11.0.0/24"), address, **{"binding:host_id": "node-2"})
    if first == "tap":
        wait_offered(vm := running.host.plug(away), None)
    here = running.neutron.write_port(away, **{"binding:host_id": "node-1"})
    if first == "endpoint":
        vm = running.host.plug(here)
    wait_offered(vm, address)
    running.neutron.delete_port(here)
    wait_offered(vm, None)
    vm.unplug()
