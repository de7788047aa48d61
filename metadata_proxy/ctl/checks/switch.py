"""Check that Open vSwitch matches the config. Its database is only read."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence

from metadata_proxy.agents.network import settings as dnsmasq_settings
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import SECONDS, Finding
from metadata_proxy.privileged import system


def for_network_node(settings: Settings) -> Iterator[Finding]:
    if not shutil.which("ovs-vsctl", path=system.search_path()):
        return  # `programs.installed` reports that ovs-vsctl is missing.
    driver, ovs = dnsmasq_settings.parse(settings.conf).driver, settings.conf.ovs
    try:
        bridges = _datapaths([word for word in driver.vsctl if not word.startswith("--timeout")])
    except OSError as error:
        if _needs_root(error):
            yield _permission_note()
        else:
            message = (
                f"cannot reach [ovs] ovsdb_connection {ovs.ovsdb_connection}: {_error_text(error)}"
            )
            yield Finding("switch", "error", message)
        return
    if driver.bridge in bridges:
        yield Finding("switch", "ok", f"has the bridge {driver.bridge}")
    else:
        yield Finding("switch", "error", _no_bridge(driver.bridge, bridges))


def for_host(settings: Settings) -> Iterator[Finding]:
    """Check through OVSDB's default socket, as host mode does. That usually needs root."""
    ovs, database = settings.conf.ovs, list[str]()
    try:
        try:
            bridges = _datapaths(database)
        except OSError as error:
            if not _needs_root(error):
                raise
            # Neutron's L2 agent enables ovsdb_connection, which needs no root.
            database = [f"--db={ovs.ovsdb_connection}"]
            bridges = _datapaths(database)
        yield compare_datapath(ovs.integration_bridge, ovs.datapath_type, bridges)
        yield from _hardware_offload(database)
    except OSError as error:
        if database:
            yield _permission_note()
        elif ovs.datapath_type == "netdev":
            message = (
                f"[ovs] datapath_type is netdev, but OVSDB is unreachable: {_error_text(error)}"
            )
            yield Finding("switch", "error", message)
        else:
            yield Finding("switch", "note", "found no Open vSwitch; Linux bridges need none")


def compare_datapath(bridge: str, configured: str, bridges: Mapping[str, str]) -> Finding:
    if bridge not in bridges:
        # Only the userspace datapath needs the bridge, for its drop flows.
        is_needed = configured == "netdev"
        return Finding("switch", "error" if is_needed else "warning", _no_bridge(bridge, bridges))
    if (real := bridges[bridge]) != configured:
        message = f"{bridge} has the {real} datapath, not {configured}"
        return Finding("switch", "error", f"{message}; set [ovs] datapath_type = {real}")
    return Finding("switch", "ok", f"has the bridge {bridge}, with the {real} datapath")


def _hardware_offload(database: Sequence[str]) -> Iterator[Finding]:
    """Warn of hw-offload: its flows are in tc, which sees a tap's frames before nftables does."""
    setting = ("--if-exists", "get", "Open_vSwitch", ".", "other_config:hw-offload")
    if "true" in _vsctl(*database, *setting):
        message = "hw-offload is on, so guests' requests may bypass host mode and be lost"
        yield Finding("switch", "warning", message)


def _datapaths(database: Sequence[str]) -> dict[str, str]:
    output = _vsctl(*database, "--format=json", "--columns=name,datapath_type", "list", "Bridge")
    return {name: kind or "system" for name, kind in json.loads(output)["data"]}


def _vsctl(*words: str) -> str:
    return system.run("ovs-vsctl", f"--timeout={SECONDS}", *words, environment={"LC_ALL": "C"})


def _error_text(error: OSError) -> str:
    """ovs-vsctl's error message. It reports a timeout by dying of SIGALRM."""
    text = str(error).partition("` failed: ")[2] or str(error)
    return f"no answer within {SECONDS} s" if "Alarm clock" in text else text


def _needs_root(error: OSError) -> bool:
    return os.geteuid() != 0 and "Permission denied" in str(error)


def _permission_note() -> Finding:
    return Finding("switch", "note", "this user may not ask Open vSwitch; run this as root too")


def _no_bridge(bridge: str, bridges: Mapping[str, str]) -> str:
    return (
        f"the bridge {bridge} does not exist; correct [ovs] integration_bridge, or start Neutron's "
        f"Open vSwitch agent. The switch has {', '.join(sorted(bridges)[:8]) or 'no bridge'}"
    )
