"""Router advertisements, which the guests' Linux kernels judge, and DHCPv6 and DNS over IPv6."""

import contextlib
import ipaddress
import socket

import pytest
from scapy.layers import inet6
from scapy.layers.l2 import Ether

from tests.functional.compute import wire
from tests.support import wait
from tests.support.dhcp_clients import DEVICE

OPTIONS = {"dns_domain": "cloud.example"}
SLAAC = {"ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}
STATELESS = {"ipv6_ra_mode": "dhcpv6-stateless", "ipv6_address_mode": "dhcpv6-stateless"}
MAC, INTERFACE_ID = "fa:16:3e:00:00:07", "f816:3eff:fe00:7"


def learnt_routes(vm):
    return {each["dst"]: each for each in vm.show("-6", "route") if each["protocol"] != "boot"}


def wait_default_route(vm):
    return wait.until(lambda: learnt_routes(vm).get("default"), 60, "a default route", 0.1)


def global_addresses(vm):
    found = vm.show("-6", "address", "show", DEVICE)[0]["addr_info"]
    return [each["local"] for each in found if each["scope"] == "global"]


def tap_addresses(site, vm):
    [tap] = site.host.show("address", "show", vm.outer)
    return tap["address"], [each["local"] for each in tap["addr_info"]]


def solicit(vm, source="::"):
    """Return the next advertisement after a solicitation."""
    request = Ether(src=vm.mac, dst="33:33:00:00:00:02") / inet6.IPv6(src=source, dst="ff02::2")
    with wire.raw(vm) as raw:
        raw.send(bytes(request / inet6.ICMPv6ND_RS()))
        while inet6.ICMPv6ND_RA not in (reply := Ether(raw.recv(2048))):
            pass
    return reply


def boot(site, number, **fields):
    site.neutron.add_subnet(network := site.network(), f"2001:db8:{number}::/64", **fields)
    end = f":{INTERFACE_ID}" if fields.get("ipv6_ra_mode") == "slaac" else "::5"
    address = ipaddress.ip_address(f"2001:db8:{number}{':0' * (end != '::5')}{end}")
    return site.boot(network, str(address), mac_address=MAC), str(address)


def test_the_kernel_takes_its_slaac_address_and_routes_by_the_tap(running):
    vm, address = boot(running, 1, **SLAAC)
    route = wait_default_route(vm)
    mac, [link_local] = tap_addresses(running, vm)
    assert (route["gateway"], route["protocol"]) == (link_local, "ra")
    assert 1700 < route["expires"] <= 1800
    assert wait.until(lambda: global_addresses(vm)) == [address]
    assert "2001:db8:1::/64" in learnt_routes(vm)
    advertisement = solicit(vm)
    assert (advertisement.src, advertisement.M, advertisement.O) == (mac, 0, 0)
    assert inet6.ICMPv6NDOptMTU not in advertisement
    assert advertisement[inet6.ICMPv6NDOptDNSSL].searchlist == ["cloud.example."]
    [resolver] = advertisement[inet6.ICMPv6NDOptRDNSS].dns
    assert resolver == "2001:db8:1::1"
    assert vm.resolve(resolver, f"host-{address.replace(':', '-')}", "AAAA") == [address]


@pytest.mark.parametrize(
    ("number", "client", "modes"), [(2, "dhclient", {}), (3, "dhcpcd", STATELESS)]
)
def test_every_other_mode_is_stateful(running, number, client, modes):
    vm, address = boot(running, number, **modes)
    wait_default_route(vm)
    assert (global_addresses(vm), {*learnt_routes(vm)}) == ([], {"default", "fe80::/64"})
    advertisement = solicit(vm)
    prefix = advertisement[inet6.ICMPv6NDOptPrefixInfo]
    assert (advertisement.M, advertisement.O, prefix.L, prefix.A) == (1, 1, 0, 0)
    lease = vm.lease(client, 6)
    assert (lease.address, lease.resolvers) == (address, [f"2001:db8:{number}::1"])
    vm.use(f"{address}/128")
    assert vm.resolve(*lease.resolvers, f"host-2001-db8-{number}--5", "AAAA") == [address]


def test_two_guests_reach_each_other_by_their_advertised_routes(running):
    (vm, own), (other, address) = boot(running, 4, **SLAAC), boot(running, 5, **SLAAC)
    for each in vm, other:
        wait_default_route(each)
        wait.until(lambda each=each: global_addresses(each))
    with other.inside():
        server = socket.create_server((address, 22), family=socket.AF_INET6)
    with server, vm.connect(address, 22):
        assert server.accept()[1][0] == own


def test_a_guest_that_reboots_is_answered_at_its_own_address(running):
    vm, _ = boot(running, 6)
    wait_default_route(vm)
    source = f"fe80::{INTERFACE_ID}"
    wait.until(lambda: solicit(vm, source)[inet6.IPv6].dst == source, what="a unicast answer")
    vm.ip(f"link set {DEVICE} down")
    assert "default" not in learnt_routes(vm)
    vm.ip(f"link set {DEVICE} up")
    wait_default_route(vm)


def test_a_changed_subnet_is_advertised_without_a_solicitation(running):
    vm, _ = boot(running, 7, **SLAAC)
    wait_default_route(vm)
    [subnet] = running.neutron.subnets_of(vm.port["network_id"])
    with wire.raw(vm) as raw:
        running.neutron.update_subnet(subnet, dns_nameservers=["2001:db8::53"])

        def resolvers():
            with contextlib.suppress(IndexError, TimeoutError):
                return Ether(raw.recv(2048))[inet6.ICMPv6NDOptRDNSS].dns

        wait.until(lambda: resolvers() == ["2001:db8::53"], what="the new resolver")


def test_a_new_mac_on_the_tap_is_advertised(running):
    vm, _ = boot(running, 8)
    wait_default_route(vm)
    running.host.ip(f"link set {vm.outer} address fe:16:3e:00:00:07")

    def macs():
        return (found := solicit(vm)).src, found[inet6.ICMPv6NDOptSrcLLAddr].lladdr

    wait.until(lambda: macs() == ("fe:16:3e:00:00:07",) * 2, what="the new MAC", interval=0.2)


def test_a_guest_without_ipv6_is_given_no_router(running):
    vm = running.boot(running.network("10.0.0.0/24", "2001:db8:9::/64"), "10.0.0.5")
    request = Ether(src=vm.mac, dst="33:33:00:00:00:02") / inet6.IPv6(src="::", dst="ff02::2")
    with wire.raw(vm) as raw:
        raw.send(bytes(request / inet6.ICMPv6ND_RS()))
    # Frames are answered in order.
    assert vm.wire.offered(vm.mac) == "10.0.0.5"
    assert "default" not in learnt_routes(vm)


def test_a_guest_keeps_its_default_route_when_the_agent_stops(site):
    site.start()
    vm, _ = boot(site, 1, **SLAAC)
    wait_default_route(vm)
    assert site.agent.stop() == 0
    assert learnt_routes(vm)["default"]["expires"] > 1700
