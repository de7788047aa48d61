"""Check this node for conflicts: running stock agents, SELinux, kernel limits and sockets."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from metadata_proxy.agents.network import stock_agent
from metadata_proxy.config.settings import HOST_AGENT, Settings
from metadata_proxy.ctl.checks import SECONDS, Finding, folders
from metadata_proxy.http import unix
from metadata_proxy.master.listeners import parse_health_bind
from metadata_proxy.model.constants import CALICO, OVN_SERVICE, STOCK_NAMES
from metadata_proxy.monitoring.health import service as health
from metadata_proxy.monitoring.health import status
from metadata_proxy.privileged import nft_rules, system
from metadata_proxy.runtime import kernel

SELINUX_MODULE = "metadata_proxy"

# It serves metadata only if that is one of its extensions.
_OVN_AGENT = "neutron-ovn-agent"
_NAMESPACES = Path("/run/netns")
_ENFORCE = Path("/sys/fs/selinux/enforce")
# The second is this user namespace's own limit.
_INOTIFY_LIMITS = ("fs.inotify.max_user_instances", "user.max_inotify_instances")
# systemd, udev and the like take about this many of root's instances.
_SYSTEM_INOTIFY_INSTANCES = 32


def stock_agents(settings: Settings) -> Iterator[Finding]:
    """Warn of running Neutron agents that we replace. `stock_dhcp_agent` covers the rest."""
    services = settings.worker_services
    replaced = [each for each in services if each != "dhcp" or settings.mode in ("host", CALICO)]
    pids: dict[str, list[str]] = {settings.stock_name(service): [] for service in replaced}
    pids |= {_OVN_AGENT: []} if OVN_SERVICE in services else {}
    for process in psutil.process_iter(["cmdline"]):
        # The program is the first word, or the second after an interpreter.
        words = [Path(word).name for word in " ".join(process.info["cmdline"] or []).split()[:2]]
        program = words[-1:] if words and words[0].startswith("python") else words[:1]
        for name in pids.keys() & (word.rstrip(":") for word in program):
            pids[name].append(str(process.pid))
    for name, found in pids.items():
        if found:
            message = f"{name} is running as pid {', '.join(found)}; {stock_remedy(name, services)}"
            yield Finding("stock", "note" if name == _OVN_AGENT else "warning", message)


def stock_dhcp_agent(settings: Settings) -> Iterator[Finding]:
    """Warn of a neutron-dhcp-agent on the same files, which is normal just before a switch-over."""
    name = stock_agent.NAME
    if pids := stock_agent.conflicting(settings.state_path, Path(settings.conf.dhcp_confs)):
        message = (
            f"{name} is running as pid {', '.join(map(str, pids))} on the same files, "
            f"and the two cannot run together; {stock_remedy(name, settings.services)}"
        )
        yield Finding("stock", "warning", message)


def stock_remedy(name: str, services: Sequence[str]) -> str:
    """How to stop that stock agent. With both services, our DHCP unit stops only the DHCP one."""
    if OVN_SERVICE in services:
        action = "turn its metadata extension off" if name == _OVN_AGENT else "stop it"
        return f"{action} once metadata-proxy has started and `status` passes"
    if name == STOCK_NAMES["metadata"] and "dhcp" in services:
        return f"first run `systemctl disable --now {name}`"
    return "starting metadata-proxy's systemd unit stops it"


def host_mode_agent(settings: Settings) -> Iterator[Finding]:
    """Host mode and the OVN service would each replace the other's nftables table and devices."""
    state = {}
    with contextlib.suppress(OSError):
        state = unix.ask(settings.private_folder("dhcp") / status.SOCKET, "/state", SECONDS)
    if state.get("agent_state", {}).get("agent_type") == HOST_AGENT:
        cause = "the DHCP service runs in host mode"
    elif system.has_device(nft_rules.STACK) and not _may_be_running(settings):
        cause = f"another metadata-proxy, probably in host mode, has the device {nft_rules.STACK}"
    else:
        return
    yield Finding("host-mode", "error", f"{cause}; stop it, since both would claim guests' taps")


def linux(settings: Settings) -> Iterator[Finding]:
    if reason := kernel.unsupported():
        yield Finding("kernel", "error", reason)


