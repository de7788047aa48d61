"""The server and source addresses that host mode accepts from a guest, and disabled ports."""

import shutil

import dns.message
import dns.query
import pytest

from metadata_proxy.privileged.nft_rules import MAX_SOURCES
from tests.functional.compute import wire
from tests.support import wait
from tests.support.compute_host import METADATA_V6, SERVER_V4, own_server
from tests.support.deployment import owner
from tests.support.dhcp_clients import DEVICE, Guest

ADDRESS, ADDRESS_V6 = "10.0.0.5", "2001:db8::5"


def boot(site, **fields):
    """Return a configured guest, and a neighbour on its bridge."""
    network = site.network("10.0.0.0/24", "2001:db8::/64")
    vm = site.boot(network, ADDRESS, ADDRESS_V6, **fields).configure()
    vm.ip(f"address add {ADDRESS_V6}/64 dev {DEVICE}")
    neighbour = Guest("02:00:00:00:00:01", site.host, site.host.bridge(network))
    return vm, site.enter_context(neighbour)


def assert_resolves(vm, server, **how):
    for ask in dns.query.udp, dns.query.tcp:
        with vm.inside():
            reply = ask(dns.message.make_query("host-10-0-0-5", "A"), server, timeout=10, **how)
        assert [str(each) for each in reply.answer[0]] == [ADDRESS]


def test_dhcp_port_addresses_are_served_while_the_port_exists(running):
    vm, neighbour = boot(running)
    network, add = vm.port["network_id"], running.neutron.add_dhcp_port
    live = add(network, "10.0.0.2", "2001:db8::2")
    reserved = add(network, "10.0.0.3", "2001:db8::3", device_id="reserved_dhcp_port")
    wait.until(lambda: "2001:db8::3" in running.host.rules(), what="the new rules")
    for port in live, reserved:
        in_v4, in_v6 = (ip["ip_address"] for ip in port["fixed_ips"])
        for server in in_v4, in_v6:
            assert_resolves(vm, server)
            assert vm.show("neighbour", "show", server)[0]["lladdr"] == port["mac_address"]
        vm.ip(f"route replace {SERVER_V4} via {in_v4}")
        assert owner(vm.fetch()) == vm.port["device_id"]
    assert sorted(vm.lease("udhcpc").resolvers) == ["10.0.0.2", "10.0.0.3"]

    frames = {
        "arp": wire.arp(vm.mac, "10.0.0.2"),
        "dns": wire.ipv4(vm.mac, ADDRESS, "10.0.0.2", wire.udp(4000, 53, b"")),
        "renewal": wire.ipv4(vm.mac, ADDRESS, "10.0.0.2", wire.udp(68, 67, b"")),
        "ssh": wire.ipv4(vm.mac, ADDRESS, "10.0.0.2", wire.syn(22)),
    }
    assert wire.passing(vm, neighbour, frames) == {"ssh"}
    running.neutron.remove_port(live)
    wait.until(lambda: wire.passing(vm, neighbour, frames) == set(frames), interval=0.2)


def test_dhcp_port_answers_dns_on_a_slaac_subnet(running):
    network = running.network("10.0.0.0/24")
    modes = {"ipv6_address_mode": "slaac", "ipv6_ra_mode": "slaac"}
    running.neutron.add_subnet(network, "2001:db8::/64", **modes)
    running.neutron.add_dhcp_port(network, "10.0.0.2", "2001:db8::2")
    vm = running.boot(network, ADDRESS, ADDRESS_V6)
    vm.use(f"{ADDRESS_V6}/64")
    assert_resolves(vm, "2001:db8::2")


