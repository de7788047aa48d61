"""Public reports about Calico's DHCP agent. Each test is named after what must hold."""

import contextlib
import socket
import socketserver
import threading

import pytest

from tests.support import guest, wait
from tests.support.agent import DHCP_WORKER
from tests.support.calico_deployment import ack, wait_offered

OPTIONS = {"calico.etcd_timeout": 2}


def test_two_networks_can_share_a_cidr_and_lose_one(running):
    """projectcalico/calico#13364"""
    first, second = (running.boot(running.network("10.1.0.0/24"), f"10.1.0.{n}") for n in (5, 6))
    assert (ack(first)["address"], ack(second)["address"]) == ("10.1.0.5", "10.1.0.6")
    running.neutron.delete_port(first.port)
    running.neutron.delete_subnet(*running.neutron.subnets_of(first.port["network_id"]))
    first.unplug()
    third = running.boot(running.network("10.1.0.0/24"), "10.1.0.5")
    assert (ack(second)["address"], ack(third)["address"]) == ("10.1.0.6", "10.1.0.5")


def test_a_subnet_that_is_replaced_unseen_is_offered(running):
    """projectcalico/calico#13368"""
    vm = running.boot(network := running.network("10.2.0.0/24"), "10.2.0.5")
    with running.cut_off():
        running.neutron.delete_subnet(*running.neutron.subnets_of(network))
        running.neutron.add_subnet(network, "10.2.0.0/24", gateway_ip="10.2.0.254")
        running.etcd.compact()
    wait.until(lambda: ack(vm).get(3) == socket.inet_aton("10.2.0.254"), 60, "the new gateway")


def test_equal_values_change_no_rule_and_lose_no_request(running):
    """projectcalico/calico#6782"""
    vm = running.boot(network := running.network("10.3.0.0/24"), "10.3.0.5")
    ruleset = "nft", "--stateless", "--handle", "list", "ruleset"
    ack(vm)
    before = running.host.run(*ruleset)
    with guest.Load(lambda: vm.wire.offered(vm.mac, 20, resend=20), 1, 0.05) as load:
        for _ in range(3):
            syncs = running.metric("dhcp_syncs_total", "done")
            running.neutron.update_subnet(*running.neutron.subnets_of(network))
            running.neutron.write_port(vm.port)
            wait.until(lambda n=syncs: running.metric("dhcp_syncs_total", "done") > n)
    assert {*load.outcomes} == {"10.3.0.5"}
    assert running.host.run(*ruleset) == before


def test_a_network_whose_only_port_comes_and_goes_serves_the_next(running):
    """projectcalico/calico#6771"""
    network = running.network("10.4.0.0/24")
    for _ in range(30):
        running.neutron.delete_port(running.port(network, "10.4.0.5"))
    assert ack(running.boot(network, "10.4.0.5"))["address"] == "10.4.0.5"


def test_neither_neutron_nor_a_broker_is_used(running):
    """projectcalico/calico#9216"""
    running.wait_synced()
    roles = {
        each.cmdline()[0].partition(": ")[2].split(" (")[0].strip()
        for each in running.agent.children()
    }
    assert roles - {"privileged helper"} == {"dhcp worker", "health", "log writer"}
    sockets = running.host.run("ss", "-Htn").splitlines()
    assert sockets
    own = {running.etcd.port, running.health_port}
    assert [line for line in sockets if not any(f":{port} " in line + " " for port in own)] == []


def test_new_dns_servers_are_offered(running):
    """projectcalico/calico#2421"""
    vm = running.boot(network := running.network("10.5.0.0/24"), "10.5.0.5")
    assert ack(vm)[6] == socket.inet_aton("10.5.0.1")
    [subnet] = running.neutron.subnets_of(network)
    running.neutron.update_subnet(subnet, dns_nameservers=["192.0.2.53"])
    wait.until(lambda: ack(vm)[6] == socket.inet_aton("192.0.2.53"), what="the new server")


@contextlib.contextmanager
def in_place_of_etcd(site, reply):
    """Send these bytes to each client. With None, keep silent."""
    asked, done = threading.Event(), threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(2**16)
            asked.set()
            done.wait() if reply is None else self.request.sendall(reply)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    with site.cut_off():
        with site.host.inside():
            server = Server(("127.0.0.1", site.etcd.port), Handler)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield asked
        finally:
            done.set()
            server.shutdown()
            server.server_close()


ODD_REPLIES = {
    "garbage": b"\x16\x03\x01\xff garbage\r\n\r\n",
    "status 500": b"HTTP/1.1 500 Oops\r\nContent-Length: 4\r\n\r\noops",
    "an empty object": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}",
    "a cut stream": b'HTTP/1.1 200 OK\r\nContent-Length: 200\r\n\r\n{"header": {"revi',
    "silence": None,
}


@pytest.mark.parametrize("kind", ODD_REPLIES)
def test_leases_go_on_after_an_odd_reply_and_the_agent_recovers(site, kind):
    """bloomberg/chef-bcpc#1621"""
    site.start(**OPTIONS)
    vm = site.boot(network := site.network("10.0.0.0/24"), "10.0.0.5")
    worker = site.agent.child(DHCP_WORKER)
    with in_place_of_etcd(site, ODD_REPLIES[kind]) as asked:
        assert asked.wait(60)
        wait.until(lambda: site.metric("dhcp_syncs_total", "failed"), what="a failed read")
        assert ack(vm)["address"] == "10.0.0.5"
        later = site.host.plug(site.port(network, "10.0.0.6"))
    wait_offered(later, "10.0.0.6")
    assert site.agent.children(DHCP_WORKER) == [worker]
    assert "Traceback" not in site.agent.output
