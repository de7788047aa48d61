"""What Nova does for a server on these nodes, and what the guest in it should then get."""

import contextlib
import os
import socket
import time
from dataclasses import dataclass

import dpkt

from tests.lab import ready
from tests.lab.cloud import Guest
from tests.lab.ovs_node import PATIENCE, OvsNode
from tests.lab.running_guest import RunningGuest
from tests.support import wait
from tests.support.compute_host import Vm
from tests.support.dhcp_clients import DEVICE

# dnsmasq gives no lease under 120 s, so a short renewal time keeps the tests quick.
LEASES = {"dhcp_lease_duration": 120, "dhcp_renewal_time": 3}


def start_central(node, **options):
    node.start_ours(**LEASES, enable_isolated_metadata=True, **options)


def start_host_mode(node, **options):
    node.start_ours(**LEASES, dhcp_mode="host", **options)


@dataclass
class Server:
    guest: Guest
    vm: Vm
    node: OvsNode

    @property
    def name(self):
        return f"{self.guest.hostname}.lab.test"

    def offers(self, seconds=2):
        """How many offers one DHCPDISCOVER gets within that time."""
        request = dpkt.dhcp.DHCP(
            xid=int.from_bytes(os.urandom(4)),
            flags=0x8000,
            chaddr=bytes.fromhex(self.vm.mac.replace(":", "")),
            opts=[(dpkt.dhcp.DHCP_OPT_MSGTYPE, bytes([dpkt.dhcp.DHCPDISCOVER]))],
        )
        udp = dpkt.udp.UDP(sport=68, dport=67, ulen=8 + len(request), data=request)
        packet = dpkt.ip.IP(dst=b"\xff" * 4, p=dpkt.ip.IP_PROTO_UDP, data=udp)
        with self.vm.inside():
            wire = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        count, end = 0, time.monotonic() + seconds
        with wire, contextlib.suppress(TimeoutError):
            wire.bind((DEVICE, dpkt.ethernet.ETH_TYPE_IP))
            wire.sendto(bytes(packet), (DEVICE, dpkt.ethernet.ETH_TYPE_IP, 0, 0, b"\xff" * 6))
            while (left := end - time.monotonic()) > 0:
                wire.settimeout(left)
                reply = dpkt.ip.IP(wire.recv(2048)).data
                if isinstance(reply, dpkt.udp.UDP) and reply.dport == 68:
                    count += dpkt.dhcp.DHCP(reply.data).xid == request.xid
        return count

    def assert_one_offer(self):
        """Check for exactly one offer. Retry after none, since a busy machine can delay all."""
        assert wait.until(self.offers, 60, "an offer") == 1

    def assert_served(self):
        """Get a new lease, use it to check DNS and metadata, and return it."""
        self.vm.use()
        with RunningGuest(self.vm) as running:
            self.assert_answered(running)
            return running.leases()[-1]

    def assert_answered(self, running):
        """Wait for DNS and metadata. Tunnel flows and haproxy may lag the ACTIVE status."""
        seen = []

        def answered():
            seen[:] = running.resolve(self.name), running.instance_id()
            return seen == [[self.guest.ip], self.guest.instance_id]

        with contextlib.suppress(AssertionError):
            wait.until(answered, 60, interval=0.5)
        assert seen == [[self.guest.ip], self.guest.instance_id]


class Nova(contextlib.ExitStack):
    """Boots and migrates servers as Nova would, and unplugs them when the block ends."""

    def __init__(self, cloud, nodes):
        super().__init__()
        self._cloud, self._nodes = cloud, {node.host: node for node in nodes.all}

    def port(self, guest):
        return self._cloud.call("GET", f"ports/{guest.port_id}")["port"]

    def dhcp_ports(self, guest):
        query = f"ports?network_id={guest.network_id}&device_owner=network:dhcp"
        return self._cloud.call("GET", query)["ports"]

    def dhcp_address(self, guest):
        [port] = self.dhcp_ports(guest)
        return next(each["ip_address"] for each in port["fixed_ips"] if "." in each["ip_address"])

    def boot(self, *guests):
        """Plug the guests' taps, and wait for their ports to be ACTIVE. Returns them by name."""
        servers = {guest.hostname: self._plug(guest) for guest in guests}
        self._cloud.boot(guests)
        for server in servers.values():
            self.wait_until_active(server)
        return servers

    def _plug(self, guest):
        node, port = self._nodes[guest.host], self.port(guest)
        assert port["binding:vif_type"] == "ovs"
        server = Server(guest, self.enter_context(Vm(port, node, None)), node)
        self.callback(lambda: server.node.vsctl(f"--if-exists del-port {server.vm.outer}"))
        node.attach(server.vm.outer, port)
        return server

    def wait_until_active(self, server):
        still_down = ready.wait_until_active(server.node.lab, [server.guest.port_id], PATIENCE)
        assert not still_down, f"the port of {server.guest.hostname} is not ACTIVE"

    def live_migrate(self, server, target):
        """Migrate as Nova does: the tap is on the target before its binding there is active."""
        source, tap = server.node, server.vm.outer
        bindings = f"ports/{server.guest.port_id}/bindings"
        self._cloud.call("POST", bindings, {"binding": {"host": target.host}})
        self._set_profile(server, {"migrating_to": target.host})
        source.vsctl(f"del-port {tap}")
        source.ip(f"link set {tap} netns {target.name}")
        server.node = target
        target.attach(tap, server.vm.port)
        self._cloud.call("PUT", f"{bindings}/{target.host}/activate")
        self._cloud.call("DELETE", f"{bindings}/{source.host}")
        self._set_profile(server, {"os_vif_delegation": True})
        self.wait_until_active(server)

    def _set_profile(self, server, profile):
        self._cloud.update("port", server.guest.port_id, **{"binding:profile": profile})
