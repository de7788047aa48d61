"""Render dnsmasq's arguments and files. No I/O.

They contain only IDs, addresses, validated names and re-encoded options, never a tenant's raw text.
"""

import hashlib
import ipaddress
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import reply_size
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.agents.network.settings import DnsmasqOptions
from metadata_proxy.model.dns_names import DnsName, generated_name
from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.dhcp import policy
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption
from metadata_proxy.protocols.dhcp.policy import DhcpSettings, PortOffer, ServicePorts

LOG = logging.getLogger(__name__)

# The reload check: the files hold their own digest (the generation) as a DNS name and as DHCP
# options, so an answer shows which files dnsmasq has loaded.
RELOAD_CHECK_NAME = "generation.metadata-proxy.invalid"
RELOAD_CHECK_OPTION = {4: 254, 6: 65000}

# dnsmasq would read the rest of a longer line as a separate line.
_LONGEST_LINE = 1000
_ADDRESSES_PER_LINE = 8


@dataclass(frozen=True)
class DnsmasqFiles:
    """The files' texts, in the order of writing: the reload check's record must change last."""

    texts: Mapping[str, str]
    generation: bytes


@dataclass(frozen=True, slots=True)
class PortLines:
    """One port's part of each file.

    `route_bytes` lists each subnet whose routes may not fit in this port's reply, with the bytes
    available for them.
    """

    port: Port
    offer: PortOffer
    hosts: str
    names: str
    options: str
    route_bytes: tuple[tuple[str, int], ...] = ()


def arguments(
    network: Network,
    segment: Segment,
    folder: Path,
    dhcp_settings: DhcpSettings,
    options: DnsmasqOptions,
) -> list[str]:
    """Return the same arguments as the stock agent's, so either agent can adopt the process."""
    lease = "infinite" if dhcp_settings.lease == policy.FOREVER else f"{dhcp_settings.lease}s"
    ranges = list(filter(policy.has_range, segment.served))
    words = ["--no-hosts"]
    if options.forwarders or not options.local_resolv:
        words.append("--no-resolv")
    words += [pid_argument(folder), f"--dhcp-hostsfile={folder}/host"]
    words += [f"--addn-hosts={folder}/addn_hosts", f"--dhcp-optsfile={folder}/opts"]
    words += [f"--dhcp-leasefile={folder}/leases", "--dhcp-match=set:ipxe,175"]
    words += ["--dhcp-userclass=set:ipxe6,iPXE", "--local-service", "--bind-dynamic"]
    for subnet in ranges:
        size = subnet.cidr.netmask if subnet.version == 4 else subnet.cidr.prefixlen
        start = subnet.cidr.network_address
        words.append(f"--dhcp-range=set:subnet-{subnet.id},{start},static,{size},{lease}")
    if network.mtu > 0:
        words.append(f"--dhcp-option-force=option:mtu,{network.mtu}")
    address_count = sum(subnet.cidr.num_addresses for subnet in ranges)
    words.append(f"--dhcp-lease-max={min(address_count, options.lease_max)}")
    for timer, seconds in ("T1", dhcp_settings.renewal), ("T2", dhcp_settings.rebinding):
        if seconds:
            words.append(f"--dhcp-option-force=option:{timer},{seconds}s")
    if options.txt_record:
        words.append(f"--txt-record={options.txt_record}")
    words.append(f"--conf-file={options.config_file or '/dev/null'}")
    words += [f"--server={server}" for server in options.forwarders]
    if dhcp_settings.domain:
        words.append(f"--domain={dhcp_settings.domain}")
    if dhcp_settings.broadcast:
        words.append("--dhcp-broadcast")
    if options.log_folder:
        log = Path(options.log_folder, network.id, "dhcp_dns_log")
        words += ["--log-queries", "--log-dhcp", f"--log-facility={log}"]
    return words


def pid_argument(folder: Path) -> str:
    return f"--pid-file={folder}/pid"


def confinement(device: str) -> list[str]:
    """Return the arguments that bind dnsmasq to one device, so several can share a namespace."""
    return [f"--interface={device}", "--except-interface=lo"]


def subnet_options(
    network: Network, segment: Segment, service_ports: ServicePorts, dhcp_settings: DhcpSettings
) -> dict[str, tuple[DhcpOption, ...]]:
    found = {}
    for subnet in network.subnets:
        proxy_address = (
            segment.address_in(subnet)
            if policy.proxies_metadata(subnet, service_ports, dhcp_settings)
            else None
        )
        agents = service_ports.dhcp_addresses.get(subnet.id, ())
        found[subnet.id] = policy.subnet_options(
            subnet,
            network,
            dhcp_settings,
            hop=policy.metadata_hop(subnet, service_ports, proxy_address),
            resolvers=agents if len(agents) > 1 else (),
            route_bytes=reply_size.usual_route_bytes(subnet, dhcp_settings.domain),
        )
    return found


