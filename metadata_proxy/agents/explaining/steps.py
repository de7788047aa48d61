"""Judge the steps of a guest's path that more than one mode has. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.guest_status import GuestStatus, LeaseAttempts, ServiceUse
from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring.activity import ActivitySnapshot
from metadata_proxy.protocols.dhcp import policy

DEAD_VLAN = 4095
RESYNC = "run `metadata-proxy-ctl resync`, and then `metadata-proxy-ctl networks`"

_CONSOLE = "see in `openstack console log show` whether the guest has booted"
_NO_CLIENT = f"{_CONSOLE}, and whether it runs a DHCP client on the interface with this MAC"
# A working client follows an offer or a NAK with its next message at once, and soon has a lease.
_STALLED_SECONDS, _STALLED_FAILURES = 10, 5


def port_state(port: Port, *, has_status: bool = True) -> Step:
    if port.owner.startswith("network:"):
        detail = f"the port belongs to Neutron itself ({port.owner}), not to a guest"
        return Step("port", "broken", detail, "give the guest's own id, address or MAC")
    if not port.admin_state_up:
        fix = f"openstack port set --enable {port.id}"
        return Step("port", "broken", "the port is disabled", fix)
    if not has_status:
        return Step("port", "ok", "enabled, as of the last sync")
    # A port stays DOWN until DHCP is ready for it, so a later step may have the cause.
    if not port.active:
        return Step("port", "unknown", "enabled, but not ACTIVE: not plugged yet, or shut off")
    return Step("port", "ok", "enabled and ACTIVE")


def binding(port: Port) -> Step:
    if port.vif_type == "binding_failed":
        fix = (
            f"check that `openstack network agent list --host {port.host}` shows a live L2 agent "
            "that reaches the network, and then hard-reboot or migrate the instance"
        )
        return Step("binding", "broken", f"Neutron could not bind the port to {port.host}", fix)
    if not port.host:
        return Step("binding", "unknown", "the port is bound to no host")
    return Step("binding", "ok", f"bound to {port.host}")


def network_disabled(network: Network) -> Step:
    fix = f"openstack network set --enable {network.id}"
    return Step("network", "broken", "the network is disabled", fix)


def subnets_of(port: Port, network: Network) -> list[Subnet]:
    ids = {ip.subnet_id for ip in port.fixed_ips}
    return [subnet for subnet in network.subnets if subnet.id in ids]


def lease_versions(port: Port, network: Network) -> list[int]:
    """Return the IP versions in which DHCP has a lease for the port, IPv4 first."""
    return sorted({subnet.version for subnet in subnets_of(port, network) if _gives_leases(subnet)})


def _gives_leases(subnet: Subnet) -> bool:
    return policy.has_range(subnet) and not policy.is_automatic(subnet)


def subnets(port: Port, network: Network) -> Step:
    """A static address is no fault if it is IPv6, or if DHCP gives the guest another IPv4 one."""
    if not port.fixed_ips:
        fix = f"openstack port set --fixed-ip subnet=SUBNET {port.id}"
        return Step("subnet", "broken", "the port has no address", fix)
    if not (own := subnets_of(port, network)):
        return Step("subnet", "broken", "the agent does not know the port's subnets", RESYNC)
    needed = [subnet for subnet in own if subnet.version == 4] or own
    if not any(_gives_leases(subnet) or policy.is_automatic(subnet) for subnet in needed):
        subnet = needed[0]
        if subnet.dhcp:
            detail = f"the IPv6 modes or the prefix length of {subnet.cidr} rule out DHCPv6"
            fix = "use a dhcpv6-stateful subnet of /64 or longer, or a slaac subnet"
            return Step("subnet", "broken", detail, fix)
        fix = f"openstack subnet set --dhcp {subnet.id}"
        return Step("subnet", "broken", f"DHCP is disabled on {subnet.cidr}", fix)
    return Step("subnet", "ok", ", ".join(f"{each.cidr} {_method(each)}" for each in own))


def _method(subnet: Subnet) -> str:
    if policy.is_automatic(subnet):
        return "uses SLAAC"
    return "has DHCP" if _gives_leases(subnet) else "has no DHCP"


def vlan(device: str, tag: int | None, host: str) -> Step:
    if tag == DEAD_VLAN:
        fix = (
            f"the Open vSwitch agent on {host} has not wired the port: check that it runs and that "
            "the port's binding has not failed, and search its log for the port's id"
        )
        return Step("vlan", "broken", f"{device} is on the dead VLAN, {DEAD_VLAN}", fix)
    if tag is None:
        return Step("vlan", "unknown", f"{device} has no VLAN tag")
    return Step("vlan", "ok", f"{device} is on VLAN {tag}")


def offer(description: Mapping[str, object] | None) -> Step:
    if description is None:
        return Step("offer", "broken", "the agent does not know the port yet", RESYNC)
    return Step("offer", "ok", "DHCP offers the following", offer=description)


def record_gap(port: Port, since: float) -> str:
    """Say why a record that is complete from `since` may lack this guest's requests, if it may."""
    if port.created_at is not None and port.created_at >= since:
        return ""
    return "the guest may have asked before this node's record began"


