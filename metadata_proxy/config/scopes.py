"""Which service or mode reads each option, so that `check` can warn of ignored settings."""

import enum
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.config import options
from metadata_proxy.config.files import ConfigEntry
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.constants import CALICO, CALICO_AGENT, OVN_SERVICE


class Scope(enum.Enum):
    """A condition under which an option is read. Each value completes "it is used only ..."."""

    ALWAYS = "by the agent"
    BROKER = "by the metadata and DHCP services"
    METADATA = "by the metadata service"
    METADATA_WORKERS = "by the metadata service, with serve_routers = true"
    NOVA_TLS = "for metadata, with nova_metadata_protocol = https"
    DHCP = "by the DHCP service"
    HOST = "by the DHCP service in host mode"
    CALICO = f"by the DHCP service in Calico mode, which the name {CALICO_AGENT} selects"
    NETWORK = "by the DHCP service in dnsmasq mode or the built-in mode"
    DNSMASQ = "by the DHCP service in dnsmasq mode"
    BUILTIN = "by the DHCP service in the built-in mode"
    PROXY = "in dnsmasq mode or the built-in mode, with enable_isolated_metadata or force_metadata"
    HAPROXY = "in dnsmasq mode, with enable_isolated_metadata or force_metadata"
    RATE_LIMITS = (
        "in dnsmasq mode or the built-in mode, with isolated or forced metadata and "
        "rate_limit_enabled"
    )
    OPENVSWITCH = "in dnsmasq mode or the built-in mode, with the openvswitch interface_driver"
    OVSDB_TLS = "in dnsmasq mode or the built-in mode, with an ssl: ovsdb_connection"
    RESOLV_CONF = "by the DHCP service, when dnsmasq_dns_servers is empty"
    OVN = "by the OVN service"
    OVN_TLS = "by the OVN service, with an ssl: connection"


OF_METADATA = (Scope.METADATA, Scope.METADATA_WORKERS, Scope.NOVA_TLS)
OF_OVN = (Scope.OVN, Scope.OVN_TLS)

