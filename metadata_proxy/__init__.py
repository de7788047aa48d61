"""A fork-safe replacement for Neutron's metadata and DHCP agents.

docs/architecture.md describes the packages, and which of them may import which.
"""

__version__ = "0.1.0"
