"""Work out each port's last lease from dnsmasq's lease file. No I/O.

The file has only expiry times, so a lease's start is its expiry minus the lease time. Each start of
dnsmasq replaces the IPv4 leases with seeded ones. Those have expiry 0, as infinite leases do, and
dnsmasq adds their host names, so only a client ID shows that a guest has asked for such a lease.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from metadata_proxy.agents.network.dnsmasq.leases import Lease
from metadata_proxy.model.guest_status import ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER, Cidr, Port
from metadata_proxy.protocols.dhcp import policy

# dnsmasq raises a shorter lease time to this.
_SHORTEST_LEASE = 120


@dataclass(frozen=True)
class LeaseRecord:
    """One dnsmasq's leases, by address. `seconds` is the lease time, or None if it is infinite."""

    leases: Mapping[str, Lease]
    cidrs: Sequence[Cidr]
    seconds: int | None
    started_at: float


def lease_seconds(arguments: Iterable[str]) -> int | None:
    """Return the lease time on a command line, which may be older than the agent's config."""
    ranges = (word for word in arguments if word.startswith("--dhcp-range="))
    text = next(ranges, "").rpartition(",")[2].removesuffix("s")
    return max(_SHORTEST_LEASE, int(text)) if text.isdecimal() else None


def by_port(
    records: Sequence[LeaseRecord], network: Network, ports: Mapping[str, Port], now: float
) -> dict[str, ServiceUse]:
    by_subnet = {
        subnet.id: record
        for subnet in network.subnets
        for record in records
        if subnet.cidr in record.cidrs and not policy.is_automatic(subnet)
    }
    servers = Counter(
        ip.subnet_id for port in ports.values() if port.owner == DHCP_OWNER for ip in port.fixed_ips
    )
    found = {}
    for port in ports.values():
        uses = [
            _of_address(record, port, ip.address, now)
            for ip in port.fixed_ips
            if (record := by_subnet.get(ip.subnet_id))
        ]
        use = max(uses, key=lambda u: (u.last_at or 0, bool(u.last_result)), default=ServiceUse())
        # A guest takes its lease from only one of its subnet's DHCP agents.
        if not uses or any(servers[ip.subnet_id] > 1 for ip in port.fixed_ips):
            use.complete_since = now
        else:
            use.complete_since = max(each.complete_since or 0 for each in uses) or None
        found[port.id] = use
    return found


def _of_address(record: LeaseRecord, port: Port, address: str, now: float) -> ServiceUse:
    lease, is_v6 = record.leases.get(address), ":" in address
    if lease and (is_v6 or lease.holder == port.mac):
        result = "reply" if is_v6 else "ack"
        # A client may ask for a shorter lease, which makes the lease look older than it is.
        # DHCPv6 clients commonly do, so only an IPv4 lease is given a time.
        if lease.expiry and record.seconds and not is_v6:
            leased_at = lease.expiry - record.seconds
            return ServiceUse(
                leased_at if record.started_at - 2 < leased_at <= now else None, result
            )
        if lease.is_given:
            return ServiceUse(None, result)
        return ServiceUse(complete_since=record.started_at if record.seconds else now)
    if record.seconds and record.started_at < now - record.seconds:
        return ServiceUse(complete_since=now - record.seconds)  # An earlier lease has expired.
    # An IPv4 address without a seeded lease is newer than this dnsmasq. IPv6 has no seeded leases.
    return ServiceUse(complete_since=record.started_at if is_v6 else None)
