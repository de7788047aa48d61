"""Networks, ports and agent options that between them reach every rule of what is offered.

Subnets and options are written as Neutron's API takes them.
"""

import ipaddress
import uuid
from dataclasses import dataclass, field

from tests.support import dhcp_probe, wait

PROFILES = {
    "default": {},
    "tuned": {
        "dns_domain": "lab.test.",
        "enable_isolated_metadata": True,
        "dhcp_lease_duration": 600,
        "dhcp_renewal_time": 200,
        "dhcp_rebinding_time": 400,
        "dhcp_broadcast_reply": True,
        "dnsmasq_enable_addr6_list": True,
        "dnsmasq_lease_max": 500,
    },
    "forced": {
        "dns_domain": "",
        "force_metadata": True,
        "dhcp_lease_duration": -1,
        "dnsmasq_dns_servers": "192.0.2.53,192.0.2.54",
        "dnsmasq_txt_record": "lab.test,hello",
    },
}


@dataclass(frozen=True)
class Port:
    """A guest's port. `addresses` leaves out those that Neutron derives from the MAC.

    `v4` and `v6` map option names to values. `sends` are DHCPv4 options that the guest sends.
    """

    addresses: tuple[str, ...]
    v4: dict = field(default_factory=dict)
    v6: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)
    sends: dict = field(default_factory=dict)
    ipxe: bool = False

    def fields_on(self, network_id):
        device_id = self.fields.get("device_id", "").format(network=network_id)
        return self.fields | {"device_id": device_id}

    @property
    def extra_dhcp_opts(self):
        return [
            {"opt_name": name, "opt_value": value, "ip_version": version}
            for version, options in ((4, self.v4), (6, self.v6))
            for name, value in options.items()
        ]


@dataclass(frozen=True)
class Case:
    """A network with its ports. With `router`, a router has the first subnet's gateway."""

    subnets: list[dict]
    ports: dict[str, Port]
    router: bool = False
    fields: dict = field(default_factory=dict)


def port(*addresses, **parts):
    return Port(addresses, **parts)


def subnet(cidr, mode=None, routes=(), **fields):
    modes = dict.fromkeys(("ipv6_ra_mode", "ipv6_address_mode"), mode) if mode else {}
    host_routes = [{"destination": to, "nexthop": via} for to, via in routes]
    version = ipaddress.ip_network(cidr).version
    return {"cidr": cidr, "ip_version": version, "host_routes": host_routes, **modes, **fields}


IPXE = {
    "tag:!ipxe,bootfile-name": "undionly.kpxe",
    "tag:ipxe,bootfile-name": "http://10.3.0.9:8080/boot.ipxe",
    "tftp-server": "10.3.0.9",
    "server-ip-address": "10.3.0.9",
    "150": "10.3.0.9",
    "210": "/tftpboot/",
}
IPXE_V6 = {
    "tag:!ipxe6,59": "tftp://[fd00:3::9]/snponly.efi",
    "tag:ipxe6,59": "http://[fd00:3::9]:8080/boot.ipxe",
}
NUMBERS = {
    "mtu": "1300",
    "default-ttl": "33",
    "time-offset": "-3600",
    "ip-forward-enable": "0",
    "arp-timeout": "60",
    "224": "7",
    "225": "300",
    "226": "70000",
    "227": "7s",
    "228": "7i",
    "229": "-2",
}
TEXTS = {
    "domain-name": "tenant.example",
    "root-path": "iscsi:10.3.0.9::::iqn.2010-10.org.example:disk",
    "domain-search": "a.example,b.a.example",
    "nis-domain": "1234",
    "252": "http://wpad.example/wpad.dat",
    "224": '"quoted, with a comma"',
    "225": "two words",
    "226": '"10.0.0.1"',
    "227": '"say \\"hi\\"\\n"',
    "228": "one,two",
    "229": "grüße",
}
ADDRESSES = {
    "router": "10.3.0.254",
    "dns-server": "10.3.0.53, 0.0.0.0",
    "ntp-server": "10.3.0.123,10.3.0.124",
    "classless-static-route": "10.9.0.0/16,10.3.0.9,0.0.0.0/0,10.3.0.254",
    "249": "10.9.1.128/25,10.3.0.9",
    "static-route": "10.8.0.1,10.3.0.9",
    "sip-server": "10.3.0.50",
    "224": "10.3.0.1,10.3.0.2",
}
HEX = {
    "43": "f1:04:0a:03:00:09",
    "224": "1:2:a",
    "125": "00:00:0d:e9:02:01:00",
    "sip-server": "a.b",
}
ASSORTED_V6 = {
    "dns-server": "[fd00:3::53],[fd00:3::54]",
    "domain-search": "a.example,b.example",
    "ntp-server": "[fd00:3::123]",
    "sntp-server": "fd00:3::124",
    "bootfile-param": "one,two",
    "140": "01:02:03",
    "141": "text",
}
BAD = {
    "no-such-option": "1",
    "ntp-server": "ntp.example",
    "default-ttl": "300",
    "51": "60",
    "224": "good",
}

OVN_METADATA = {"device_owner": "network:distributed", "device_id": "ovnmeta-{network}"}

