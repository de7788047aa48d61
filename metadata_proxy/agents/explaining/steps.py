"""Judge the steps of a guest's path that more than one mode has. No I/O."""

from collections.abc import Mapping

from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.guest_status import ServiceUse
from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dhcp import policy

DEAD_VLAN = 4095
RESYNC = "run `metadata-proxy-ctl resync`, and then `metadata-proxy-ctl networks`"
NO_LEASE_NEEDED = Step("dhcp", "skipped", "the guest takes its address from SLAAC")

_CONSOLE = "see in `openstack console log show` whether the guest has booted"


def port_state(port: Port) -> Step:
    if port.owner.startswith("network:"):
        detail = f"the port belongs to Neutron itself ({port.owner}), not to a guest"
        return Step("port", "broken", detail, "give the guest's own id, address or MAC")
    if not port.admin_state_up:
        fix = f"openstack port set --enable {port.id}"
        return Step("port", "broken", "the port is disabled", fix)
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


def needs_lease(port: Port, network: Network) -> bool:
    return any(map(_gives_leases, subnets_of(port, network)))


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


def last_dhcp(use: ServiceUse, gap: str, now: float) -> Step:
    """`gap` says why the record may be incomplete. It is empty if the record is complete."""
    if use.last_result is None:
        fix = f"{_CONSOLE}, and whether it runs a DHCP client on the interface with this MAC"
        return _no_request("dhcp", "DHCP", use, gap, fix)
    detail = f"{use.last_result}, {_age(use, now)}"
    if use.last_result in ("ack", "reply"):
        return Step("dhcp", "ok", f"the last exchange ended with {detail}")
    # A guest is between two messages for a moment, and asks again after a NAK.
    fix = "if this persists, read the DHCP client's messages in the guest's console log"
    return Step("dhcp", "unknown", f"the last exchange gave no lease: {detail}", fix)


def last_metadata(use: ServiceUse, gap: str, now: float) -> Step:
    """A failed request is not a broken step, since the step after this one asks Nova afresh."""
    if use.last_at is None:
        fix = (
            f"{_CONSOLE}, runs cloud-init and has a route to 169.254.169.254; if its router or "
            "DHCP namespace is on another node, run this command there"
        )
        return _no_request("metadata", "metadata", use, gap, fix)
    # Every boot asks for some documents that do not exist.
    is_usual = use.last_result in (200, 404)
    detail = f"the last request got {use.last_result}, {_age(use, now)}"
    return Step("metadata", "ok" if is_usual else "unknown", detail)


def _no_request(step: str, service: str, use: ServiceUse, gap: str, fix: str) -> Step:
    if use.dropped:
        detail = f"the guest's limits dropped all of its {use.dropped} {service} requests"
        return Step(step, "broken", detail, "find what floods the agent from inside the guest")
    if gap:
        return Step(step, "unknown", f"no {service} request is recorded, but {gap}")
    return Step(step, "broken", f"the guest has never asked this node for {service}", fix)


def _age(use: ServiceUse, now: float) -> str:
    dropped = f"; its limits have dropped {use.dropped} requests" if use.dropped else ""
    age = f"{max(0, now - use.last_at):.0f} s ago" if use.last_at else "at an unknown time"
    return age + dropped
