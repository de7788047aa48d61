"""Whether Open vSwitch is as the config describes it. Its database is only read."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence

from metadata_proxy.agents.network import settings as dnsmasq_settings
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import SECONDS, Finding
from metadata_proxy.privileged import system


def for_dnsmasq(settings: Settings) -> Iterator[Finding]:
    if not shutil.which("ovs-vsctl", path=system.search_path()):
        return  # The check of programs says so.
    driver, ovs = dnsmasq_settings.parse(settings.conf).driver, settings.conf.ovs
    try:
        bridges = _datapaths([word for word in driver.vsctl if not word.startswith("--timeout")])
    except OSError as error:
        if _is_for_root(error):
            yield _cannot_tell()
        else:
            message = f"cannot reach [ovs] ovsdb_connection {ovs.ovsdb_connection}: {_said(error)}"
            yield Finding("switch", "error", message)
        return
    if driver.bridge in bridges:
        yield Finding("switch", "ok", f"has the bridge {driver.bridge}")
    else:
        yield Finding("switch", "error", _no_bridge(driver.bridge, bridges))


def for_host(settings: Settings) -> Iterator[Finding]:
    """Host mode's helper uses the database's own socket, which usually admits only root."""
    ovs, database = settings.conf.ovs, list[str]()
    try:
        try:
            bridges = _datapaths(database)
        except OSError as error:
            if not _is_for_root(error):
                raise
            # Neutron's L2 agent opens this way in for its own user.
            database = [f"--db={ovs.ovsdb_connection}"]
            bridges = _datapaths(database)
        yield compare_datapath(ovs.integration_bridge, ovs.datapath_type, bridges)
        yield from _hardware_offload(database)
    except OSError as error:
        if database:
            yield _cannot_tell()
        elif ovs.datapath_type == "netdev":
            message = f"[ovs] datapath_type is netdev, but Open vSwitch is away: {_said(error)}"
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
    """Offloaded flows are in tc, which sees a tap's frames before nftables does."""
    setting = ("--if-exists", "get", "Open_vSwitch", ".", "other_config:hw-offload")
    if "true" in _vsctl(*database, *setting):
        message = "hw-offload is on, so guests' requests may bypass host mode and be lost"
        yield Finding("switch", "warning", message)


def _datapaths(database: Sequence[str]) -> dict[str, str]:
    said = _vsctl(*database, "--format=json", "--columns=name,datapath_type", "list", "Bridge")
    return {name: kind or "system" for name, kind in json.loads(said)["data"]}


def _vsctl(*words: str) -> str:
    return system.run("ovs-vsctl", f"--timeout={SECONDS}", *words, environment={"LC_ALL": "C"})


def _said(error: OSError) -> str:
    """ovs-vsctl ends itself with an alarm when its time is up."""
    text = str(error).partition("` failed: ")[2] or str(error)
    return f"no answer within {SECONDS} s" if "Alarm clock" in text else text


def _is_for_root(error: OSError) -> bool:
    return os.geteuid() != 0 and "Permission denied" in str(error)


def _cannot_tell() -> Finding:
    return Finding("switch", "note", "this user may not ask Open vSwitch; run this as root too")


def _no_bridge(bridge: str, bridges: Mapping[str, str]) -> str:
    return (
        f"the bridge {bridge} does not exist; correct [ovs] integration_bridge, or start Neutron's "
        f"Open vSwitch agent. The switch has {', '.join(sorted(bridges)[:8]) or 'no bridge'}"
    )