CASES = {
    "routed": Case(
        [subnet("10.1.0.0/24"), subnet("fd00:1::/64", "dhcpv6-stateful")],
        {
            "plain": port("10.1.0.10", "fd00:1::10"),
            "named": port("10.1.0.11", "fd00:1::11", fields={"dns_name": "web-1"}),
            "down": port("10.1.0.12", fields={"admin_state_up": False}),
            "many addresses": port("10.1.0.13", "10.1.0.14", "fd00:1::13", "fd00:1::14"),
            "floating": port("10.1.0.15", fields={"device_owner": "network:floatingip"}),
        },
        router=True,
    ),
    "subnets": Case(
        [
            subnet(
                "10.2.0.0/24",
                routes=[("10.9.0.0/16", "10.2.0.9"), ("10.8.1.1/32", "0.0.0.0")],
                dns_nameservers=["10.2.0.54", "10.2.0.53"],
            ),
            subnet("10.2.1.0/25", gateway_ip=None, dns_nameservers=["0.0.0.0"]),
            subnet("10.2.2.0/24", gateway_ip=None, routes=[("0.0.0.0/0", "10.2.2.9")]),
            subnet("10.2.3.0/24", enable_dhcp=False),
        ],
        {
            "host routes": port("10.2.0.10"),
            "no gateway or resolver": port("10.2.1.10"),
            "gateway by route": port("10.2.2.10"),
            "dhcp off": port("10.2.3.10"),
            "other agent": port("10.2.2.3", fields={"device_owner": "network:dhcp"}),
            "two subnets": port("10.2.0.11", "10.2.2.11"),
        },
        fields={"mtu": 1400},
    ),
    "options": Case(
        [subnet("10.3.0.0/24"), subnet("fd00:3::/64", dns_nameservers=["fd00:3::35"])],
        {
            "firmware": port("10.3.0.10", "fd00:3::10", v4=IPXE, v6=IPXE_V6),
            "ipxe": port("10.3.0.11", "fd00:3::11", v4=IPXE, v6=IPXE_V6, ipxe=True),
            "numbers": port("10.3.0.12", v4=NUMBERS, v6={"141": "no address of this family"}),
            "texts": port("10.3.0.13", v4=TEXTS),
            "addresses": port("10.3.0.14", v4=ADDRESSES),
            "hex": port("10.3.0.15", "fd00:3::15", v4=HEX, v6=ASSORTED_V6),
            "withheld": port("10.3.0.16", v4={"router": "", "classless-static-route": ""}),
            "bad": port("10.3.0.17", v4=BAD),
            "text id": port("10.3.0.18", v4={"client-id": "blade-7"}, sends={61: b"blade-7"}),
            "hex id": port(
                "10.3.0.19", v4={"61": "ff:00:00:02:c9", "224": "1"}, sends={61: b"\xff\0\0\2\xc9"}
            ),
            "own id and name": port("10.3.0.20", sends={61: b"\0mine", 12: b"chosen"}),
        },
    ),
    "stateless": Case(
        [
            subnet("10.4.0.0/24", gateway_ip="10.44.0.1"),
            subnet("fd00:4::/64", "dhcpv6-stateless", dns_nameservers=["fd00:4::53"]),
        ],
        {
            "plain": port("10.4.0.10"),
            "options": port("10.4.0.11", v4={"224": "four"}, v6={"dns-server": "[fd00:4::54]"}),
        },
    ),
    "slaac": Case(
        [subnet("10.5.0.0/24", gateway_ip=None), subnet("fd00:5::/64", "slaac")],
        {"plain": port("10.5.0.10"), "ovn metadata": port("10.5.0.3", fields=OVN_METADATA)},
    ),
    "ipv6 only": Case(
        [
            subnet("fd00:6::/64", "dhcpv6-stateful", dns_nameservers=["::"]),
            subnet("fd00:6:1::/48"),
        ],
        {"no resolver": port("fd00:6::10"), "wide prefix": port("fd00:6:1::10")},
    ),
}


def create(cloud, case, **network_fields):
    """Make the case in a real Neutron. Returns the network's id, and its ports by name."""
    owned = {"project_id": uuid.uuid4().hex}
    network_id = cloud.create("network", **owned, **case.fields, **network_fields)["id"]
    owned["network_id"] = network_id
    subnets = [cloud.create("subnet", **owned, **each) for each in case.subnets]
    if case.router:
        cloud.attach(cloud.router(owned["project_id"])["id"], subnets[0]["id"])
    return network_id, {
        name: cloud.create(
            "port",
            fixed_ips=[{"ip_address": address} for address in each.addresses],
            extra_dhcp_opts=each.extra_dhcp_opts,
            **owned,
            **each.fields_on(network_id),
        )
        for name, each in case.ports.items()
    }


def replies(wire, mac, case, guest, is_served):
    """Return the guest's replies, keyed by exchange. An exchange without a reply is left out.

    A busy or restarting server is silent too, so an exchange counts as unanswered only after a
    retry. A served guest's lease is always waited for.
    """
    silences = []

    def settled():
        found = _ask_everything(wire, mac, case, guest)
        silences.append({exchange for exchange, reply in found.items() if not reply})
        is_certain = not silences[-1] or silences[-2:-1] == silences[-1:]
        return is_certain and (not is_served or found.get("ack") or found.get("reply")) and found

    found = wait.until(settled, 90, f"a lease for {mac}")
    return {exchange: reply for exchange, reply in found.items() if reply}


def _ask_everything(wire, mac, case, guest):
    found = {}
    with wire.probe(mac, seconds=3) as probe:
        versions = {each["ip_version"] for each in case.subnets}
        if 4 in versions:
            sent = guest.sends | (dhcp_probe.IPXE_V4 if guest.ipxe else {})
            found["offer"], found["ack"] = probe.lease4(sent)
        if 6 in versions:
            sent = dhcp_probe.IPXE_V6 if guest.ipxe else {}
            # A server may answer a new guest before it has learned the guest's MAC.
            if not probe.ask6(dhcp_probe.INFORMATION_REQUEST, sent):
                return found | {"information": None}
            found["advertise"], found["reply"] = probe.lease6(sent)
            found["information"] = probe.ask6(dhcp_probe.INFORMATION_REQUEST, sent)
    return found
