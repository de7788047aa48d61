"""What a tap's rules admit: its port's own addresses, address pairs, and the rest of a bond."""

import dataclasses
import ipaddress
import types

import pytest

from metadata_proxy.agents.compute.guest_entry import Attachment, GuestEntryBuilder
from metadata_proxy.agents.compute.host_services import HostServices
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER, AddressPair
from metadata_proxy.privileged import nft_rules
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.protocols.dns.settings import DnsSettings
from tests.support import dhcp_samples as samples
from tests.support import host_packets as packets
from tests.support.dhcp_samples import MAC, V4
from tests.unit.protocols.dhcp.test_server4 import DISCOVER, REQUEST, decode

OTHER_MAC, LINK_LOCAL = "fa:16:3e:00:00:02", "fe80::/64"
TAP, OTHER_TAP = Tap("tap00000000-01", 7), Tap("tap00000000-02", 8)
PORT = samples.port((V4, "10.0.0.5"))
OTHER = dataclasses.replace(samples.port((V4, "10.0.0.6"), number=201), mac=OTHER_MAC)
OWN = {(MAC, LINK_LOCAL), (MAC, "10.0.0.5")}


def builder():
    settings = types.SimpleNamespace(
        dhcp_settings=DhcpSettings(), dns=DnsSettings(), routes_via_own_address=False
    )
    return GuestEntryBuilder(HostServices(settings, metadata=True))


def build(attachments, gateways=(), by=None):
    ports = {each.port.id: each.port for each in attachments.values()}
    networks = {p.network_id: Network(p.network_id, (V4,)) for p in ports.values()}
    return (by or builder()).build(attachments, Inventory(ports, networks, gateways))


def with_pairs(*pairs, **fields):
    found = tuple(AddressPair(mac, ipaddress.ip_network(each)) for mac, each in pairs)
    return dataclasses.replace(PORT, address_pairs=found, **fields)


def sources(entry):
    return {(each.mac, each.address) for each in entry.redirect.sources}


@pytest.mark.parametrize(
    ("port", "further", "dhcp_macs"),
    [
        (PORT, set(), [MAC]),
        (with_pairs((MAC, "10.0.0.9"), (MAC, "10.1.0.0/24")), {(MAC, "10.0.0.9")}, [MAC]),
        (with_pairs((MAC, "0.0.0.0/0")), {(MAC, "10.0.0.6")}, [MAC]),
        (
            with_pairs((OTHER_MAC, "10.0.0.0/24")),
            {(OTHER_MAC, LINK_LOCAL), (OTHER_MAC, "10.0.0.6")},
            [MAC, OTHER_MAC],
        ),
        (
            with_pairs(port_security=False),
            {(OTHER_MAC, LINK_LOCAL), (OTHER_MAC, "10.0.0.6"), (MAC, "10.0.0.6")},
            [MAC, OTHER_MAC],
        ),
    ],
)
def test_tap_admits_what_port_security_would(port, further, dhcp_macs):
    entry = build({TAP: Attachment(port, "a"), OTHER_TAP: Attachment(OTHER, "a")})[TAP]
    assert sources(entry) == OWN | further
    assert list(entry.redirect.dhcp_macs) == dhcp_macs


STRANGERS = {
    "another instance": Attachment(OTHER, "b"),
    "another project": Attachment(dataclasses.replace(OTHER, project_id="theirs"), "a"),
    "not confirmed": Attachment(OTHER),
    "given away": Attachment(OTHER, "a", withheld=True),
    "disabled": Attachment(dataclasses.replace(OTHER, admin_state_up=False), "a"),
    "another network": Attachment(dataclasses.replace(OTHER, network_id=samples.an_id(9)), "a"),
}


def offered(entry, mac):
    packed = bytes.fromhex(mac.replace(":", ""))
    frame = packets.frame4(packets.message4(DISCOVER, chaddr=packed))
    return decode(entry.handler.respond(frame[:6] + packed + frame[12:])[1])["address"]


@pytest.mark.parametrize("stranger", STRANGERS)
def test_tap_serves_a_sibling_port_only_if_both_belong_to_one_instance(stranger):
    mine, by = {TAP: Attachment(with_pairs(port_security=False), "a")}, builder()
    entry = build(mine | {OTHER_TAP: Attachment(OTHER, "a")}, by=by)[TAP]
    assert offered(entry, OTHER_MAC) == "10.0.0.6"
    entry = build(mine | {OTHER_TAP: STRANGERS[stranger]}, by=by)[TAP]
    assert (sources(entry), offered(entry, OTHER_MAC)) == (OWN, "10.0.0.5")


def test_two_unconfirmed_taps_are_not_one_instance():
    entries = build(
        {TAP: Attachment(with_pairs(port_security=False)), OTHER_TAP: Attachment(OTHER)}
    )
    assert sources(entries[TAP]) == OWN


def test_renewal_sent_through_a_sibling_nic_is_answered_on_the_leases_nic():
    entries = build({TAP: Attachment(PORT, "a"), OTHER_TAP: Attachment(OTHER, "a")})
    message = packets.message4(REQUEST, address="10.0.0.5")
    frame = packets.frame4(message, to=packets.SERVER_V4)
    through_other = frame[:6] + bytes.fromhex(OTHER_MAC.replace(":", "")) + frame[12:]
    reply = entries[OTHER_TAP].handler.respond(through_other)[1]
    assert (reply[:6], decode(reply)["address"]) == (packets.MAC, "10.0.0.5")
    assert packets.marked_for(reply) == nft_rules.redirect_mac(entries[TAP].redirect.redirect_id)


def test_connections_outlive_a_new_dhcp_port_and_a_new_address_pair():
    def dhcp_port(number):
        return samples.port((V4, f"10.0.0.{number}"), number=number, owner=DHCP_OWNER)

    by = builder()
    old = build({TAP: Attachment(PORT)}, [dhcp_port(3)], by)[TAP].redirect
    changed = {TAP: Attachment(with_pairs((MAC, "10.0.0.9")))}
    new = build(changed, [dhcp_port(2), dhcp_port(3)], by)[TAP].redirect
    assert set(old.sources) < set(new.sources)
    assert set(old.servers) < set(new.servers)
    assert len({each.number for each in new.servers}) == len(new.servers)


def test_number_of_rules_per_tap_is_bounded():
    port = with_pairs(*((MAC, f"10.1.{n // 250}.{n % 250}") for n in range(1000)))
    entry = build({TAP: Attachment(port)})[TAP]
    assert len(sources(entry)) == nft_rules.MAX_SOURCES
    assert sources(entry) > OWN


def test_a_confirmed_pin_rebuilds_only_the_entries_that_it_joins_or_releases():
    by = builder()
    first = build({TAP: Attachment(PORT), OTHER_TAP: Attachment(OTHER, withheld=True)}, by=by)
    second = build({TAP: Attachment(PORT, "a"), OTHER_TAP: Attachment(OTHER)}, by=by)
    assert second[TAP] is first[TAP]
    assert not second[OTHER_TAP].handler.guest.is_withheld
    third = build({TAP: Attachment(PORT, "a"), OTHER_TAP: Attachment(OTHER, "a")}, by=by)
    assert third[TAP] is not first[TAP]
