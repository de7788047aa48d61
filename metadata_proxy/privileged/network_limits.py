"""Generate the nftables rules that keep a network's floods from the built-in mode. No I/O.

They are in the network's own namespace. A client's limit comes first, so that one client cannot use
up its network's.
"""

from collections.abc import Sequence

from metadata_proxy.privileged.system import checked

TABLE = "netdev metadata_proxy_limits"

# The most packets a second from one MAC. Bursts may be twice as large, for networks too.
CLIENT_DHCP, CLIENT_DNS, CLIENT_CONNECTIONS = 20, 1024, 200
NETWORK_CONNECTIONS = 1000


def _over(rate: int) -> str:
    return f"limit rate over {int(rate)}/second burst {2 * int(rate)} packets"


def _per_mac(name: str, match: str, rate: int) -> list[str]:
    kind = "type ether_addr; flags dynamic, timeout; timeout 10s; gc-interval 20s;"
    rule = f"{match} update @{name} {{ ether saddr {_over(max(1, rate))} }}"
    return [f"add set {TABLE} {name} {{ {kind} }}", _drop(name, rule)]


def _drop(name: str, rule: str) -> str:
    return f'add rule {TABLE} limits {rule} counter drop comment "{name}"'


def table(devices: Sequence[str], dhcp_rate: int, dns_rate: int) -> str:
    """The commands that replace the table. Each rule that drops has its name as a comment."""
    dhcp, dns, syn = "udp dport { 67, 547 }", "udp dport 53", "tcp dport { 53, 80 } tcp flags syn"
    lines = [
        *(f"{verb} table {TABLE}" for verb in ("add", "delete", "add")),
        f"add chain {TABLE} limits",
        # Linux strips any number of tags for VLAN 0, but the rules below see through only two.
        _drop("nested_vlan", "meta protocol { 0x8100, 0x88a8 }"),
        *_per_mac(
            "client_dhcp", f"{dhcp} udp sport != {{ 67, 547 }}", min(CLIENT_DHCP, dhcp_rate // 4)
        ),
        # A relay has one MAC for many clients. But any guest can send from a relay's port.
        *_per_mac("relay_dhcp", f"{dhcp} udp sport {{ 67, 547 }}", dhcp_rate // 2),
        _drop("network_dhcp", f"{dhcp} {_over(dhcp_rate)}"),
        *_per_mac("client_dns", dns, min(CLIENT_DNS, dns_rate // 2)),
        _drop("network_dns", f"{dns} {_over(dns_rate)}"),
        *_per_mac("client_connections", syn, CLIENT_CONNECTIONS),
        _drop("network_connections", f"{syn} {_over(NETWORK_CONNECTIONS)}"),
        # With a damaged IPv6 header, no rule above matches, but the packet socket's filter does.
        f"add rule {TABLE} limits udp dport 547 accept",
        _drop("damaged_dhcp", "meta protocol ip6 @nh,48,8 17 @nh,336,16 547"),
    ]
    for number, device in enumerate(devices):
        hook = f'type filter hook ingress device "{checked(device)}" priority 0;'
        lines.append(f"add chain {TABLE} device_{number} {{ {hook} }}")
        lines.append(f"add rule {TABLE} device_{number} goto limits")
    return "\n".join([*lines, ""])
