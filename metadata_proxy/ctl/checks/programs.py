"""Check that the programs that the DHCP and OVN services run are installed and work."""

import os
import shutil
from collections.abc import Iterator

from metadata_proxy.agents.network import settings as dnsmasq_settings
from metadata_proxy.agents.network.dnsmasq import conffile, preflight
from metadata_proxy.config import scopes
from metadata_proxy.config.scopes import Scope
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import Finding
from metadata_proxy.privileged import helper, system

# dnsmasq and haproxy are checked by having them validate their config instead.
_VERSION_FLAGS = {"ip": "-V", "ovs-vsctl": "--version", "ovs-ofctl": "--version"}
# The family and hook that the rules on guests' taps and on DHCP devices use.
_SAMPLE_RULES = """table netdev metadata_proxy_check {
    chain sample { type filter hook ingress device "lo" priority 0; }
}
"""


def needed(settings: Settings) -> list[str]:
    used = scopes.in_use(settings)
    if Scope.OVN in used:
        return ["ip", "nft", "ovs-ofctl", "ovs-vsctl"]
    is_userspace = Scope.HOST in used and settings.conf.ovs.datapath_type == "netdev"
    wanted = {
        "ip": True,
        "nft": bool(used & {Scope.HOST, Scope.CALICO, Scope.BUILTIN}),
        "dnsmasq": Scope.DNSMASQ in used,
        "haproxy": Scope.HAPROXY in used,
        "ovs-ofctl": is_userspace,
        "ovs-vsctl": is_userspace or Scope.OPENVSWITCH in used,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _is_installed(name: str) -> bool:
    return bool(shutil.which(name, path=system.search_path()))


def installed(settings: Settings) -> Iterator[Finding]:
    names = needed(settings)
    if missing := [name for name in names if not _is_installed(name)]:
        who = "DHCP" if "dhcp" in settings.services else "the OVN service"
        message = f"{who} needs {', '.join(missing)}, which must be installed"
        yield Finding("programs", "error", message)
    else:
        yield Finding("programs", "ok", f"found {', '.join(names)}")
    for name in names:
        if name in _VERSION_FLAGS and name not in missing:
            try:
                system.run(name, _VERSION_FLAGS[name])
            except OSError as error:
                yield Finding("programs", "error", str(error))


def if_installed(settings: Settings) -> Iterator[Finding]:
    if missing := [name for name in needed(settings) if not _is_installed(name)]:
        message = f"not installed here, but the node needs: {', '.join(missing)}"
        yield Finding("programs", "note", message)


def dnsmasq(settings: Settings) -> Iterator[Finding]:
    network_settings = dnsmasq_settings.parse(settings.conf)
    path = network_settings.dnsmasq.config_file
    is_private = conffile.read(path).is_private and os.geteuid() != 0
    if is_private:
        yield Finding("dnsmasq", "note", f"this user may not read {path}; run this as root too")
    if _is_installed("dnsmasq"):
        yield from _verdict("dnsmasq", preflight.dnsmasq_problems(network_settings))
    elif path and not is_private and not os.path.exists(path):
        yield Finding("dnsmasq", "error", f"dnsmasq_config_file {path} does not exist")


def haproxy(settings: Settings) -> Iterator[Finding]:
    if _is_installed("haproxy"):
        network_settings = dnsmasq_settings.parse(settings.conf)
        yield from _verdict("haproxy", preflight.haproxy_problems(network_settings))


def _verdict(program: str, problems: list[str]) -> Iterator[Finding]:
    yield from (Finding(program, "error", problem) for problem in problems)
    if not problems:
        yield Finding(program, "ok", "accepts its settings")


def nftables(settings: Settings) -> Iterator[Finding]:
    if not _is_installed("nft"):
        return  # `installed` reports that nft is missing.
    try:
        if os.geteuid() == 0:
            # With --check the kernel validates the rules, and then discards them.
            system.run("nft", "--check", "-f", "-", text=_SAMPLE_RULES)
            yield Finding("nft", "ok", "the kernel accepts netdev rules")
        else:
            system.run("nft", "--version")
            yield Finding("nft", "note", "runs, but only root can try rules; run this as root too")
    except OSError as error:
        yield Finding("nft", "error", f"the agent needs nft and nftables' netdev family: {error}")


def privileged_helper(settings: Settings) -> Iterator[Finding]:
    root_helper = settings.conf.agent.root_helper or ""
    if os.geteuid() == 0:
        yield Finding("helper", "note", "root needs no root_helper; run this as the agent's user")
        return
    try:
        helper.launch(root_helper, ()).close()
    except helper.HelperStartError as error:
        yield Finding("helper", "error", str(error))
    else:
        yield Finding("helper", "ok", f"starts through {root_helper}")
