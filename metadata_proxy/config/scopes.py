"""Which service or mode reads each option, so that `check` can warn of ignored settings."""

import enum
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.config import dhcp_options as dhcp
from metadata_proxy.config import options
from metadata_proxy.config.settings import Settings


class Scope(enum.Enum):
    """A condition under which an option is read. Each value completes "it is used only ..."."""

    ALWAYS = "by the agent"
    METADATA = "by the metadata service"
    METADATA_WORKERS = "by the metadata service, with serve_routers = true"
    NOVA_TLS = "by the metadata service, with nova_metadata_protocol = https"
    DHCP = "by the DHCP service"
    HOST = "by the DHCP service in host mode"
    DNSMASQ = "by the DHCP service in dnsmasq mode"
    HAPROXY = "in dnsmasq mode, with enable_isolated_metadata or force_metadata"
    RATE_LIMITS = "in dnsmasq mode, with isolated or forced metadata and rate_limit_enabled"
    OPENVSWITCH = "in dnsmasq mode, with the openvswitch interface_driver"
    OVSDB_TLS = "in dnsmasq mode, with an ssl: ovsdb_connection"
    RESOLV_CONF = "by the DHCP service, when dnsmasq_dns_servers is empty"


OF_METADATA = (Scope.METADATA, Scope.METADATA_WORKERS, Scope.NOVA_TLS)

_TABLE = {
    (Scope.ALWAYS,): """
        services health_bind reporter host state_path child_timeout report_interval
        log_agent_heartbeats""",
    (Scope.METADATA,): """
        serve_routers metadata_threads metadata_request_deadline nova_metadata_host
        nova_metadata_port nova_metadata_protocol metadata_proxy_shared_secret
        metadata_proxy_shared_secret_file metadata_proxy_shared_secret_credential""",
    (Scope.METADATA_WORKERS,): """
        metadata_proxy_socket_mode metadata_backlog metadata_workers identity_cache_seconds""",
    (Scope.NOVA_TLS,): "nova_metadata_insecure auth_ca_cert nova_client_cert nova_client_priv_key",
    (Scope.METADATA_WORKERS, Scope.HAPROXY): "metadata_proxy_socket",
    (Scope.METADATA, Scope.HOST, Scope.HAPROXY): "metadata_proxy_user metadata_proxy_group",
    (Scope.DHCP,): """
        dhcp_mode dns_domain dhcp_lease_duration dhcp_renewal_time dhcp_rebinding_time
        dhcp_broadcast_reply dnsmasq_enable_addr6_list dnsmasq_dns_servers resync_interval
        rpc_response_max_timeout enable_isolated_metadata force_metadata root_helper""",
    (Scope.RESOLV_CONF,): "dnsmasq_local_resolv",
    (Scope.HOST,): """
        host_fanout_hints host_sync_interval host_start_spread host_dns_forwarding
        host_dns_queries_per_second host_dns_open_queries host_routes_via_own_address
        host_dns_cache_kib datapath_type""",
    (Scope.DNSMASQ,): """
        num_sync_threads dhcp_driver interface_driver dhcp_confs external_pids dnsmasq_config_file
        dnsmasq_base_log_dir dnsmasq_txt_record dnsmasq_lease_max availability_zone
        kill_scripts_path check_child_processes_interval""",
    (Scope.HAPROXY,): " ".join(
        ["enable_metadata_network rate_limit_enabled", *(each.dest for each in dhcp.HAPROXY)]
    ),
    (Scope.RATE_LIMITS,): """
        ip_versions base_window_duration base_query_rate_limit burst_window_duration
        burst_query_rate_limit""",
    (Scope.OPENVSWITCH,): "ovs_use_veth ovsdb_connection ovsdb_timeout",
    (Scope.OVSDB_TLS,): "ssl_key_file ssl_cert_file ssl_ca_cert_file",
    (Scope.HOST, Scope.OPENVSWITCH): "integration_bridge",
}
SCOPES = {name: scopes for scopes, names in _TABLE.items() for name in names.split()}

_OUR_OPTIONS = {
    (group or "DEFAULT", option.dest) for group, listed in options.list_opts() for option in listed
}
# Options of the stock agents that this agent never reads, each with the reason.
_NEVER_READ = {
    ("DEFAULT", "resync_throttle"): "bursts of changes are always merged",
    ("DEFAULT", "bulk_reload_interval"): "bursts of changes are always merged",
    ("agent", "check_child_processes_action"): "a process that ends is always started again",
    ("agent", "root_helper_daemon"): "root_helper starts the privileged helper",
    ("cache", "enabled"): "only identity_cache_seconds turns on a cache",
}


@dataclass(frozen=True)
class Ignored:
    """A setting without effect. `is_expected` if it is probably meant for another program."""

    message: str
    is_expected: bool


def in_use(settings: Settings) -> set[Scope]:
    conf, has_dhcp = settings.conf, "dhcp" in settings.services
    metadata, dnsmasq = "metadata" in settings.services, has_dhcp and not settings.host_mode
    haproxy = dnsmasq and (conf.force_metadata or conf.enable_isolated_metadata)
    switch = dnsmasq and str(conf.interface_driver).endswith(("openvswitch", "OVSInterfaceDriver"))
    applies = {
        Scope.ALWAYS: True,
        Scope.METADATA: metadata,
        Scope.METADATA_WORKERS: "metadata" in settings.worker_services,
        Scope.NOVA_TLS: metadata and conf.nova_metadata_protocol == "https",
        Scope.DHCP: has_dhcp,
        Scope.HOST: has_dhcp and settings.host_mode,
        Scope.DNSMASQ: dnsmasq,
        Scope.HAPROXY: haproxy,
        Scope.RATE_LIMITS: haproxy and conf.metadata_rate_limiting.rate_limit_enabled,
        Scope.OPENVSWITCH: switch,
        Scope.OVSDB_TLS: switch and str(conf.ovs.ovsdb_connection).startswith("ssl:"),
        Scope.RESOLV_CONF: has_dhcp and not any(conf.dnsmasq_dns_servers),
    }
    return {scope for scope in Scope if applies[scope]}


def why_ignored(section: str, name: str, used: Collection[Scope]) -> str | None:
    """Why an option has no effect in these scopes, or None if it may have one."""
    if (section, name) in _OUR_OPTIONS and not {*SCOPES[name]} & {*used}:
        return f"it is used only {', or '.join(scope.value for scope in SCOPES[name])}"
    return _NEVER_READ.get((section, name))


def ignored(settings: Settings, used: Collection[Scope]) -> Iterator[Ignored]:
    for file in settings.files:
        # All of Neutron's programs share this file, so it holds DHCP options on any node.
        is_shared = Path(file.source).name == "neutron.conf"
        for entry in file.entries:
            key, start = (entry.section, entry.name), f"{entry.place}: {entry.name} is ignored"
            if key in _NEVER_READ:
                yield Ignored(f"{start}; {_NEVER_READ[key]}", is_expected=True)
            elif key in _OUR_OPTIONS and entry.value and (reason := why_ignored(*key, used)):
                scopes = SCOPES[entry.name]
                for_metadata = scopes[0] in OF_METADATA
                runs = (Scope.METADATA if for_metadata else Scope.DHCP) in used
                mode = " in host mode" if runs and Scope.HOST in used and not for_metadata else ""
                hint = "" if runs else f" (services is {','.join(settings.services)})"
                yield Ignored(f"{start}{mode}; {reason}{hint}", is_shared and not runs)
