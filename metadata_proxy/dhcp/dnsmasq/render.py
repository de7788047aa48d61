"""dnsmasq's arguments and files. No I/O.

Only ids, addresses, checked names and our own spelling of options get into them.
"""

import hashlib
import ipaddress
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.dhcp import policy
from metadata_proxy.dhcp.dnsmasq.layout import Segment
from metadata_proxy.dhcp.dnsmasq.settings import Dnsmasq
from metadata_proxy.dhcp.extras import Option
from metadata_proxy.dhcp.model import Network, Port, Subnet
from metadata_proxy.dhcp.policy import PortOffer, Rules, Surroundings

LOG = logging.getLogger(__name__)

# The files carry their own digest, as a name and as options, so an answer shows what was loaded.
PROOF_NAME = "generation.metadata-proxy.invalid"
PROOF_OPTION = {4: 254, 6: 65000}

# dnsmasq reads what follows as a line of its own.
_LONGEST_LINE = 1000
_ADDRESSES_PER_LINE = 8
# An option holds 255 bytes. At this size the longest spelling still fits in a line.
_ROUTE_BYTES = 248


@dataclass(frozen=True)
class Files:
    """In the order of writing: the proof must be the last thing to change."""

    texts: Mapping[str, str]
    generation: bytes


@dataclass(frozen=True, slots=True)
class Lines:
    """One port's part of each file."""

    port: Port
    offer: PortOffer
    hosts: str
    names: str
    options: str


def arguments(
    network: Network, segment: Segment, folder: Path, rules: Rules, own: Dnsmasq
) -> list[str]:
    """The same words as the stock agent's, so that either can take over the other's process."""
    lease = "infinite" if rules.lease == policy.FOREVER else f"{rules.lease}s"
    ranges = list(filter(policy.has_range, segment.served))
    words = ["--no-hosts"]
    if own.forwarders or not own.local_resolv:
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
    room = sum(subnet.cidr.num_addresses for subnet in ranges)
    words.append(f"--dhcp-lease-max={min(room, own.lease_max)}")
    for timer, seconds in ("T1", rules.renewal), ("T2", rules.rebinding):
        if seconds:
            words.append(f"--dhcp-option-force=option:{timer},{seconds}s")
    if own.txt_record:
        words.append(f"--txt-record={own.txt_record}")
    words.append(f"--conf-file={own.config_file or '/dev/null'}")
    words += [f"--server={server}" for server in own.forwarders]
    if rules.domain:
        words.append(f"--domain={rules.domain}")
    if rules.broadcast:
        words.append("--dhcp-broadcast")
    if own.log_folder:
        log = Path(own.log_folder, network.id, "dhcp_dns_log")
        words += ["--log-queries", "--log-dhcp", f"--log-facility={log}"]
    return words


def pid_argument(folder: Path) -> str:
    return f"--pid-file={folder}/pid"


def confinement(device: str) -> list[str]:
    """Lets several dnsmasq processes share a namespace."""
    return [f"--interface={device}", "--except-interface=lo"]


def subnet_options(
    network: Network, segment: Segment, around: Surroundings, rules: Rules
) -> dict[str, tuple[Option, ...]]:
    found = {}
    for subnet in network.subnets:
        own = segment.address_in(subnet) if policy.proxies_metadata(subnet, around, rules) else None
        agents = around.dhcp_addresses.get(subnet.id, ())
        found[subnet.id] = policy.subnet_options(
            subnet,
            network,
            rules,
            hop=policy.metadata_hop(subnet, around, own),
            resolvers=agents if len(agents) > 1 else (),
            route_bytes=_ROUTE_BYTES,
        )
    return found


def port_lines(port: Port, subnets: Mapping[str, Subnet], rules: Rules) -> Lines:
    offer = policy.port_offer(port, subnets, rules.domain)
    extras = offer.extras
    tag = [f"set:port-{port.id}"] if extras.options else []
    # A lone byte has no colon, by which dnsmasq knows hex; it can only have been a plain word.
    spelled = extras.client_id.hex(":") if len(extras.client_id) > 1 else extras.client_id.decode()
    start = [port.mac, *([f"id:{spelled}"] if spelled else [])]
    # dnsmasq takes the last line that matches, so for DHCPv4 this one must not be it.
    hosts = [[port.mac, "tag:dhcpv6", *tag]] if offer.stateless and tag else []
    for subnet_id in dict(offer.leases):
        names = [name for key, name in offer.leases if key == subnet_id]
        if subnets[subnet_id].version == 4:
            hosts += [[*start, name.fqdn, name.address, *tag] for name in names]
            continue
        for group in [names[:_ADDRESSES_PER_LINE]] if rules.address_lists else zip(names):
            addresses = [f"[{name.address}]" for name in group]
            hosts.append([*start, "tag:dhcpv6", group[0].fqdn, *addresses, *tag])
    return Lines(
        port,
        offer,
        hosts=_text(map(",".join, hosts)),
        names=_text(f"{name.address}\t{name.fqdn} {name.hostname}" for name in offer.names),
        options=_text(_option_line(f"port-{port.id}", option) for option in extras.options),
    )


def _option_line(tag: str, option: Option) -> str:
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


def files(options: Mapping[str, Sequence[Option]], ports: Sequence[Lines]) -> Files:
    hosts = "".join([lines.hosts for lines in ports])
    names = "".join([lines.names for lines in ports])
    opts = _text(_option_line(f"subnet-{key}", o) for key, some in options.items() for o in some)
    opts += "".join([lines.options for lines in ports])
    generation = hashlib.sha256(f"{hosts}\0{opts}\0{names}".encode()).digest()[:8]
    # Sent only to a client that has no host line of that family.
    opts += f"tag:!known,{PROOF_OPTION[4]},{generation.hex(':')}\n"
    opts += f"tag:!known,option6:{PROOF_OPTION[6]},{generation.hex(':')}\n"
    names += f"{proof_address(generation)}\t{PROOF_NAME}\n"
    return Files({"host": hosts, "opts": opts, "addn_hosts": names}, generation)


def proof_address(generation: bytes) -> ipaddress.IPv6Address:
    """In 100::/64, which RFC 6666 sets aside for traffic that is to be discarded."""
    return ipaddress.IPv6Address(b"\x01" + bytes(7) + generation)
