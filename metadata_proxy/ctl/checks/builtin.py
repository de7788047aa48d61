"""Checks that only the built-in DHCP mode needs."""

import contextlib
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from metadata_proxy.agents.network import namespace
from metadata_proxy.agents.network.builtin import settings as builtin_settings
from metadata_proxy.agents.network.builtin import unused_lines
from metadata_proxy.agents.network.dnsmasq import conffile
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import SECONDS, Finding, Level
from metadata_proxy.http import unix
from metadata_proxy.monitoring.health import service as health

# The master raises its soft limit to the hard one, but no further than this.
_HIGHEST_LIMIT = 2**16
# A segment's sockets: with one IP version, and with both, metadata and forwarded DNS.
_FEWEST_SOCKETS, _MOST_SOCKETS = 4, 13
# The worker's own descriptors, and room for a few new networks.
_RESERVE = 256


def config_file(settings: Settings) -> Iterator[Finding]:
    own = builtin_settings.parse(settings.conf)
    if not (path := own.network.dnsmasq.config_file):
        return
    config = conffile.read(path)
    found = [Finding("conf-file", "warning", text) for text in unused_lines.find(config, own)]
    # The mode does not need the file, so a missing one is no error.
    level: Level = "note" if config.is_private and os.geteuid() else "warning"
    for error in config.errors:
        message = f"cannot read {error}, so its lines were not checked"
        found.append(Finding("conf-file", level, message))
    yield from found or [Finding("conf-file", "ok", f"the built-in mode needs no line of {path}")]


def descriptors(settings: Settings) -> Iterator[Finding]:
    segments = 0
    with contextlib.suppress(OSError):  # The check of the folders reports that.
        segments = sum(map(len, namespace.on_disk(Path(settings.conf.dhcp_confs)).values()))
    running = _workers_limit(settings)
    limit = running or min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _HIGHEST_LIMIT)
    yield judge_descriptors(limit, segments, is_agents=bool(running))


def judge_descriptors(limit: int, networks: int, *, is_agents: bool) -> Finding:
    """Guests' connections may take half of the limit. Unless `is_agents`, it is this shell's."""
    who = "the DHCP worker" if is_agents else "an agent that is started from this shell"
    facts = f"{who} may open {limit} files, and this node has {networks} networks"
    if limit >= 2 * (networks * _MOST_SOCKETS + _RESERVE):
        return Finding("descriptors", "ok", facts)
    advice = f"give the agent a limit of {_HIGHEST_LIMIT}, as the shipped unit's LimitNOFILE does"
    if limit >= _HIGHEST_LIMIT:
        advice = "move some networks to other nodes"
    is_fatal = is_agents and limit < networks * _FEWEST_SOCKETS
    return Finding("descriptors", "error" if is_fatal else "warning", f"{facts}; {advice}")


def _workers_limit(settings: Settings) -> int | None:
    """Read the running DHCP worker's limit, which its unit sets and this command does not share."""
    with contextlib.suppress(OSError):
        overview = unix.ask(settings.private_folder("dhcp") / health.SOCKET, "/overview", SECONDS)
        for process in (each for each in overview["processes"] if each["role"] == "dhcp"):
            limits = Path(f"/proc/{process['pid']}/limits").read_text()
            if match := re.search(r"Max open files +(\d+)", limits):
                return int(match[1])
    return None