def test_allowed_address_pairs_get_the_identity_of_the_tap(running):
    pairs = [{"mac_address": wire.OTHER_MAC, "ip_address": a} for a in ("10.0.0.9", "2001:db8::9")]
    vm, neighbour = boot(running, allowed_address_pairs=pairs)
    running.neutron.add_dhcp_port(vm.port["network_id"], "10.0.0.2", "2001:db8::2")
    wait.until(
        lambda: (
            running.host.rules().count(wire.OTHER_MAC)
            and vm.lease("udhcpc").resolvers == ["10.0.0.2"]
        )
    )
    vm.ip(f"link set {DEVICE} address {wire.OTHER_MAC}")
    vm.configure("10.0.0.9").ip(f"address add 2001:db8::9/64 dev {DEVICE}")
    for server in own_server(vm.port), "10.0.0.2", "2001:db8::2":
        assert_resolves(vm, server)
    for server in SERVER_V4, METADATA_V6:
        assert owner(vm.fetch(server=server)) == vm.port["device_id"]
    assert "10.0.0.9" not in str(running.nova.seen[-2][1].headers)
    # The pair's MAC may belong to another port, which only a central agent can serve.
    theirs = {
        "discover": wire.discover(wire.OTHER_MAC),
        "another address": wire.ipv4(wire.OTHER_MAC, ADDRESS, SERVER_V4, wire.syn(80)),
    }
    assert wire.passing(vm, neighbour, theirs) == set(theirs)


def test_port_with_too_many_address_pairs_does_not_break_other_guests_rules(running):
    macs = [f"02:00:00:00:01:{number:02x}" for number in range(MAX_SOURCES)]
    pairs = [{"mac_address": mac, "ip_address": "10.1.0.0/24"} for mac in macs]
    crowded, neighbour = boot(running, allowed_address_pairs=pairs)
    later, _ = boot(running)
    for vm in crowded, later:
        assert owner(vm.fetch()) == vm.port["device_id"]
    frames = {mac: wire.arp(mac, SERVER_V4) for mac in (macs[200], wire.OTHER_MAC)}
    assert wire.passing(crowded, neighbour, frames) == {wire.OTHER_MAC}
    running.neutron.change_port(crowded.port, allowed_address_pairs=[])
    wait.until(lambda: wire.passing(crowded, neighbour, frames) == set(frames), interval=0.2)


def test_disabled_port_is_not_served_until_it_is_enabled_again(running):
    vm, neighbour = boot(running)
    frames = wire.ours(vm.mac, ADDRESS)
    running.neutron.change_port(vm.port, admin_state_up=False)
    wait.until(lambda: wire.passing(vm, neighbour, frames) == set(frames), interval=0.2)
    assert vm.wire.offered(vm.mac, seconds=0.3) is None
    with pytest.raises(OSError):  # noqa: PT011 - a timeout, or no answer to ARP
        vm.fetch(timeout=0.5)
    assert running.health("/readyz")[0] == 200

    running.neutron.change_port(vm.port, admin_state_up=True)
    assert vm.wire.offered(vm.mac, seconds=10, resend=0.1) == ADDRESS
    vm.ip("neighbour flush all")
    assert owner(vm.fetch()) == vm.port["device_id"]


def test_rules_refused_for_one_tap_do_not_block_other_taps(site):
    real = shutil.which("nft", path="/usr/sbin:/sbin")
    (site.folder / "nft").write_text(
        f'#!/bin/sh\nrules=$(cat)\ncase $rules in *"saddr 10.0.0.66 "*) echo no >&2; exit 1; esac\n'
        f'echo "$rules" | {real} "$@"\n'
    )
    (site.folder / "nft").chmod(0o755)
    odd = site.host.plug(site.port(site.network("10.0.0.0/24"), "10.0.0.66"))
    first = site.host.plug(site.port(site.network("10.0.0.0/24"), ADDRESS))
    site.start(prefix=["env", f"PATH={site.folder}:/usr/bin:/bin"])
    second = site.boot(first.port["network_id"], "10.0.0.6")
    site.wait_synced()
    assert [vm.wire.offered(vm.mac) for vm in (first, second)] == [ADDRESS, "10.0.0.6"]
    wait.until(lambda: f"Cannot redirect the frames of {odd.outer}" in site.agent.output)
    states = {each["id"]: each["state"] for each in site.ctl("networks")["networks"]}
    assert states == {odd.port["network_id"]: "failing", first.port["network_id"]: "served"}


def test_readiness_names_nft_if_it_cannot_be_run(site):
    (broken := site.folder / "not-a-program").touch()
    hide = f'mount --bind {broken} {shutil.which("nft", path="/usr/sbin:/sbin")} && exec "$@"'
    site.start(prefix=["unshare", "--mount", "sh", "-c", hide, "-"])
    wait.until(
        lambda: site.agent.children() and "nft cannot be run" in str(site.health("/readyz")[1]),
        what="/readyz to name nft",
        interval=0.2,
    )