_TABLE = {
    (Scope.ALWAYS,): "services health_bind reporter host state_path child_timeout report_interval",
    (Scope.BROKER,): "log_agent_heartbeats",
    (Scope.METADATA,): "serve_routers",
    (Scope.METADATA, Scope.OVN): """
        metadata_threads metadata_request_deadline nova_metadata_host
        nova_metadata_port nova_metadata_protocol metadata_proxy_shared_secret
        metadata_proxy_shared_secret_file metadata_proxy_shared_secret_credential""",
    (Scope.METADATA_WORKERS,): "metadata_proxy_socket_mode metadata_workers identity_cache_seconds",
    (Scope.METADATA_WORKERS, Scope.OVN): "metadata_backlog",
    (Scope.NOVA_TLS,): "nova_metadata_insecure auth_ca_cert nova_client_cert nova_client_priv_key",
    (Scope.METADATA_WORKERS, Scope.PROXY, Scope.OVN): "metadata_proxy_socket",
    (Scope.METADATA, Scope.HOST, Scope.HAPROXY, Scope.CALICO): """
        metadata_proxy_user metadata_proxy_group""",
    (Scope.DHCP,): """
        dhcp_mode dns_domain dhcp_lease_duration dhcp_renewal_time dhcp_rebinding_time
        dhcp_broadcast_reply dnsmasq_enable_addr6_list dnsmasq_dns_servers resync_interval
        rpc_response_max_timeout enable_isolated_metadata force_metadata""",
    (Scope.DHCP, Scope.OVN): "root_helper",
    (Scope.RESOLV_CONF,): "dnsmasq_local_resolv",
    (Scope.HOST,): """
        host_fanout_hints host_sync_interval host_start_spread host_dns_forwarding
        datapath_type""",
    (Scope.HOST, Scope.CALICO): """
        host_dns_queries_per_second host_dns_open_queries host_dns_cache_kib
        host_routes_via_own_address""",
    (Scope.CALICO,): """
        etcd_host etcd_port etcd_timeout etcd_ca_cert_file etcd_cert_file etcd_key_file
        etcd_username etcd_password openstack_region""",
    (Scope.NETWORK,): """
        num_sync_threads dhcp_driver interface_driver dhcp_confs external_pids dnsmasq_txt_record
        availability_zone check_child_processes_interval""",
    (Scope.DNSMASQ,): """
        dnsmasq_config_file dnsmasq_base_log_dir dnsmasq_lease_max kill_scripts_path""",
    (Scope.BUILTIN,): "builtin_dhcp_requests_per_second builtin_dns_queries_per_second",
    (Scope.PROXY,): """
        enable_metadata_network rate_limit_enabled timeout_server timeout_http_request""",
    (Scope.HAPROXY,): "timeout_connect timeout_client timeout_http_keep_alive",
    (Scope.RATE_LIMITS,): """
        ip_versions base_window_duration base_query_rate_limit burst_window_duration
        burst_query_rate_limit""",
    (Scope.OPENVSWITCH,): "ovs_use_veth ovsdb_timeout",
    (Scope.OPENVSWITCH, Scope.OVN): "ovsdb_connection",
    (Scope.OVSDB_TLS,): "ssl_key_file ssl_cert_file ssl_ca_cert_file",
    (Scope.HOST, Scope.OPENVSWITCH): "integration_bridge",
    (Scope.OVN,): "ovn_sb_connection ovsdb_probe_interval ovsdb_connection_timeout",
    (Scope.OVN_TLS,): "ovn_sb_private_key ovn_sb_certificate ovn_sb_ca_cert",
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
    ("ovn", "ovsdb_retry_max_interval"): "a lost connection is tried again every few seconds",
    ("calico", "etcd_scheme"): "any of the three etcd_*_file options turns TLS on",
}
# Options that an operator of OVN's stock agent may expect the OVN service to read.
_NOT_UNDER_OVN = {
    ("DEFAULT", "transport_url"): "needs no broker",
    ("DEFAULT", "metadata_workers"): "has one worker",
    ("DEFAULT", "metadata_proxy_user"): "runs no haproxy",
    ("DEFAULT", "metadata_proxy_group"): "runs no haproxy",
    ("DEFAULT", "metadata_proxy_socket_mode"): "serves no metadata on that socket",
    ("metadata_rate_limiting", "rate_limit_enabled"): "has its own limits for each guest",
    ("ovs", "integration_bridge"): "takes the bridge from Open vSwitch's ovn-bridge",
    ("ovs", "datapath_type"): "takes the datapath from Open vSwitch",
}
# Options that the DHCP or metadata service reads in every mode but Calico's.
_NOT_UNDER_CALICO = {
    ("DEFAULT", "transport_url"): "needs no broker",
    ("DEFAULT", "resync_interval"): "reads etcd again within 20 s of a failure",
    ("DEFAULT", "rpc_response_max_timeout"): "needs no broker",
    ("DEFAULT", "enable_isolated_metadata"): "serves metadata only with --services metadata,dhcp",
    ("DEFAULT", "force_metadata"): "serves metadata only with --services metadata,dhcp",
    ("DEFAULT", "serve_routers"): "has no routers",
    ("DEFAULT", "reporter"): "sends no heartbeats",
    ("agent", "report_interval"): "sends no heartbeats",
}
# No stock agent has these, so whoever sets one expects this agent to read it.
_NEW_OPTIONS = re.compile("dhcp_mode|serve_routers|identity_cache_seconds|(host|builtin)_.*")


@dataclass(frozen=True)
class Ignored:
    """A setting without effect. `is_expected` if it is probably meant for another program."""

    message: str
    is_expected: bool


