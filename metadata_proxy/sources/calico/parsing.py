"""Turn Calico's endpoints and subnets into an inventory. No I/O.

A value that cannot be parsed costs only its own key, and a bad item in a list only that item.
"""

import collections
import contextlib
import ipaddress
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from metadata_proxy.model import addresses
from metadata_proxy.model.constants import TAP_NAME
from metadata_proxy.model.ids import checked_id
from metadata_proxy.model.inventory import Inventory, UnusableRecord
from metadata_proxy.model.network import SLAAC, STATEFUL, Network, Subnet
from metadata_proxy.model.port import AddressPair, FixedIp, Port
from metadata_proxy.sources.calico.client import KeyValue
from metadata_proxy.sources.calico.keys import Keys

_Parsed = TypeVar("_Parsed")

_NETWORK, _FQDN = "openstack.projectcalico.org/network-id", "openstack.projectcalico.org/fqdn"
_PROJECT = "projectcalico.org/openstack-project-id"
_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
_REASON_CHARACTERS = 200


def inventory(
    keys: Keys, endpoints: Iterable[KeyValue], subnets: Iterable[KeyValue], last: Inventory
) -> Inventory:
    """A subnet that has become unusable keeps its version in `last`."""
    unusable: list[UnusableRecord] = []
    found = ports(keys, endpoints, unusable)
    networks = _networks(keys, subnets, {port.network_id for port in found}, last, unusable)
    placed = [_in_subnets(port, networks[port.network_id]) for port in found]
    if not _lacks_a_subnet(placed):
        # A subnet whose network cannot be read is then some other host's concern.
        unusable = [each for each in unusable if each.kind != "subnet" or each.network_id]
    return Inventory({port.id: port for port in placed}, networks, unusable=tuple(unusable))


def ports(keys: Keys, endpoints: Iterable[KeyValue], unusable: list[UnusableRecord]) -> list[Port]:
    """Parse one host's endpoints. Of several for one port, the last that was written counts.

    Calico leaves an endpoint behind when its port is detached. If the newest is unusable, so is
    the port, since an older one may name another instance.
    """
    newest: dict[str, Port | UnusableRecord] = {}
    instances = collections.defaultdict[str, set[str]](set)
    for entry in sorted(endpoints, key=lambda each: each.revision):
        parsed = _port_or_fault(keys, entry)
        newest[parsed.id] = parsed
        if isinstance(parsed, Port):
            instances[parsed.id].add(parsed.device_id)
        elif name := keys.endpoint_name(entry.key):
            instances[parsed.id].add(name.instance_id)
    unusable += (each for each in newest.values() if isinstance(each, UnusableRecord))
    return [
        replace(port, other_instances=tuple(sorted(instances[port.id] - {port.device_id})))
        for port in newest.values()
        if isinstance(port, Port)
    ]


def _port_or_fault(keys: Keys, entry: KeyValue) -> Port | UnusableRecord:
    try:
        return _port(json.loads(entry.value), keys.host)
    except _PARSE_ERRORS as error:
        name = keys.endpoint_name(entry.key)
        kind, key = ("port", name.port_id) if name else ("endpoint", entry.key[:_REASON_CHARACTERS])
        return UnusableRecord(kind, key, "", repr(error)[:_REASON_CHARACTERS])


def _port(raw: Any, host: str) -> Port:
    spec, annotations = raw["spec"], raw["metadata"]["annotations"]
    if spec["node"] != host:
        raise ValueError(f"its node is {spec['node']!r}")
    if not TAP_NAME.fullmatch(spec["interfaceName"]):
        raise ValueError(f"{spec['interfaceName']!r} is not a tap's name")
    mac, allowed = addresses.checked_mac(spec["mac"]), _items(spec, "allowedIps")
    # Each allowed pair is in both lists, and may equal a fixed address.
    fixed = collections.Counter(_items(spec, "ipNetworks")) - collections.Counter(allowed)
    fqdn = _text(annotations, _FQDN).removesuffix(".")
    names = (fqdn.partition(".")[0], f"{fqdn}.") if fqdn else ()
    return Port(
        id=checked_id(spec["endpoint"]),
        network_id=checked_id(annotations[_NETWORK]),
        mac=mac,
        fixed_ips=tuple(
            FixedIp("", addresses.checked_address(each.partition("/")[0]), *names) for each in fixed
        ),
        device_id=_text(spec, "workload"),
        project_id=_text(raw["metadata"].get("labels") or {}, _PROJECT),
        address_pairs=_usable(lambda text: _address_pair(mac, text), allowed),
        host=host,
        interface_name=spec["interfaceName"],
    )


