"""Configure a DHCP namespace and its devices. Each entry point is safe to repeat after a crash."""

import errno
import ipaddress
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from metadata_proxy.model.constants import MAC, UUID
from metadata_proxy.privileged import CONTEXT, interface_drivers, links, system
from metadata_proxy.privileged.interface_drivers import InterfaceDriver
from metadata_proxy.privileged.system import checked, inside, ip, ip_show

_SYSCTLS = {
    # Removing one subnet's address must not take the others with it.
    "ipv4/conf/all/promote_secondaries": 1,
    "ipv4/ip_nonlocal_bind": 1,
    "ipv4/ip_forward": 0,
    "ipv6/conf/default/accept_ra": 0,
    # Neutron guarantees that the port's addresses are unique, so skip duplicate address detection.
    "ipv6/conf/default/accept_dad": 0,
}
_DAD_SECONDS = 4
# An L2 agent may take a veth's outer end down for a moment while it attaches it.
_CARRIER_SECONDS = 2


@dataclass(frozen=True)
class InterfaceConfig:
    """The desired state of a DHCP port's device. `siblings` are the namespace's other devices.

    `gateways` are the next hops of the default routes. None means that a sibling sets those routes.
    """

    namespace: str
    device: str
    port_id: str
    mac: str
    mtu: int
    addresses: Sequence[str]
    gateways: Sequence[str] | None
    siblings: Sequence[str]


def dhcp_namespace(name: str) -> str:
    """Refuse the namespaces of routers and other agents, in which the helper has no business."""
    if not (name.startswith("qdhcp-") and UUID.fullmatch(name[6:])):
        raise OSError(f"{name!r} is not a DHCP namespace")
    return name


@CONTEXT.entrypoint
def configure(driver_fields: Mapping[str, Any], config_fields: Mapping[str, Any]) -> bool:
    """Bring the namespace and device to the desired state. Returns whether the device is new."""
    driver, config = InterfaceDriver(**driver_fields), InterfaceConfig(**config_fields)
    namespace, device = dhcp_namespace(config.namespace), checked(config.device)
    if not (UUID.fullmatch(config.port_id) and MAC.fullmatch(config.mac)):
        raise OSError("the DHCP port's id or MAC is malformed")
    if not isinstance(config.mtu, int):
        raise OSError("the MTU is not a number")
    _make_namespace(namespace)
    present = _devices(namespace)
    if driver.kind != interface_drivers.NULL:
        for stale in present - {device, *config.siblings}:
            _remove(driver, namespace, stale)
    if device in present:
        if not (fault := _apply(driver, config)):
            return False
        if driver.kind == interface_drivers.NULL:
            raise OSError(f"{fault}, and interface_driver is null")
        _remove(driver, namespace, device)
    interface_drivers.plug(driver, namespace, device, config.port_id, config.mac)
    if fault := _apply(driver, config):
        raise OSError(fault)
    return True


def _apply(driver: InterfaceDriver, config: InterfaceConfig) -> str:
    """Configure the device. Returns why guests still cannot reach it, or "" if they can."""
    namespace, device = config.namespace, config.device
    interface_drivers.configure_host_end(driver, device, config.port_id, config.mac, config.mtu)
    with inside(namespace):
        if driver.kind != interface_drivers.NULL:
            system.fill_checksums(device)
        ip(link_commands(config, ip_show("address", "show", "dev", device)[0]))
        _route(config)
    deadline = time.monotonic() + (_CARRIER_SECONDS if driver.veth else 0.1)
    while _link_fault(namespace, device) and time.monotonic() < deadline:
        time.sleep(0.02)
    return _faults(driver, [(namespace, device)], ask_switch=True)[0]


@CONTEXT.entrypoint
def faults(
    driver_fields: Mapping[str, Any], places: Sequence[Sequence[str]], ask_switch: bool
) -> list[str]:
    """For each namespace and device, why guests cannot reach it, or "". Changes nothing."""
    return _faults(InterfaceDriver(**driver_fields), places, ask_switch=ask_switch)


@CONTEXT.entrypoint
def vlan_tag(driver_fields: Mapping[str, Any], device: str) -> int | None:
    """The tag of the device's Open vSwitch port, if it has one. Changes nothing."""
    return interface_drivers.vlan_tag(InterfaceDriver(**driver_fields), device)


def _faults(
    driver: InterfaceDriver, places: Sequence[Sequence[str]], *, ask_switch: bool
) -> list[str]:
    devices = [device for _, device in places]
    off = interface_drivers.detached_veths(driver, devices) if ask_switch else set()
    bridge = driver.bridge or "its bridge"
    return [
        _link_fault(namespace, device)
        or (f"{device} has no port on {bridge}" if device in off else "")
        for namespace, device in places
    ]


def _link_fault(namespace: str, device: str) -> str:
    try:
        with inside(namespace):
            has_carrier = links.has_carrier(socket.if_nametoindex(device))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINVAL):
            return f"the namespace {namespace} is gone"
        if error.errno in (None, errno.ENODEV):  # if_nametoindex sets no errno.
            return f"{device} is gone"
        raise
    return "" if has_carrier else f"{device} has no carrier"


