"""Small networks and ports for the DHCP unit tests, and text that a hostile tenant might write."""

import ipaddress
import uuid

from hypothesis import strategies as st

from metadata_proxy.model.network import STATEFUL, Network, Subnet
from metadata_proxy.model.port import FixedIp, Port, TenantOption
from metadata_proxy.protocols.dhcp import codes

MAC = "fa:16:3e:00:00:01"


def an_id(number):
    return str(uuid.UUID(int=number))


def subnet(number, cidr, **fields):
    return Subnet(an_id(number), ipaddress.ip_network(cidr), **{"dhcp": True} | fields)


def network(*subnets, **fields):
    return Network(an_id(100), subnets, **fields)


def port(*placed, options=(), number=200, names=(), **fields):
    """`placed` pairs subnets with addresses; an option is a name, a value and an IP version."""
    fixed_ips = tuple(FixedIp(where.id, address, *names) for where, address in placed)
    given = tuple(TenantOption(*each) for each in options)
    return Port(an_id(number), an_id(100), MAC, fixed_ips, options=given, **fields)


V4 = subnet(1, "10.0.0.0/24", gateway="10.0.0.1")
V6 = subnet(2, "fd00::/64", address_mode=STATEFUL)
DUAL = ((V4, "10.0.0.5"), (V6, "fd00::5"))

_PIECES = [*'\n\r\0\t\x85\u2028 ,"\\#:/.*[]%-', "ignore", "set:x", "tag:x,", "id:*", "encap:1"]
_PIECES += ["10.0.0.9", "10.9.0.0/16", "[fd00::9]", "01:02", "7", "12h", "a.b", "é", "٣", "²"]
hostile_text = st.text(max_size=30) | st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)
_known_name = st.sampled_from([*(name for _, name in codes.CODES), "client-id", "121", "224"])
hostile_option = st.tuples(
    _known_name | hostile_text | st.tuples(hostile_text, _known_name).map("".join),
    hostile_text,
    st.sampled_from([4, 6]),
)
