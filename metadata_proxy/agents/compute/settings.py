"""Parse and validate host mode's options."""

from dataclasses import dataclass

from oslo_config import cfg

from metadata_proxy.agents import settings as shared
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import required, required_number
from metadata_proxy.privileged import system
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.protocols.dns.settings import (
    DnsSettings,
)
from metadata_proxy.sources.neutron.sync_scheduler import SyncTiming


@dataclass(frozen=True)
class HostSettings:
    """Host mode's settings. `drop_flow_bridge` is the bridge that needs drop flows, if any."""

    dhcp_settings: DhcpSettings
    timing: SyncTiming
    fanout_hints: bool
    dns: DnsSettings
    drop_flow_bridge: str
    routes_via_own_address: bool


def parse(conf: cfg.ConfigOpts) -> HostSettings:
    return HostSettings(
        dhcp_settings=shared.parse_dhcp_settings(conf),
        timing=SyncTiming(
            call=shared.call_seconds(conf),
            longest_call=required_number(conf, "rpc_response_max_timeout"),
            retry=max(1, required_number(conf, "resync_interval")),
            interval=required_number(conf, "host_sync_interval"),
            spread=required_number(conf, "host_start_spread"),
            heartbeat=required_number(conf.agent, "report_interval"),
        ),
        fanout_hints=bool(conf.host_fanout_hints),
        dns=shared.parse_tap_dns(
            conf, "host mode", routed_only=required(conf, "host_dns_forwarding") == "routed"
        ),
        routes_via_own_address=bool(conf.host_routes_via_own_address),
        drop_flow_bridge=_bridge(conf) if conf.ovs.datapath_type == "netdev" else "",
    )


def _bridge(conf: cfg.ConfigOpts) -> str:
    try:
        return system.checked(required(conf.ovs, "integration_bridge"))
    except OSError as error:
        raise ConfigError(f"[ovs] integration_bridge: {error}") from None
