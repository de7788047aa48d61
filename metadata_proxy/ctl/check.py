"""`check`: report what would keep the agent from working, and how to fix it. It is read-only.

A check is skipped if an option that it depends on is invalid, because that option's default could
point it at a host or a path that the operator did not mean.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from metadata_proxy.config import scopes
from metadata_proxy.config.scopes import Scope
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import (
    Finding,
    builtin,
    calico,
    config,
    folders,
    forwarders,
    node,
    ovn,
    ovn_cloud,
    peers,
    programs,
    switch,
)
from metadata_proxy.ctl.outcome import Outcome, table


@dataclass(frozen=True)
class Check:
    """One check. It runs if `scope` is in use and all options matching `needs` are valid."""

    part: str
    scope: Scope
    needs: str
    online: Callable[[Settings], Iterable[Finding]]
    offline: Callable[[Settings], Iterable[Finding]] | None = None


_BROKER = "transport_url|control_exchange|(rabbit|kombu|tls)_.*|ssl(_(ca|cert|key)_file|_version)?"
_NOVA = "nova_.*|auth_ca_cert"
_OVSDB = "interface_driver|integration_bridge|ovsdb_connection|ssl_.*_file"
_OVN = "ovn_sb_.*|ovsdb_(connection(_timeout)?|probe_interval)"
_DNS = "dnsmasq_(dns_servers|local_resolv|config_file)"

_CHECKS = (
    Check("ovn", Scope.BROKER, "dhcp_mode|ovsdb_connection", ovn_cloud.on_node, ovn_cloud.in_files),
    Check("folders", Scope.ALWAYS, "state_path", folders.writable),
    Check("health", Scope.ALWAYS, "state_path|health_bind", node.health_listener),
    Check("stock", Scope.ALWAYS, "services", node.stock_agents),
    Check("stock", Scope.NETWORK, "state_path|dhcp_confs", node.stock_dhcp_agent),
    Check("selinux", Scope.METADATA_WORKERS, "services", node.selinux),
    Check("routers", Scope.HOST, "serve_routers", node.routers),
    Check("programs", Scope.DHCP, "interface_driver", programs.installed, programs.if_installed),
    Check("kernel", Scope.DHCP, "services", node.linux),
    Check("dnsmasq", Scope.DNSMASQ, "dhcp_mode", programs.dnsmasq, programs.dnsmasq),
    Check("haproxy", Scope.HAPROXY, "dhcp_mode", programs.haproxy, programs.haproxy),
    Check("conf-file", Scope.BUILTIN, _DNS, builtin.config_file, builtin.config_file),
    Check("helper", Scope.DHCP, "root_helper", programs.privileged_helper),
    Check("nft", Scope.HOST, "dhcp_mode", programs.nftables),
    Check("nft", Scope.CALICO, "dhcp_mode", programs.nftables),
    Check("nft", Scope.BUILTIN, "dhcp_mode", programs.nftables),
    Check("descriptors", Scope.BUILTIN, "state_path|dhcp_confs", builtin.descriptors),
    Check("inotify", Scope.DNSMASQ, "state_path|dhcp_confs", node.inotify),
    Check("socket", Scope.PROXY, "state_path|metadata_proxy_socket", node.metadata_socket),
    Check("switch", Scope.OPENVSWITCH, _OVSDB, switch.for_network_node),
    Check("switch", Scope.HOST, "integration_bridge|datapath_type", switch.for_host),
    Check("dns", Scope.DHCP, _DNS, forwarders.answering, forwarders.configured),
    Check("host-mode", Scope.OVN, "state_path", node.host_mode_agent),
    Check("programs", Scope.OVN, "services", programs.installed, programs.if_installed),
    Check("kernel", Scope.OVN, "services", node.linux),
    Check("helper", Scope.OVN, "root_helper", programs.privileged_helper),
    Check("nft", Scope.OVN, "services", programs.nftables),
    Check("ovsdb, southbound", Scope.OVN, _OVN, ovn.databases, ovn.configured),
    Check("stock", Scope.CALICO, "state_path|dhcp_confs", calico.leftover_dnsmasq),
    Check("etcd", Scope.CALICO, "etcd_.*|openstack_region|host", calico.etcd),
    Check("broker", Scope.BROKER, _BROKER, peers.neutron, peers.broker_configured),
    Check("nova", Scope.METADATA, _NOVA, peers.nova, peers.secret_configured),
    Check("nova", Scope.OVN, _NOVA, peers.nova, peers.secret_configured),
)


def run(argv: Sequence[str], program: str, *, offline: bool) -> Outcome:
    findings = list(dict.fromkeys(_findings(argv, program, offline)))
    return Outcome(
        ok=all(finding.level != "error" for finding in findings),
        data={"findings": [dataclasses.asdict(finding) for finding in findings]},
        lines=table([(each.level, each.part, each.message) for each in findings]),
    )


def _findings(argv: Sequence[str], program: str, offline: bool) -> Iterator[Finding]:
    errors = config.examine(argv, program)
    yield from config.findings(errors, offline=offline)
    if not (settings := errors.settings):
        return
    used, skipped = scopes.in_use(settings), []
    for check in _CHECKS:
        find = check.offline if offline else check.online
        if not find or check.scope not in used:
            continue
        for_dhcp = check.scope not in (Scope.ALWAYS, Scope.BROKER, Scope.OVN, *scopes.OF_METADATA)
        chosen_by = "" if check.scope is Scope.ALWAYS else "|services" + for_dhcp * "|dhcp_mode"
        if errors.has_invalid(check.needs + chosen_by):
            skipped.append(check.part)
        else:
            yield from config.drop_unreliable(find(settings), errors)
    if skipped:
        parts = ", ".join(dict.fromkeys(skipped))
        yield Finding("config", "note", f"not checked, since an option above is unusable: {parts}")
    if offline:
        yield Finding("offline", "note", "the node and its peers were not checked")
