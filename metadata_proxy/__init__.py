"""A fork-safe replacement for Neutron's metadata and DHCP agents."""

__version__ = "0.1.0"