def selinux(settings: Settings) -> Iterator[Finding]:
    if not os.access(_ENFORCE, os.R_OK) or _ENFORCE.read_text().strip() != "1":
        return
    risk = f"without the {SELINUX_MODULE} module, routers' haproxy cannot reach the agent"
    try:
        modules = system.run("semodule", "--list-modules").split()
    except OSError:
        message = f"SELinux is enforcing, and this user cannot list its modules; {risk}"
        yield Finding("selinux", "note" if os.geteuid() else "warning", message)
        return
    if SELINUX_MODULE in modules:
        yield Finding("selinux", "ok", f"the {SELINUX_MODULE} module is loaded")
    else:
        yield Finding(
            "selinux",
            "warning",
            f"SELinux is enforcing; {risk}. Load it from /usr/share/metadata-proxy/selinux",
        )


def inotify(settings: Settings) -> Iterator[Finding]:
    try:
        limits = {
            name: int(Path("/proc/sys", *name.split(".")).read_text()) for name in _INOTIFY_LIMITS
        }
    except OSError as error:
        yield Finding("inotify", "note", f"cannot read {error.filename}: {error.strerror}")
        return
    # Each dnsmasq has a hosts file, in its network's folder or in that of a segment.
    networks = sum("host" in names for _, _, names in os.walk(settings.conf.dhcp_confs))
    name = min(limits, key=limits.__getitem__)
    yield judge_inotify(name, limits[name], networks)


def judge_inotify(name: str, limit: int, networks: int) -> Finding:
    facts = f"{name} is {limit}, and each dnsmasq takes one; this node has {networks}"
    if limit >= networks + _SYSTEM_INOTIFY_INSTANCES:
        return Finding("inotify", "ok", facts)
    advice = f"raise it to {max(1024, 2 * networks)}"
    return Finding("inotify", "warning" if limit > networks else "error", f"{facts}, so {advice}")


def metadata_socket(settings: Settings) -> Iterator[Finding]:
    """Check that a metadata agent listens where isolated networks' requests are sent."""
    if "metadata" in settings.services:
        return
    path = Path(settings.conf.metadata_proxy_socket).absolute()
    try:
        if unix.is_listening(path):
            yield Finding("socket", "ok", f"a metadata agent listens on {path}")
        else:
            message = (
                f"nothing listens on metadata_proxy_socket {path}, so guests get no metadata "
                "through DHCP ports; start a metadata agent, or add metadata to services"
            )
            yield Finding("socket", "error", message)
    except PermissionError:
        message = f"this user may not connect to {path}"
        # haproxy may run as another user, but the built-in mode connects as the agent's.
        if settings.mode == "builtin" and folders.is_agents_user(settings):
            advice = "change the metadata agent's metadata_proxy_socket_mode"
            yield Finding("socket", "error", f"{message}, so guests get no metadata; {advice}")
        else:
            yield Finding("socket", "note", message)


def routers(settings: Settings) -> Iterator[Finding]:
    """With serve_routers off, check that no router on this node is left without metadata."""
    if settings.worker_services == settings.services:
        return
    if not (count := len(list(_NAMESPACES.glob("qrouter-*")))):
        yield Finding("routers", "ok", "serve_routers is false, and this node has no router")
        return
    # This user may not be allowed to connect, and then the warning is still worth giving.
    with contextlib.suppress(PermissionError):
        if unix.is_listening(path := Path(settings.conf.metadata_proxy_socket or "").absolute()):
            yield Finding("routers", "ok", f"a metadata agent listens for routers on {path}")
            return
    message = (
        f"serve_routers is false, but this node has routers ({count}), whose metadata requests "
        "nothing answers; set it to true"
    )
    yield Finding("routers", "warning", message)


def health_listener(settings: Settings) -> Iterator[Finding]:
    if not (text := settings.conf.health_bind):
        return
    if isinstance(where := parse_health_bind(text).where, Path):
        return
    try:
        with socket.socket(socket.AF_INET6 if ":" in where[0] else socket.AF_INET) as probe:
            # With SO_REUSEADDR, this probe cannot keep a starting agent from binding the address.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
    except PermissionError:
        yield Finding("health", "note", f"this user may not listen on {text}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE or not _may_be_running(settings):
            yield Finding("health", "error", f"cannot listen on health_bind {text}: {error}")


def _may_be_running(settings: Settings) -> bool:
    try:
        folders = map(settings.private_folder, settings.worker_services)
        return any(unix.is_listening(folder / health.SOCKET) for folder in folders)
    except PermissionError:
        return True
