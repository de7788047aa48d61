"""Parse and validate Calico mode's options."""

from dataclasses import dataclass, replace

from oslo_config import cfg

from metadata_proxy.agents import settings as shared
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.protocols.dns.settings import DnsSettings


@dataclass(frozen=True)
class CalicoSettings:
    dhcp_settings: DhcpSettings
    dns: DnsSettings
    routes_via_own_address: bool = False


def parse(conf: cfg.ConfigOpts) -> CalicoSettings:
    dhcp_settings = shared.parse_dhcp_settings(conf)
    return CalicoSettings(
        # There are no DHCP namespaces to route metadata to.
        replace(dhcp_settings, force_metadata=False, isolated_metadata=False),
        shared.parse_tap_dns(conf, "Calico mode", routed_only=False),
        bool(conf.host_routes_via_own_address),
    )
