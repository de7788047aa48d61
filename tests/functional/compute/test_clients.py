"""Ordinary guests, each with four real DHCP clients: several NICs, bonds, routes and firewalls."""

import pytest

from tests.lab import install
from tests.support import running_client, wait
from tests.support.compute_host import SERVER_V4, own_server, tap_name
from tests.support.deployment import owner
from tests.support.running_client import CLIENTS, RunningClient

OPTIONS = {"dhcp_renewal_time": 3}


@pytest.fixture(scope="module", autouse=True)
def _clients():
    install.apt(*running_client.PACKAGES)


def second_port(site, first, network, *addresses, **fields):
    whose = {key: first[key] for key in ("device_id", "project_id")}
    return site.neutron.create_port(network, *addresses, **whose | fields)


def attach(site, vm, port):
    """Give the guest an eth1, behind this port's tap."""
    tap, bridge = tap_name(port), site.host.bridge(port["network_id"])
    peer = f"peer name eth1 address {port['mac_address']} netns {vm.name}"
    site.host.ip(f"link add {tap} type veth {peer}", f"link set {tap} up master {bridge}")
    vm.run("ethtool", "-K", "eth1", "tx", "off")
    vm.ip("link set eth1 up")
    wait.until(lambda: f'iif != "{tap}"' in site.host.rules(), what="the second tap's rules")


@pytest.mark.parametrize("has_dhcp_ports", [False, True], ids=["link-local", "dhcp ports"])
@pytest.mark.parametrize("client", CLIENTS)
def test_two_nics_with_the_tenants_own_routes_and_a_firewall(
    running, tmp_path, client, has_dhcp_ports
):
    """No gateway answers here, so each server address must be reachable without one."""
    red, blue = running.network(), running.network("10.1.0.0/24")
    dead_end = {"destination": f"{SERVER_V4}/32", "nexthop": "10.0.0.99"}
    running.neutron.add_subnet(red, "10.0.0.0/24", host_routes=[dead_end])
    if has_dhcp_ports:
        running.neutron.add_dhcp_port(red, "10.0.0.2")
        running.neutron.add_dhcp_port(blue, "10.1.0.2", device_id="reserved_dhcp_port")
    vm = running.boot(red, "10.0.0.5")
    own_route = {"opt_name": "classless-static-route", "opt_value": "10.9.0.0/16,10.1.0.9"}
    other = second_port(running, vm.port, blue, "10.1.0.5", extra_dhcp_opts=[own_route])
    attach(running, vm, other)
    vm.run("sysctl", "net.ipv4.conf.all.rp_filter=1")
    servers = ["10.0.0.2", "10.1.0.2"] if has_dhcp_ports else map(own_server, (vm.port, other))

    with RunningClient(vm, client, "eth0", "eth1") as leases:
        assert owner(vm.fetch()) == vm.port["device_id"]
        assert vm.show("route", "get", "10.9.1.1")[0]["gateway"] == "10.1.0.9"
        vm.run("nft", "-f", "-", input=f"""table ip firewall {{ chain output {{
            type filter hook output priority 0; ip daddr {SERVER_V4} drop
        }}\n}}""")  # fmt: skip
        leases.wait_for_renewals()
        for number, server in enumerate(servers):
            assert leases.resolvers(f"eth{number}") == [server]
            assert vm.resolve(server, f"host-10-{number}-0-5") == [f"10.{number}.0.5"]
        resolvers = leases.resolvers("eth0") + leases.resolvers("eth1")
        (conf := tmp_path / "resolv.conf").write_text(
            "".join(f"nameserver {r}\n" for r in resolvers)
        )
        by_glibc = (
            f"mount --bind {conf} /etc/resolv.conf; getent ahostsv4 host-10-1-0-5.openstacklocal"
        )
        assert vm.run("unshare", "--mount", "sh", "-c", by_glibc).startswith("10.1.0.5 ")


@pytest.mark.parametrize("client", CLIENTS)
def test_a_bond_is_served_after_it_fails_over(running, client):
    """A bridge with one member at a time sends the frames that an active-backup bond would."""
    network = running.network("10.0.0.0/24")
    vm = running.boot(network, "10.0.0.5")
    pair = {"mac_address": vm.mac, "ip_address": "10.0.0.5"}
    how = {"allowed_address_pairs": [pair]}
    if CLIENTS.index(client) % 2:
        how = {"port_security_enabled": False}
    attach(running, vm, second_port(running, vm.port, network, "10.0.0.6", **how))
    wait.until(lambda: running.host.rules().count(f"ether saddr {vm.mac} ip saddr 10.0.0.5 ") == 2)
    # The second tap answers for the first's server only once both are pinned to the instance.
    wait.until(lambda: running.host.rules().count(f"arp daddr ip {own_server(vm.port)} ") == 2)
    vm.ip(f"link add bond0 up address {vm.mac} type bridge", "link set eth0 master bond0")

    with RunningClient(vm, client, "bond0") as leases:
        vm.ip("link set eth1 master bond0", "link set eth0 nomaster", "link set eth0 down")
        vm.ip("neighbour flush all")
        leases.wait_for_renewals()
        assert vm.resolve(*leases.resolvers("bond0"), "host-10-0-0-6") == ["10.0.0.6"]
        assert owner(vm.fetch()) == vm.port["device_id"]
        assert [
            each["local"] for each in vm.show("-4", "address", "show", "bond0")[0]["addr_info"]
        ] == ["10.0.0.5"]


@pytest.mark.parametrize("client", CLIENTS)
def test_guest_is_served_with_routes_via_its_own_address(site, client):
    site.start(host_routes_via_own_address=True, **OPTIONS)
    vm = site.boot(site.network("10.0.0.0/24"), "10.0.0.5")
    with RunningClient(vm, client, "eth0") as leases:
        assert vm.resolve(*leases.resolvers("eth0"), "host-10-0-0-5") == ["10.0.0.5"]
        assert owner(vm.fetch()) == vm.port["device_id"]
    with vm.wire.probe(vm.mac) as probe:
        assert bytes([32, 169, 254, 169, 254, 10, 0, 0, 5]) in probe.ask4(1)[121]
