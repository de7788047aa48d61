"""Addresses, id formats and program names that all packages must agree on."""

import re

METADATA_V4, METADATA_V6 = "169.254.169.254", "fe80::a9fe:a9fe"

# The addresses of host mode's service namespace. They are the same for every tap on every host.
SERVER_MAC = "02:00:a9:fe:a9:fe"
SERVER_V4, SERVER_V6 = METADATA_V4, "fe80::a9fe:a9fd"

# The formats that Neutron uses. Ids and MACs become parts of paths, commands and rules.
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
TAP_NAME = re.compile(r"tap[0-9a-f]{8}-[0-9a-f]{2}")
# The agent's end of the veth through which OVN's ports without a tap reach it.
LOCALPORT_DEVICE = re.compile(r"mp-i[0-9a-f]{8}-[0-9a-f]{2}")

# The socket in a service's private folder on which its workers report their state.
STATUS_SOCKET = "status.sock"

OVN_SERVICE = "ovn-metadata"

# The stock program that each service replaces.
STOCK_NAMES = {
    "metadata": "neutron-metadata-agent",
    "dhcp": "neutron-dhcp-agent",
    OVN_SERVICE: "neutron-ovn-metadata-agent",
}

# The DHCP service's mode for Calico, and the stock program that it replaces.
CALICO, CALICO_AGENT = "calico", "calico-dhcp-agent"
# The names by which a link to the agent selects what it runs.
STOCK_PROGRAMS = (*STOCK_NAMES.values(), CALICO_AGENT)
