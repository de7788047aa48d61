from unittest import mock

import dpkt

from metadata_proxy.demo.dhcp_client import _exchange, parse_routes
from metadata_proxy.protocols.dhcp import packet4


def test_a_routes_destination_has_only_its_significant_bytes():
    value = bytes([32, 192, 0, 2, 9, 10, 0, 0, 2, 9, 10, 128, 10, 0, 0, 3, 0, 10, 0, 0, 1])
    assert parse_routes(value) == (
        ("192.0.2.9/32", "10.0.0.2"),
        ("10.128.0.0/9", "10.0.0.3"),
        ("0.0.0.0/0", "10.0.0.1"),
    )


def test_a_packet_of_another_protocol_is_passed_over():
    def packets():
        yield bytes(dpkt.ip.IP(p=dpkt.ip.IP_PROTO_IGMP, data=dpkt.igmp.IGMP(type=0x16)))
        request = dpkt.dhcp.DHCP(dpkt.ip.IP(link.sendto.call_args[0][0]).data.data)
        options = [(packet4.TYPE, bytes([packet4.OFFER]))]
        offer = bytes(dpkt.dhcp.DHCP(op=2, xid=request.xid, yiaddr=5, chaddr=mac, opts=options))
        udp = dpkt.udp.UDP(sport=67, dport=68, ulen=8 + len(offer), data=offer)
        yield bytes(dpkt.ip.IP(p=dpkt.ip.IP_PROTO_UDP, data=udp))

    mac, link = bytes.fromhex("fa163e000001"), mock.MagicMock()
    link.recv.side_effect = packets()
    assert _exchange(link, mac, packet4.DISCOVER, {}, packet4.OFFER)[0] == bytes([0, 0, 0, 5])