def port_lines(port: Port, subnets: Mapping[str, Subnet], dhcp_settings: DhcpSettings) -> PortLines:
    offer = policy.port_offer(port, subnets, dhcp_settings.domain)
    extras = offer.extras
    leases = [(key, _lease_name(name, dhcp_settings.domain)) for key, name in offer.leases]
    route_bytes: dict[str, int] = {}
    for key, name in leases:
        if (subnet := subnets[key]).version == 4:
            max_bytes = reply_size.route_bytes(
                subnet, name.hostname, dhcp_settings.domain, extras.options
            )
            most = reply_size.most_route_bytes(subnet, len(subnets))
            if max_bytes < most and max_bytes < reply_size.usual_route_bytes(
                subnet, dhcp_settings.domain
            ):
                route_bytes[key] = min(max_bytes, route_bytes.get(key, max_bytes))
    tag = [f"set:port-{port.id}"] if extras.options or route_bytes else []
    # dnsmasq recognises hex by its colons. A single byte has none, so it was given as text.
    spelled = extras.client_id.hex(":") if len(extras.client_id) > 1 else extras.client_id.decode()
    start = [port.mac, *([f"id:{spelled}"] if spelled else [])]
    # dnsmasq uses the last matching line, so this one must come before the DHCPv4 lines.
    hosts = [[port.mac, "tag:dhcpv6", *tag]] if offer.stateless and tag else []
    for subnet_id in dict(leases):
        names = [name for key, name in leases if key == subnet_id]
        if subnets[subnet_id].version == 4:
            hosts += [[*start, name.fqdn, name.address, *tag] for name in names]
            continue
        for group in [names[:_ADDRESSES_PER_LINE]] if dhcp_settings.address_lists else zip(names):
            addresses = [f"[{name.address}]" for name in group]
            hosts.append([*start, "tag:dhcpv6", group[0].fqdn, *addresses, *tag])
    return PortLines(
        port,
        offer,
        hosts=_text(map(",".join, hosts)),
        names=_text(f"{name.address}\t{name.fqdn} {name.hostname}".lower() for name in offer.names),
        options=_text(_option_line(f"port-{port.id}", option) for option in extras.options),
        route_bytes=tuple(route_bytes.items()),
    )


def _lease_name(name: DnsName, domain: str) -> DnsName:
    """Choose a name that dnsmasq accepts, or it drops the host line. DNS keeps the port's name."""
    for each in name, generated_name(name.address, domain):
        # Capitals would make dnsmasq apply the rules for international names.
        labels = each.fqdn.lower().removesuffix(".").split(".")
        if labels[0][0] != "_" and all(map(_is_host_label, labels)):
            return DnsName(each.address, labels[0], each.fqdn.lower())
    return generated_name(name.address, "")


def _is_host_label(label: str) -> bool:
    """Some builds of dnsmasq apply IDNA's rules for hyphens to every name."""
    if label.startswith("xn--"):
        try:
            return bool(label.encode().decode("idna"))
        except UnicodeError:
            return False
    return not (label.startswith("-") or label.endswith("-") or label[2:4] == "--")


def options_for(
    lines: PortLines, options: Mapping[str, Sequence[DhcpOption]]
) -> dict[str, list[DhcpOption]]:
    """Each subnet's options as this port gets them."""
    max_bytes = dict(lines.route_bytes)
    return {
        key: [reply_size.shortened(o, max_bytes[key]) if key in max_bytes else o for o in some]
        for key, some in options.items()
    }


def _shortened_routes(lines: PortLines, options: Mapping[str, Sequence[DhcpOption]]) -> str:
    return _text(
        f"tag:subnet-{key},{_option_line(f'port-{lines.port.id}', fewer)}"
        for key, max_bytes in lines.route_bytes
        for option in options.get(key, ())
        if (fewer := reply_size.shortened(option, max_bytes)) is not option
    )


def _option_line(tag: str, option: DhcpOption) -> str:
    code = str(option.code) if option.version == 4 else f"option6:{option.code}"
    fields = [f"tag:{tag}", *(f"tag:{each}" for each in option.tags), code]
    line = ",".join([*fields, option.value.spelling] if option.value.spelling else fields)
    if len(line) > _LONGEST_LINE and option.version == 4 and not option.value.addresses:
        return ",".join([*fields, option.value.data.hex(":")])
    return line


def _text(lines: Iterable[str]) -> str:
    text = ""
    for line in lines:
        if len(line.encode()) <= _LONGEST_LINE:
            text += f"{line}\n"
        else:
            LOG.warning("Left out a line that is too long for dnsmasq: %.80s", line)
    return text


def files(options: Mapping[str, Sequence[DhcpOption]], ports: Sequence[PortLines]) -> DnsmasqFiles:
    hosts = "".join([lines.hosts for lines in ports])
    names = "".join([lines.names for lines in ports])
    # dnsmasq sends the last line first. Option 121 must fit even if a guest also asks for 249.
    options = {
        key: sorted(some, key=lambda option: option.code == policy.ROUTES)
        for key, some in options.items()
    }
    opts = _text(_option_line(f"subnet-{key}", o) for key, some in options.items() for o in some)
    opts += "".join([_shortened_routes(lines, options) for lines in ports if lines.route_bytes])
    opts += "".join([lines.options for lines in ports])
    generation = hashlib.sha256(f"{hosts}\0{opts}\0{names}".encode()).digest()[:8]
    # Sent only to a client that has no host line of that family.
    opts += f"tag:!known,{RELOAD_CHECK_OPTION[4]},{generation.hex(':')}\n"
    opts += f"tag:!known,option6:{RELOAD_CHECK_OPTION[6]},{generation.hex(':')}\n"
    names += f"{reload_check_address(generation)}\t{RELOAD_CHECK_NAME}\n"
    return DnsmasqFiles({"host": hosts, "opts": opts, "addn_hosts": names}, generation)


def reload_check_address(generation: bytes) -> ipaddress.IPv6Address:
    """In 100::/64, which RFC 6666 sets aside for traffic that is to be discarded."""
    return ipaddress.IPv6Address(b"\x01" + bytes(7) + generation)
