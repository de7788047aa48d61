"""Reads and checks the options that several DHCP modes use."""

from oslo_config import cfg

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import required
from metadata_proxy.model.dns_names import is_domain
from metadata_proxy.protocols.dhcp.policy import FOREVER, DhcpSettings
from metadata_proxy.protocols.dns.settings import (
    DnsSettings,
    Forwarder,
    host_resolvers,
    read_forwarder,
)


def required_int(conf: cfg.ConfigOpts, name: str) -> int:
    return int(required(conf, name))


def call_seconds(conf: cfg.ConfigOpts) -> int:
    if (seconds := required_int(conf, "rpc_response_timeout")) < 1:
        raise ConfigError("rpc_response_timeout must be at least 1")
    return seconds


def parse_dhcp_settings(conf: cfg.ConfigOpts) -> DhcpSettings:
    if (domain := conf.dns_domain or "") and not is_domain(domain):
        raise ConfigError(f"dns_domain {domain} is not a domain name")
    if (lease := required_int(conf, "dhcp_lease_duration")) == 0:
        raise ConfigError(f"dhcp_lease_duration must be seconds above 0, or {FOREVER} for ever")
    return DhcpSettings(
        domain=domain,
        lease=lease,
        renewal=required_int(conf, "dhcp_renewal_time"),
        rebinding=required_int(conf, "dhcp_rebinding_time"),
        broadcast=bool(conf.dhcp_broadcast_reply),
        address_lists=bool(conf.dnsmasq_enable_addr6_list),
        force_metadata=bool(conf.force_metadata),
        isolated_metadata=bool(conf.enable_isolated_metadata),
        metadata_network=bool(conf.enable_metadata_network),
    )


def parse_tap_dns(conf: cfg.ConfigOpts, mode: str, *, routed_only: bool) -> DnsSettings:
    """The settings of the resolver on a compute host."""
    return DnsSettings(
        forwarders=parse_forwarders(conf, mode),
        routed_only=routed_only,
        queries_per_second=required_int(conf, "host_dns_queries_per_second"),
        open_queries=required_int(conf, "host_dns_open_queries"),
        cache_bytes=1024 * required_int(conf, "host_dns_cache_kib"),
    )


def parse_forwarders(conf: cfg.ConfigOpts, mode: str) -> tuple[Forwarder, ...]:
    if named := [each for each in conf.dnsmasq_dns_servers if each]:
        if wrong := [text for text in named if not read_forwarder(text)]:
            raise ConfigError(
                f"dnsmasq_dns_servers: {mode} takes [/DOMAIN/]ADDRESS[#PORT], "
                f"not {' or '.join(wrong)}"
            )
        return tuple(forwarder for text in named for forwarder in read_forwarder(text))
    if not conf.dnsmasq_local_resolv:
        return ()
    if not (found := host_resolvers()):
        raise ConfigError("dnsmasq_local_resolv is on, but /etc/resolv.conf names no server")
    return tuple(found)
