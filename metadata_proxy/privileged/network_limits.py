"""Generate the nftables rules that keep a network's floods from the built-in mode. No I/O.

They are in the network's own namespace. A client's limit comes first, so that one client cannot use
up its network's.
"""

from collections.abc import Sequence

from metadata_proxy.privileged.system import checked

TABLE = "netdev metadata_proxy_limits"

# Packets a second from one MAC. Bursts may be twice as large, for networks too.
CLIENT_DHCP, CLIENT_DNS, CLIENT_CONNECTIONS = 20, 1024, 200
NETWORK_CONNECTIONS = 1000


def _over(rate: int) -> str:
    return f"limit rate over {int(rate)}/second burst {2 * int(rate)} packets"


def table(devices: Sequence[str], dhcp_rate: int, dns_rate: int) -> str:
    """The commands that replace the table. A relay has one MAC for many clients, so is exempt."""
    dhcp, dns, syn = "udp dport { 67, 547 }", "udp dport 53", "tcp dport { 53, 80 } tcp flags syn"
    limits = {
        "dhcp": (dhcp, "udp sport != { 67, 547 }", CLIENT_DHCP, dhcp_rate),
        "dns": (dns, "", CLIENT_DNS, dns_rate),
        "connections": (syn, "", CLIENT_CONNECTIONS, NETWORK_CONNECTIONS),
    }
    lines = [f"{verb} table {TABLE}" for verb in ("add", "delete", "add")]
    lines.append(f"add chain {TABLE} limits")
    for name, (match, direct, client, network) in limits.items():
        kind = "type ether_addr; flags dynamic, timeout; timeout 10s; gc-interval 20s;"
        lines += [
            f"add set {TABLE} {name} {{ {kind} }}",
            f"add rule {TABLE} limits {match} {direct} "
            f"update @{name} {{ ether saddr {_over(client)} }} counter drop",
            f"add rule {TABLE} limits {match} {_over(network)} counter drop",
        ]
    for number, device in enumerate(devices):
        hook = f'type filter hook ingress device "{checked(device)}" priority 0;'
        lines.append(f"add chain {TABLE} device_{number} {{ {hook} }}")
        lines.append(f"add rule {TABLE} device_{number} goto limits")
    return "\n".join([*lines, ""])