def in_use(settings: Settings) -> set[Scope]:
    conf, has_dhcp = settings.conf, "dhcp" in settings.services
    metadata, network = "metadata" in settings.services, settings.mode in ("dnsmasq", "builtin")
    builtin = settings.mode == "builtin"
    proxy = network and (conf.force_metadata or conf.enable_isolated_metadata)
    switch = network and str(conf.interface_driver).endswith(("openvswitch", "OVSInterfaceDriver"))
    ovn = OVN_SERVICE in settings.services
    applies = {
        Scope.ALWAYS: True,
        Scope.BROKER: settings.uses_broker,
        Scope.METADATA: metadata,
        Scope.METADATA_WORKERS: "metadata" in settings.worker_services,
        Scope.NOVA_TLS: (metadata or ovn) and conf.nova_metadata_protocol == "https",
        Scope.DHCP: has_dhcp,
        Scope.HOST: has_dhcp and settings.host_mode,
        Scope.CALICO: settings.mode == CALICO,
        Scope.NETWORK: network,
        Scope.DNSMASQ: network and not builtin,
        Scope.BUILTIN: builtin,
        Scope.PROXY: proxy,
        Scope.HAPROXY: proxy and not builtin,
        Scope.RATE_LIMITS: proxy and conf.metadata_rate_limiting.rate_limit_enabled,
        Scope.OPENVSWITCH: switch,
        Scope.OVSDB_TLS: switch and str(conf.ovs.ovsdb_connection).startswith("ssl:"),
        Scope.RESOLV_CONF: has_dhcp and not any(conf.dnsmasq_dns_servers),
        Scope.OVN: ovn,
        Scope.OVN_TLS: ovn
        and "ssl:" in f"{conf.ovn.ovn_sb_connection} {conf.ovs.ovsdb_connection}",
    }
    return {scope for scope in Scope if applies[scope]}


def why_ignored(section: str, name: str, used: Collection[Scope]) -> str | None:
    """Why an option has no effect in these scopes, or None if it may have one."""
    if Scope.OVN in used and (section, name) in _NOT_UNDER_OVN:
        return f"the OVN service {_NOT_UNDER_OVN[section, name]}"
    if Scope.CALICO in used and (section, name) in _NOT_UNDER_CALICO:
        return f"Calico mode {_NOT_UNDER_CALICO[section, name]}"
    if (section, name) in _OUR_OPTIONS and not {*SCOPES[name]} & {*used}:
        return f"it is used only {', or '.join(scope.value for scope in SCOPES[name])}"
    return _NEVER_READ.get((section, name))


def ignored(settings: Settings, used: Collection[Scope]) -> Iterator[Ignored]:
    for file in settings.files:
        # All of Neutron's programs share this file, so it holds DHCP options on any node.
        is_shared = Path(file.source).name == "neutron.conf"
        for entry in file.entries:
            key, start = (entry.section, entry.name), f"{entry.place}: {entry.name} is ignored"
            if Scope.OVN in used or Scope.CALICO in used:
                reason = entry.value and why_ignored(*key, used)
                is_expected = _is_expected_without_broker(settings, entry)
                if reason and not (is_shared and is_expected):
                    yield Ignored(f"{start}; {reason}", is_expected)
            elif key in _NEVER_READ:
                yield Ignored(f"{start}; {_NEVER_READ[key]}", is_expected=True)
            elif key in _OUR_OPTIONS and entry.value and (reason := why_ignored(*key, used)):
                scopes = SCOPES[entry.name]
                for_metadata = scopes[0] in OF_METADATA
                for_ovn = scopes[0] in OF_OVN
                runs = not for_ovn and (Scope.METADATA if for_metadata else Scope.DHCP) in used
                mode = " in host mode" if runs and Scope.HOST in used and not for_metadata else ""
                hint = "" if runs else f" (services is {','.join(settings.services)})"
                # A switch back needs this file, and `check` judges each of its lines.
                is_kept = Scope.BUILTIN in used and entry.name == "dnsmasq_config_file"
                is_expected = for_ovn or is_kept or (is_shared and not runs)
                yield Ignored(f"{start}{mode}; {reason}{hint}", is_expected)


def _is_expected_without_broker(settings: Settings, entry: ConfigEntry) -> bool:
    """Deployers set many stock options on every node. Guests notice the loss of only a few."""
    if entry.name == "dnsmasq_config_file":
        return settings.mode != CALICO
    if entry.name == "rate_limit_enabled":
        return not settings.conf.metadata_rate_limiting.rate_limit_enabled
    return not _NEW_OPTIONS.fullmatch(entry.name)