def dhcp(by_version: Sequence[Step]) -> Step:
    """Join the verdicts for `lease_versions`. IPv4 decides, as many guests never use DHCPv6."""
    if not by_version:
        return Step("dhcp", "skipped", "the guest takes its address from SLAAC")
    return replace(by_version[0], detail="; ".join(step.detail for step in by_version))


def last_exchange(
    version: int, attempts: LeaseAttempts | None, dropped: int, gap: str, now: float
) -> Step:
    """Judge the worker's record. `gap` says why the record may be incomplete, if it may be."""
    name = f"DHCPv{version}"
    if attempts is None:
        if dropped:
            return _dropped("dhcp", "DHCP", dropped)
        if gap:
            return Step("dhcp", "unknown", f"no {name} request is recorded, but {gap}")
        detail = f"the guest has never asked this node for a {name} lease"
        return Step("dhcp", "broken", detail, _NO_CLIENT)
    ending = f"{attempts.last_result}, {_age(attempts.last_at, dropped, now)}"
    if not attempts.failures:
        return Step("dhcp", "ok", f"the last {name} exchange ended with {ending}")
    count = f"{attempts.failures} {name} exchanges" if attempts.failures > 1 else f"{name} exchange"
    detail = f"the last {count} gave no lease, ending with {ending}"
    if attempts.failures < _STALLED_FAILURES and now - attempts.last_at <= _STALLED_SECONDS:
        return Step("dhcp", "unknown", detail, "the guest may be mid-exchange; run this again")
    fix = (
        "read the DHCP client's messages in `openstack console log show`: after a nak it must drop "
        "its old address, and a firewall in the guest may be discarding the offers"
    )
    return Step("dhcp", "broken", detail, fix)


def last_lease(version: int, use: ServiceUse, gap: str, now: float) -> Step:
    """Judge dnsmasq's lease file, which shows no request that ended without a lease."""
    name = f"DHCPv{version} lease"
    if use.last_result:
        return Step("dhcp", "ok", f"dnsmasq gave a {name} {_age(use.last_at, 0, now)}")
    detail = f"dnsmasq holds no {name} for the guest"
    if gap:
        return Step("dhcp", "unknown", f"{detail}, but {gap}")
    detail += ", which never asked, never took the offer, or released the lease"
    return Step("dhcp", "broken", detail, f"search dnsmasq's log for the MAC; {_NO_CLIENT}")


def last_metadata(
    record: ActivitySnapshot, port: Port, gap: str, now: float, *, must_ask: bool
) -> Step:
    """Judge the last request. A failed one is not broken, since the next step asks Nova afresh.

    `must_ask` says that the guest needs no lease and that all of its metadata requests come
    here. Only then does the lack of a request mean that the guest has asked for nothing at all.
    """
    use = record.fill(GuestStatus.of(port, "served")).metadata
    if use.last_at is not None:
        age = _age(use.last_at, use.dropped, now)
        if record.is_unidentified(port):
            detail = f"the last request got 404 from the agent, which found no instance, {age}"
            fix = "search the agent's log for the reason; reboot the guest if cloud-init gave up"
            return Step("metadata", "unknown", detail, fix)
        detail = f"the last request got {use.last_result}, {age}"
        # Every boot asks Nova for some documents that do not exist.
        return Step("metadata", "ok" if use.last_result in (200, 404) else "unknown", detail)
    if sibling := record.served_sibling(port):
        return Step("metadata", "ok", f"the instance was served through its port {sibling}")
    if use.dropped:
        return _dropped("metadata", "metadata", use.dropped)
    if gap:
        return Step("metadata", "unknown", f"no metadata request is recorded, but {gap}")
    fix = (
        f"unless the guest uses a config drive, {_CONSOLE}, runs cloud-init and has a route to "
        "the metadata address"
    )
    if must_ask:
        return Step("metadata", "broken", "the guest has never asked this node for metadata", fix)
    # Behind haproxy, a request that fails because Neutron is down counts for no guest.
    detail = "the guest has never asked this node for metadata, or only while Neutron was down"
    fix += "; if its router or DHCP namespace is on another node, run this command there"
    return Step("metadata", "unknown", detail, fix)


def _dropped(step: str, service: str, count: int) -> Step:
    detail = f"the guest's limits dropped all of its {count} {service} requests"
    return Step(step, "broken", detail, "find what floods the agent from inside the guest")


def _age(at: float | None, dropped: int, now: float) -> str:
    age = f"{max(0, now - at):.0f} s ago" if at else "at an unknown time"
    return f"{age}; its limits have dropped {dropped} requests" if dropped else age