def _make_namespace(namespace: str) -> None:
    if interface_drivers.exists(namespace) and not _is_mounted(namespace):
        system.run("ip", "netns", "delete", namespace)
    if not interface_drivers.exists(namespace):
        system.run("ip", "netns", "add", namespace)
    with inside(namespace):
        system.sysctl(_SYSCTLS)


def _is_mounted(namespace: str) -> bool:
    """An interrupted `ip netns add`, or a container's restart, leaves only an empty file."""
    try:
        with inside(namespace):
            return True
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False


def _devices(namespace: str) -> set[str]:
    with inside(namespace):
        return {name for _, name in socket.if_nameindex() if name.startswith(("tap", "ns-"))}


def link_commands(config: InterfaceConfig, link: Mapping[str, Any]) -> list[str]:
    """The `ip` commands that bring the device from `link` (`ip -json address show`) to `config`."""
    device = config.device
    commands = ["link set lo up"]
    if link["address"] != config.mac:
        commands.append(f"link set {device} address {config.mac}")
    if config.mtu and link["mtu"] != config.mtu:
        commands.append(f"link set {device} mtu {config.mtu}")
    commands.append(f"link set {device} up")
    present = {
        f"{each['local']}/{each['prefixlen']}"
        for each in link["addr_info"]
        if not each["local"].startswith("fe80:")
    }
    commands += [f"address delete {old} dev {device}" for old in present - {*config.addresses}]
    for address in map(ipaddress.ip_interface, config.addresses):
        if str(address) not in present:
            flag = "nodad" if address.version == 6 else "broadcast +"
            commands.append(f"address replace {address} dev {device} {flag}")
    return commands


def _route(config: InterfaceConfig) -> None:
    if config.gateways is None:
        return
    wanted = {ipaddress.ip_address(gateway).version: gateway for gateway in config.gateways}
    for version in 4, 6:
        family = f"-{version}"
        present = [r.get("gateway") for r in ip_show(family, "route", "show", "default")]
        if version not in wanted and present:
            system.run("ip", family, "route", "flush", "default")
        elif version in wanted and present != [wanted[version]]:
            # `onlink` admits a gateway outside the subnet.
            via = ("via", wanted[version], "dev", config.device, "onlink")
            try:
                system.run("ip", family, "route", "replace", "default", *via)
            except OSError:
                # A tenant can name a gateway that the kernel refuses. Only forwarded DNS needs it.
                system.run("ip", family, "route", "flush", "default")


@CONTEXT.entrypoint
def claim_address(namespace: str, device: str, address: str) -> bool:
    """Add a link-local IPv6 address. False if duplicate address detection finds it in use."""
    address = str(ipaddress.IPv6Address(address))

    def state() -> Mapping[str, Any] | None:
        listed = ip_show("address", "show", "dev", checked(device))[0]["addr_info"]
        return next((each for each in listed if each["local"] == address), None)

    with inside(dhcp_namespace(namespace)):
        if state() is None:
            system.sysctl({f"ipv6/conf/{device}/accept_dad": 1})
            ip([f"address add {address}/64 dev {device}"])
        deadline = time.monotonic() + _DAD_SECONDS
        while (found := state()) and found.get("tentative"):
            if found.get("dadfailed") or time.monotonic() > deadline:
                ip([f"address delete {address}/64 dev {device}"])
                return False
            time.sleep(0.1)
    return found is not None


@CONTEXT.entrypoint
def drop_address(namespace: str, device: str, address: str) -> None:
    with inside(dhcp_namespace(namespace)):
        ip([f"address flush dev {checked(device)} to {ipaddress.IPv6Address(address)}/128"])


@CONTEXT.entrypoint
def remove_device(driver_fields: Mapping[str, Any], namespace: str, device: str) -> None:
    _remove(InterfaceDriver(**driver_fields), dhcp_namespace(namespace), checked(device))


def _remove(driver: InterfaceDriver, namespace: str, device: str) -> None:
    if driver.kind == interface_drivers.NULL:
        return
    interface_drivers.unplug(driver, device)
    if interface_drivers.exists(namespace) and _is_mounted(namespace):
        with inside(namespace):
            interface_drivers.delete_device(device)


@CONTEXT.entrypoint
def remove_namespace(driver_fields: Mapping[str, Any], namespace: str) -> None:
    if not interface_drivers.exists(dhcp_namespace(namespace)):
        return
    for device in _devices(namespace) if _is_mounted(namespace) else ():
        _remove(InterfaceDriver(**driver_fields), namespace, device)
    system.run("ip", "netns", "delete", namespace)


ENTRY_POINTS: tuple[Callable[..., object], ...] = (
    *(configure, faults, vlan_tag, claim_address, drop_address),
    *(remove_device, remove_namespace),
)
