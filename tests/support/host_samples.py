"""Minimal settings and records for the unit tests of host mode."""

import ipaddress
import uuid

from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.host_services import HostServices
from metadata_proxy.agents.compute.settings import HostSettings
from metadata_proxy.agents.compute.taps import Tap, name_for
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.model.port import FixedIp, Port
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.protocols.dns.settings import DnsSettings
from metadata_proxy.sources.neutron.sync_scheduler import SyncTiming

HOST = "node-1"
SETTINGS = HostSettings(
    dhcp_settings=DhcpSettings(),
    timing=SyncTiming(call=60, longest_call=600, retry=5, interval=300, spread=30, heartbeat=30),
    fanout_hints=True,
    dns=DnsSettings(),
    drop_flow_bridge="",
    routes_via_own_address=False,
)


def numbered_id(number):
    return str(uuid.UUID(int=number << 96))


SUBNET = Subnet(numbered_id(1001), ipaddress.ip_network("10.0.0.0/24"), True, "10.0.0.1")
NETWORK = Network(numbered_id(1000), (SUBNET,), mtu=1450)


def port(number, device_id="a", **fields):
    usual = {
        "id": numbered_id(number),
        "network_id": NETWORK.id,
        "mac": f"fa:16:3e:00:00:{number:02x}",
        "fixed_ips": (FixedIp(SUBNET.id, f"10.0.0.{number}"),),
        "owner": "compute:nova",
        "device_id": device_id,
        "project_id": "project",
    }
    return Port(**usual | fields)


def tap(number, **fields):
    return Tap(**{"name": name_for(numbered_id(number)), "index": number} | fields)


def inventory(*ports, **fields):
    return Inventory({each.id: each for each in ports}, {NETWORK.id: NETWORK}, **fields)


def guest_table():
    return GuestTable(HostServices(SETTINGS, metadata=True), lambda: None)


def peer(entry):
    """The private address from which this guest's connections come."""
    return str(ipaddress.ip_address("10.0.0.0") + entry.redirect.redirect_id)
