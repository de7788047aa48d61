"""The DHCP servers answer at whichever addresses the agent passes in."""

from dataclasses import replace

from metadata_proxy.protocols.dhcp import packet4, packet6, policy, server4, server6
from metadata_proxy.protocols.dhcp.server_addresses import SharedServerAddresses
from tests.support import host_packets as packets
from tests.support.host_packets import ip

IDENTITY = SharedServerAddresses("fa:16:3e:00:00:02", "10.0.0.2", "fe80::2")
GUEST = replace(packets.handler().guest, identity=IDENTITY)


def test_dhcpv4_accepts_and_names_the_given_address():
    def answer(server):
        message = packets.message4(packet4.REQUEST, {50: ip("10.0.0.5"), 54: ip(server)})
        return server4.Dhcp4Server(GUEST).answer(packet4.parse(message), ip("255.255.255.255"))

    assert packet4.option(packet4.SERVER_ID, ip("10.0.0.2")) in answer("10.0.0.2").options
    assert answer(packets.SERVER_V4) is None


def test_dhcpv6_names_the_given_mac_and_address():
    message = packet6.parse(packets.message6(packet6.INFORMATION_REQUEST))
    reply = packet6.parse(server6.answer(message, GUEST))
    assert reply.first(packet6.SERVER_ID) == bytes.fromhex("00030001 fa163e000002")
    assert reply.first(policy.RESOLVERS_V6) == ip("fe80::2")
