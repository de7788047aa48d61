"""Checks that need only the config files and the command line."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from oslo_config import cfg

from metadata_proxy.agents import metadata_settings
from metadata_proxy.agents.compute import settings as host_settings
from metadata_proxy.agents.compute.calico import settings as calico_settings
from metadata_proxy.agents.network import settings as dnsmasq_settings
from metadata_proxy.agents.network.builtin import settings as builtin_settings
from metadata_proxy.config import accounts, all_errors, scopes, shared_secret
from metadata_proxy.config.all_errors import Survey
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.scopes import Scope
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import Finding
from metadata_proxy.master.listeners import parse_health_bind
from metadata_proxy.model.constants import CALICO, OVN_SERVICE
from metadata_proxy.monitoring.logs import senders, writer
from metadata_proxy.runtime.disk import is_missing
from metadata_proxy.sources.calico import settings as etcd_settings
from metadata_proxy.sources.calico.keys import Keys
from metadata_proxy.sources.ovn import endpoints

# These errors depend on the node's users and files, so --offline makes them notes.
_NODE_SPECIFIC_ERRORS = (
    "there is no user",
    "there is no group",
    "/etc/resolv.conf names no server",
    f"cannot read {shared_secret.FILE_OPTION}",
)
# The options that decide which scopes are in use.
_SCOPE_OPTIONS = (
    "services|dhcp_mode|interface_driver|force_metadata|enable_isolated_metadata|"
    "rate_limit_enabled|nova_metadata_protocol|ovsdb_connection|serve_routers|ovn_sb_connection"
)
_SUSPICIOUS_OPTIONS = "services|report_interval|nova_client_.*|dhcp_lease_duration"
_OVSDB_ADDRESS = re.compile(r"(tcp|ssl):\S+|unix:.+")
# A finding about one of these parts is unreliable if a matching option is invalid.
_DEPENDS_ON = {"secret": "metadata_proxy_shared_secret.*", "host": "host|services|dhcp_mode"}
_DHCP_PARSERS: dict[str, Callable[[cfg.ConfigOpts], object]] = {
    "dnsmasq": dnsmasq_settings.parse,
    "builtin": builtin_settings.parse,
    "host": host_settings.parse,
    CALICO: calico_settings.parse,
}


def examine(argv: Sequence[str], program: str) -> Survey:
    for_metadata = _metadata, _serve_routers, _local_switch, _southbound
    parsers = _formats, _levels, _health, *for_metadata, _account, _dhcp, _switch, _root_helper
    return all_errors.collect(argv, program, (*parsers, _etcd, _region))


def _formats(settings: Settings) -> None:
    writer.check_formats(settings.conf)


def _levels(settings: Settings) -> None:
    try:
        senders.levels(settings.conf)
    except ConfigError as error:
        option = "log_config_append" if settings.conf.log_config_append else "default_log_levels"
        raise ConfigError(str(error) if option in str(error) else f"{option}: {error}") from None


def _health(settings: Settings) -> None:
    if settings.conf.health_bind:
        parse_health_bind(settings.conf.health_bind)


def _metadata(settings: Settings) -> None:
    if {"metadata", OVN_SERVICE}.intersection(settings.services):
        metadata_settings.parse(settings.conf, has_haproxy=OVN_SERVICE not in settings.services)


def _local_switch(settings: Settings) -> None:
    if OVN_SERVICE in settings.services:
        endpoints.local_switch(settings.conf)


def _southbound(settings: Settings) -> None:
    if OVN_SERVICE in settings.services:
        endpoints.southbound(settings.conf)


def _etcd(settings: Settings) -> None:
    if settings.mode == CALICO:
        etcd_settings.parse(settings.conf)


def _region(settings: Settings) -> None:
    if settings.mode == CALICO:
        Keys.of(settings)


def _serve_routers(settings: Settings) -> None:
    if "metadata" in settings.worker_services:
        metadata_settings.require_routers(settings.conf)


def _account(settings: Settings) -> None:
    if scopes.in_use(settings) & {Scope.HOST, Scope.CALICO, Scope.HAPROXY}:
        accounts.find(settings.conf.metadata_proxy_user, settings.conf.metadata_proxy_group)


def _dhcp(settings: Settings) -> None:
    if "dhcp" in settings.services:
        _DHCP_PARSERS[settings.mode](settings.conf)


def _switch(settings: Settings) -> None:
    """Check the OVSDB options, which the agent passes to ovs-vsctl without validating them."""
    ovs, used = settings.conf.ovs, scopes.in_use(settings)
    if Scope.OPENVSWITCH not in used:
        return
    if not all(_OVSDB_ADDRESS.fullmatch(each.strip()) for each in ovs.ovsdb_connection.split(",")):
        raise ConfigError(
            "[ovs] ovsdb_connection must be tcp:HOST:PORT, ssl:HOST:PORT or unix:PATH"
        )
    if Scope.OVSDB_TLS in used:
        names = "ssl_key_file", "ssl_cert_file", "ssl_ca_cert_file"
        if missing := [f"{name} {ovs[name]}" for name in names if is_missing(ovs[name])]:
            raise ConfigError(
                f"ovsdb_connection needs files that are missing: {', '.join(missing)}"
            )


def _root_helper(settings: Settings) -> None:
    if {"dhcp", OVN_SERVICE}.intersection(settings.services):
        try:
            shlex.split(settings.conf.agent.root_helper or "")
        except ValueError as error:
            raise ConfigError(f"[agent] root_helper is not a command line: {error}") from None


def findings(found: Survey, *, offline: bool) -> Iterator[Finding]:
    node_specific = [
        f for f in found.faults if offline and any(w in f.message for w in _NODE_SPECIFIC_ERRORS)
    ]
    outside_unit = [f for f in found.faults if shared_secret.OUTSIDE_UNIT in f.message]
    if (settings := found.settings) and len(node_specific + outside_unit) == len(found.faults):
        sources = ", ".join(each.source for each in settings.files)
        yield Finding("config", "ok", f"read {sources or 'no file'}")
    for fault in found.faults:
        if fault in node_specific:
            yield Finding("config", "note", f"{fault.message} here, which may differ on the node")
        elif fault in outside_unit:
            yield Finding("config", "note", f"{fault.message}, so the secret was not checked")
        else:
            yield Finding("config", "error", fault.message)
    if not settings:
        return
    yield from (Finding("config", "warning", warning) for warning in settings.warnings)
    if not found.has_invalid(_SCOPE_OPTIONS):
        for each in scopes.ignored(settings, scopes.in_use(settings)):
            yield Finding("config", "note" if each.is_expected else "warning", each.message)
    if not found.has_invalid(_SUSPICIOUS_OPTIONS):
        yield from (
            Finding("config", "warning", message) for message in _suspicious_values(settings)
        )


def _suspicious_values(settings: Settings) -> Iterator[str]:
    """Warn of values that the agent accepts but that are probably mistakes."""
    conf, used = settings.conf, scopes.in_use(settings)
    if not settings.report_interval and Scope.CALICO not in used:
        yield "[agent] report_interval is 0, so Neutron will mark this agent as dead"
    if Scope.NOVA_TLS in used and bool(conf.nova_client_cert) != bool(conf.nova_client_priv_key):
        yield "nova_client_cert and nova_client_priv_key are ignored unless both are set"
    if Scope.DHCP in used and (lease := conf.dhcp_lease_duration or 0) > 0:
        for name in "dhcp_renewal_time", "dhcp_rebinding_time":
            if (conf[name] or 0) >= lease:
                yield f"{name} has no effect, since it is not below dhcp_lease_duration"


def drop_unreliable(results: Iterable[Finding], found: Survey) -> Iterator[Finding]:
    for each in results:
        if each.part not in _DEPENDS_ON or not found.has_invalid(_DEPENDS_ON[each.part]):
            yield each