def _address_pair(mac: str, text: str) -> AddressPair:
    """Calico appends /32 or /128 even to a pair that has a prefix length."""
    return AddressPair(mac, addresses.checked_cidr("/".join(text.split("/")[:2])))


def _text(raw: Mapping[str, Any], name: str) -> str:
    if not isinstance(text := raw.get(name) or "", str):
        raise TypeError(f"{name} is not a string")
    return text


def _items(raw: Mapping[str, Any], name: str) -> list[Any]:
    if not isinstance(items := raw.get(name) or [], list):
        raise TypeError(f"{name} is not a list")
    return items


def _usable(parse: Callable[[Any], _Parsed], items: Iterable[Any]) -> tuple[_Parsed, ...]:
    found = []
    for item in items:
        with contextlib.suppress(*_PARSE_ERRORS):
            found.append(parse(item))
    return tuple(found)


def concerns(keys: Keys, changed: KeyValue, current: Inventory) -> bool:
    """Whether a change to a subnet's key can alter the inventory. A deleted key has no value."""
    own = (subnet.id for network in current.networks.values() for subnet in network.subnets)
    known = {*own, *(record.id for record in current.unusable)}
    subnet_id = changed.key.removeprefix(keys.subnets)
    return (
        subnet_id in known
        or _lacks_a_subnet(current.ports.values())
        or _network_of(changed) in current.networks
    )


def _lacks_a_subnet(ports: Iterable[Port]) -> bool:
    return not all(ip.subnet_id for port in ports for ip in port.fixed_ips)


def _network_of(subnet: KeyValue) -> str:
    """The id of a subnet's network, or an empty string if the value does not tell."""
    try:
        return _text(json.loads(subnet.value), "network_id")
    except _PARSE_ERRORS:
        return ""


def _networks(
    keys: Keys,
    entries: Iterable[KeyValue],
    wanted: Collection[str],
    last: Inventory,
    unusable: list[UnusableRecord],
) -> dict[str, Network]:
    known = {each.id: (n.id, each) for n in last.networks.values() for each in n.subnets}
    subnets: dict[str, list[Subnet]] = {network_id: [] for network_id in sorted(wanted)}
    for entry in entries:
        subnet_id = entry.key.removeprefix(keys.subnets)
        last_network_id, last_subnet = known.get(subnet_id, ("", None))
        if not (network_id := _network_of(entry) or last_network_id):
            reason = "its value is not JSON with a network_id"
            unusable.append(UnusableRecord("subnet", subnet_id[:_REASON_CHARACTERS], "", reason))
        if network_id not in subnets:
            continue
        try:
            subnets[network_id].append(_subnet(subnet_id, json.loads(entry.value)))
        except _PARSE_ERRORS as error:
            reason = repr(error)[:_REASON_CHARACTERS]
            unusable.append(UnusableRecord("subnet", subnet_id, network_id, reason))
            subnets[network_id] += [last_subnet] if last_subnet else []
    return {key: Network(key, tuple(found)) for key, found in subnets.items()}


def _subnet(subnet_id: str, raw: Any) -> Subnet:
    cidr, gateway = addresses.checked_cidr(raw["cidr"]), _text(raw, "gateway_ip")
    if gateway and ipaddress.ip_address(gateway).version != cidr.version:
        raise ValueError("its gateway is of another IP version")
    # As for Calico's own agent, every other pair of modes means stateful DHCPv6.
    is_slaac = raw.get("ipv6_ra_mode") == raw.get("ipv6_address_mode") == SLAAC
    mode = None if cidr.version == 4 else SLAAC if is_slaac else STATEFUL
    return Subnet(
        id=checked_id(subnet_id),
        cidr=cidr,
        dhcp=True,  # Other subnets have no key.
        gateway=addresses.checked_address(gateway) if gateway else None,
        resolvers=_usable(addresses.checked_resolver, _items(raw, "dns_servers")),
        routes=_usable(
            lambda each: addresses.checked_route(each["destination"], each["nexthop"]),
            _items(raw, "host_routes"),
        ),
        address_mode=mode,
        ra_mode=mode,
    )


def _in_subnets(port: Port, network: Network) -> Port:
    """An endpoint does not name its subnets. An address in none of them gets no lease."""

    def placed(ip: FixedIp) -> FixedIp:
        address = ipaddress.ip_address(ip.address)
        return replace(ip, subnet_id=next((s.id for s in network.subnets if address in s.cidr), ""))

    return replace(port, fixed_ips=tuple(map(placed, port.fixed_ips)))
