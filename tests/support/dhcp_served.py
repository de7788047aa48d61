"""A routed network as the built-in mode holds it, requests to it, and what every reply must obey.

NEAR has addresses on the server's own segment. FAR and BLADE are behind a relay.
"""

import contextlib
from dataclasses import replace

import dpkt

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.builtin.dhcp_responder import Datagram, DhcpResponder
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.agents.network.builtin.served_network import Plan, ServedNetwork
from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.model.network import STATEFUL
from metadata_proxy.model.port import DHCP_OWNER
from metadata_proxy.protocols.dhcp import packet4, packet6, relay4, relay6
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from tests.support import dhcp_samples as samples
from tests.support import host_packets as packets
from tests.support.host_packets import association, ip, message4, message6, options6

HOST, SEGMENT = "node-1", 100
BROADCAST = ip("255.255.255.255")
INFINIBAND_ID = bytes.fromhex("ff 0000 0000 0002 0000 02c9 00 0002c90300 0e0e72")

V4, V6 = (replace(each, segment_id="near") for each in (samples.V4, samples.V6))
FAR4 = samples.subnet(3, "10.0.1.0/24", gateway="10.0.1.1", segment_id="far", local=False)
FAR6 = samples.subnet(4, "fd00:1::/64", address_mode=STATEFUL, segment_id="far", local=False)
NETWORK = samples.network(V4, V6, FAR4, FAR6, mtu=1450, segments=(("near", SEGMENT), ("far", 101)))


def port(number, *placed, **fields):
    """Its MAC ends in its number."""
    made = samples.port(*placed, number=1000 + number, **fields)
    return replace(made, mac=f"fa:16:3e:00:{number.to_bytes(2).hex(':')}")


def mac_of(each):
    return bytes.fromhex(each.mac.replace(":", ""))


_DEVICE_ID = network_plan.device_id(HOST, NETWORK.id, SEGMENT)
OWN = port(2, (V4, "10.0.0.2"), (V6, "fd00::2"), owner=DHCP_OWNER, device_id=_DEVICE_ID)
NEAR = port(1, (V4, "10.0.0.5"), (V6, "fd00::5"))
_LONG = [(str(code), "x" * 250, version) for code in (224, 225) for version in (4, 6)]
FAR = port(5, (FAR4, "10.0.1.5"), (FAR6, "fd00:1::5"), options=[("tag:ipxe,67", "a", 4), *_LONG])
BLADE = port(6, (FAR4, "10.0.1.6"), options=[("client-id", INFINIBAND_ID.hex(":"), 4)])
DUID = b"\0\3\0\1" + mac_of(OWN)


def served(*more):
    (index := PortIndex("openstacklocal")).update({p.id: p for p in (OWN, NEAR, FAR, BLADE, *more)})
    return ServedNetwork(
        Plan(NETWORK, index.service_ports.values(), HOST, DhcpSettings(), {}), index
    )


def relayed4(kind, options=None, relay="10.0.1.1", **header):
    header = {"chaddr": mac_of(FAR), "giaddr": int.from_bytes(ip(relay))} | header
    return message4(kind, options, **header)


def relayed6(message, *options, link="fd00:1::1", peer="fe80::f816:3eff:fe00:5", hops=0):
    return bytes([12, hops]) + ip(link, peer) + options6([*options, (9, message)])


def frame6(message, source="fd00::1", to="fd00::2", mac=OWN.mac, sender=b"\2\0\0\0\0\1"):
    """By default, the frame is from a router to the server."""
    data = bytes(dpkt.udp.UDP(sport=547, dport=547, ulen=8 + len(message), data=message))
    packet = dpkt.ip6.IP6(src=ip(source), dst=ip(to), nxt=17, hlim=9, plen=len(data), data=data)
    return bytes.fromhex(mac.replace(":", "")) + sender + b"\x86\xdd" + bytes(packet)


_SERVED, _RESPONDER = served(), DhcpResponder()


def _reply(answer, *request):
    def by(responder):
        with contextlib.suppress(MalformedPacket):
            return answer(responder, _SERVED, SEGMENT, *request)[2]
        return None

    reply = by(_RESPONDER)
    assert reply == by(DhcpResponder()), "an earlier request changed the reply"
    return reply


def check_message4(data):
    for sent_to in BROADCAST, ip("10.0.0.2"):
        if not (reply := _reply(DhcpResponder.answer4, data, sent_to)):
            continue
        message = reply.message if isinstance(reply, Datagram) else reply[42:]
        request, envelope = relay4.parse(data)
        assert (
            message[:3] + message[4:8] + message[24:44]
            == b"\2" + data[1:3] + data[4:8] + data[24:44]
        )
        if request.kind != packet4.DISCOVER:
            assert request.options.get(packet4.SERVER_ID) in (None, b"", ip("10.0.0.2"))
        owners = [each for each in (NEAR, FAR, BLADE) if mac_of(each) == data[28:34]]
        [owner] = owners if owners and data[1:3] == relay4.ETHERNET else [BLADE]
        assert message[16:20] in (bytes(4), ip(owner.fixed_ips[0].address))
        assert relay4.parse(b"\1" + message[1:])[1].agent_information == envelope.agent_information


def check_frame6(frame):
    if not (reply := _reply(DhcpResponder.answer6, frame)):
        return
    assert reply[:12] == frame[6:12] + mac_of(OWN)
    request, hops = relay6.parse(frame[62 : 54 + int.from_bytes(frame[58:60])])
    assert request.first(packet6.SERVER_ID) in (None, DUID)
    message = reply[62:]
    for hop in hops:
        assert message[:34] == b"\x0d" + hop.head[1:]
        message = dict(packet6.parse_options(message[34:]))[9]
    assert packet6.parse(message).transaction == request.transaction


def check_message6(message):
    check_frame6(frame6(message))


CHECKS = check_message4, check_frame6, check_message6


def valid_inputs():
    """Yield each kind of request, after the function that checks it."""
    information = {82: b"\1\2ab\5\4" + ip("10.0.1.1") + b"\x0b\4" + ip("10.0.1.1")}
    wanted = {55: bytes(range(1, 255)), 175: b"\1"}
    for message in (
        relayed4(1, wanted | information),
        relayed4(3, {50: ip("10.0.1.5"), 54: ip("10.0.1.1")} | information),
        relayed4(3, {50: ip("10.0.1.9"), 54: ip("10.0.0.2"), 118: ip("10.0.1.0")}),
        relayed4(1, {61: INFINIBAND_ID}, hrd=32, hln=0, chaddr=b""),
        message4(3, address="10.0.1.9", chaddr=mac_of(FAR)),
    ):
        yield check_message4, message
    for frame in packets.valid_frames():
        if frame[12:14] == b"\x08\0":
            yield check_message4, frame[42:]
        elif frame[20] == 17:
            yield check_frame6, frame.replace(packets.SERVER_DUID, DUID)
    solicit = message6(1, (1, b"\0\3\0\1" + mac_of(FAR)), association())
    request = message6(3, (1, b"any"), (2, DUID), association("fd00:1::5"))
    for message in (
        relayed6(solicit, peer="fe80::1"),
        relayed6(request, (18, b"port 7"), (79, b"\0\1" + mac_of(FAR))),
        relayed6(relayed6(request, link="::"), hops=1),
    ):
        yield check_message6, message
