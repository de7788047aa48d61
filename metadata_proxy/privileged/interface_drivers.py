"""The interface drivers, which plug a DHCP port's device into its namespace and its bridge."""

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from metadata_proxy.privileged import links, ovsdb, system
from metadata_proxy.privileged.system import checked, has_device, ip

OPENVSWITCH, LINUXBRIDGE, NULL = "openvswitch", "linuxbridge", "null"

_DEAD_VLAN = 4095
_APPEAR_SECONDS = 5

# The name and index of each veth's host-side (outer) end that has been seen on a Linux bridge.
_bridged: dict[str, int] = {}
_only: list[object] = []


@dataclass(frozen=True)
class InterfaceDriver:
    """The interface driver's settings. `vsctl` has ovs-vsctl's arguments for reaching OVSDB."""

    kind: str
    veth: bool = False
    bridge: str = ""
    vsctl: Sequence[str] = ()

    def __post_init__(self) -> None:
        if _only and _only != [self.kind, self.veth, self.bridge, *self.vsctl]:
            raise OSError("the helper was started for another interface driver")

    def device(self, port_id: str) -> str:
        return f"{'ns-' if self.veth else 'tap'}{port_id[:11]}"


def allow_only(driver: InterfaceDriver) -> None:
    """Refuse any other settings from now on: they become arguments of commands that root runs."""
    _only[:] = [driver.kind, driver.veth, driver.bridge, *driver.vsctl]


def _outer(device: str) -> str:
    return f"tap{checked(device)[3:]}"


def plug(driver: InterfaceDriver, namespace: str, device: str, port_id: str, mac: str) -> None:
    """Create the device in the namespace, after removing any remains of an earlier attempt."""
    if driver.kind == NULL:
        raise OSError(f"interface_driver is null, and nothing has put {device} in {namespace}")
    unplug(driver, device)
    outer = _outer(device)
    if driver.veth:
        ip([f"link add {outer} type veth peer name {device} address {mac} netns {namespace}"])
        return
    _add_to_switch(driver, outer, port_id, mac)
    deadline = time.monotonic() + _APPEAR_SECONDS
    while not has_device(device) and time.monotonic() < deadline:
        time.sleep(0.02)
    ip([f"link set {device} address {mac}", f"link set {device} netns {namespace}"])


def configure_host_end(
    driver: InterfaceDriver, device: str, port_id: str, mac: str, mtu: int
) -> None:
    """Configure a veth's outer end, unless the L2 agent has moved it to another namespace."""
    outer = _outer(device)
    if not (driver.veth and has_device(outer)):
        return
    try:
        # Guests could otherwise reach the host through its link-local address.
        system.sysctl({f"ipv6/conf/{outer}/disable_ipv6": 1})
        ip([f"link set {outer} up" + (f" mtu {mtu}" if mtu else "")])
    except OSError:
        if has_device(outer):
            raise
    if driver.kind == OPENVSWITCH and not _vsctl(
        driver, "--if-exists", "get", "Port", outer, "name"
    ):
        _add_to_switch(driver, outer, port_id, mac)


def detached_veths(driver: InterfaceDriver, devices: Sequence[str]) -> set[str]:
    """The veths whose bridge port is missing or broken. Internal ports lose carrier instead.

    Open vSwitch keeps forwarding without its database, so if OVSDB is down no veth is reported.
    """
    if driver.kind == LINUXBRIDGE:
        return {device for device in devices if _has_left_bridge(_outer(device))}
    if not (driver.kind == OPENVSWITCH and driver.veth and devices):
        return set()
    only = _outer(devices[0]) if len(devices) == 1 else None
    try:
        working = ovsdb.working_interfaces(driver.vsctl, only)
    except OSError:
        return set()
    return {device for device in devices if _outer(device) not in working}


def vlan_tag(driver: InterfaceDriver, device: str) -> int | None:
    if not (record := ovsdb.port_record(driver.vsctl, _outer(device))):
        raise OSError(f"it has no port {_outer(device)}")
    return record[0]


def _has_left_bridge(outer: str) -> bool:
    """Whether the device was on a bridge and no longer is. The L2 agent will not reattach it."""
    try:
        if links.has_master(index := socket.if_nametoindex(outer)):
            _bridged[outer] = index
            return False
    except OSError:  # It is gone or in another namespace, so only the carrier can tell.
        return False
    return _bridged.get(outer) == index


def unplug(driver: InterfaceDriver, device: str) -> None:
    """Remove the device's switch port and veth pair."""
    outer = _outer(device)
    if driver.kind == OPENVSWITCH:
        _vsctl(driver, "--if-exists", "del-port", outer)
    if driver.veth:
        delete_device(outer)
        _bridged.pop(outer, None)


def delete_device(name: str) -> None:
    try:
        if has_device(name):
            ip([f"link delete {checked(name)}"])
    except OSError:
        if has_device(name):  # Otherwise it was deleted together with its veth peer.
            raise


def _add_to_switch(driver: InterfaceDriver, name: str, port_id: str, mac: str) -> None:
    """Add the port on the dead VLAN, which isolates it until the L2 agent sets the real one."""
    external_ids = {"iface-id": port_id, "iface-status": "active", "attached-mac": mac}
    _vsctl(
        driver,
        *("add-port", driver.bridge, name),
        *(f"tag={_DEAD_VLAN}", "vlan_mode=trunk", f"trunks={_DEAD_VLAN}"),
        *("--", "set", "Interface", name),
        *([] if driver.veth else ["type=internal"]),
        *(f'external_ids:{key}="{value}"' for key, value in external_ids.items()),
    )


def _vsctl(driver: InterfaceDriver, *words: str) -> str:
    return system.run("ovs-vsctl", *driver.vsctl, "--", *words).strip()


def exists(namespace: str) -> bool:
    return os.path.lexists(system.NAMESPACES / checked(namespace))
