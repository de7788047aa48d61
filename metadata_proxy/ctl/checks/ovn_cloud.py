"""Tell an operator who checks another service on an OVN cloud to use the OVN service."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import Finding, Level, ovn
from metadata_proxy.model.constants import OVN_SERVICE
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn import client, endpoints, switch
from metadata_proxy.sources.ovn.endpoints import Endpoint

# Most nodes that get this check have no OVN, and should not wait long for it.
_SECONDS = 1
_IN_FILES = "the config sets ovn_sb_connection"


def in_files(settings: Settings) -> Iterator[Finding]:
    if _names_southbound(settings):
        yield _advice(settings, _IN_FILES, has_dnsmasq=False)


def on_node(settings: Settings) -> Iterator[Finding]:
    if _names_southbound(settings):
        sign = _IN_FILES
    elif (local := _switch(settings)) and _has_ovn_remote(local):
        sign = "Open vSwitch has an ovn-remote"
    else:
        return
    has_dnsmasq = False
    with contextlib.suppress(OSError):  # Every DHCP agent keeps its networks' files here.
        has_dnsmasq = any(Path(settings.conf.dhcp_confs).iterdir())
    yield _advice(settings, sign, has_dnsmasq=has_dnsmasq)


def _names_southbound(settings: Settings) -> bool:
    return settings.is_set("ovn_sb_connection", "ovn") and bool(settings.conf.ovn.ovn_sb_connection)


def _switch(settings: Settings) -> Endpoint | None:
    """The socket that ovs-vsctl uses, or else `ovsdb_connection`, which needs no root."""
    path = Path(os.environ.get("OVS_RUNDIR", "/var/run/openvswitch"), "db.sock")
    if os.access(path, os.W_OK):
        return Endpoint("ovsdb", (f"unix:{path}",))
    needs_root = os.geteuid() != 0 and os.path.isdir(path.parent)
    if needs_root or settings.is_set("ovsdb_connection", "ovs"):
        with contextlib.suppress(ConfigError):
            return endpoints.local_switch(settings.conf)
    return None


def _has_ovn_remote(endpoint: Endpoint) -> bool:
    try:
        rows = client.select(endpoint, switch.DATABASE, {"Open_vSwitch": [[]]}, _SECONDS)
    except Unavailable:
        return False
    return bool(ovn.root_ids(rows).get("ovn-remote"))


def _advice(settings: Settings, sign: str, *, has_dnsmasq: bool) -> Finding:
    """dnsmasq can run beside OVN for bare metal ports, and its haproxy needs a metadata service."""
    start, flag = f"{sign}, so this cloud uses OVN", f"--services {OVN_SERVICE}"
    if "dhcp" in settings.services and not settings.host_mode:
        server = "dnsmasq" if settings.mode == "dnsmasq" else "DHCP"
        message = f"{start}; {server} suits its bare metal ports, but its metadata agent is {flag}"
        return Finding("ovn", "note", message)
    level: Level = "warning" if has_dnsmasq and "dhcp" not in settings.services else "error"
    unless = ", unless this service is only for the DHCP agent's haproxy" * (level == "warning")
    return Finding("ovn", level, f"{start}; use {flag} instead{unless}")
