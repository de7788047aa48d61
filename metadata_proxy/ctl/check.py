"""`check`: try the config and each peer, and say what to fix. It changes nothing."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.options import STOCK_NAMES
from metadata_proxy.config.settings import HOST_AGENT, Settings
from metadata_proxy.ctl import access
from metadata_proxy.ctl.outcome import Outcome, table
from metadata_proxy.dhcp.dnsmasq import settings as dnsmasq_settings
from metadata_proxy.master import roles
from metadata_proxy.metadata import nova_check
from metadata_proxy.metadata import settings as metadata_settings
from metadata_proxy.metadata.nova import Endpoint, Nova
from metadata_proxy.neutron import ports
from metadata_proxy.neutron.client import Client, Method
from metadata_proxy.neutron.pushes import DATA
from metadata_proxy.peers import Unavailable
from metadata_proxy.privileged import helper, plugs, system

GET_AGENTS = Method("get_agents", topic="q-reports-plugin", version="1.4")

_SECONDS = 5
_ADVICE = {
    "broker": "check transport_url, [oslo_messaging_rabbit] and that RabbitMQ runs",
    "neutron": "check that Neutron's RPC server runs, on this virtual host and control_exchange",
    "nova": "check nova_metadata_host, _port and _protocol, the TLS options and that Nova runs",
}


@dataclass(frozen=True)
class Finding:
    part: str
    level: Literal["ok", "note", "warning", "error"]
    message: str


def run(argv: Sequence[str], program: str) -> Outcome:
    findings = list(_findings(argv, program))
    return Outcome(
        ok=all(finding.level != "error" for finding in findings),
        data={"findings": [dataclasses.asdict(finding) for finding in findings]},
        lines=table([(each.level, each.part, each.message) for each in findings]),
    )


def _findings(argv: Sequence[str], program: str) -> Iterator[Finding]:
    try:
        settings = roles.read(argv, program).settings
    except ConfigError as error:
        yield Finding("config", "error", str(error))
        return
    sources = ", ".join(each.source for each in settings.files)
    yield Finding("config", "ok", f"read {sources or 'no file'}")
    yield from (Finding("config", "warning", warning) for warning in settings.warnings)
    if not os.access(_nearest_existing(settings.state_path), os.W_OK):
        message = f"this user cannot write to {settings.state_path}; run this as the agent's user"
        yield Finding("config", "warning", message)
    yield from _stock_agents(settings.services)
    if "dhcp" in settings.services:
        yield programs(settings)
        yield _helper(settings.conf.agent.root_helper or "")
        if settings.host_mode:
            yield from hardware_offload()
    yield from _neutron(settings)
    if "metadata" in settings.services:
        yield from _nova(metadata_settings.parse(settings.conf).nova)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _stock_agents(services: Sequence[str]) -> Iterator[Finding]:
    pids: dict[str, list[str]] = {STOCK_NAMES[service]: [] for service in services}
    for process in psutil.process_iter(["cmdline"]):
        # The program is the first word, or the second after an interpreter.
        words = [Path(word).name for word in " ".join(process.info["cmdline"] or []).split()[:2]]
        program = words[-1:] if words and words[0].startswith("python") else words[:1]
        for name in pids.keys() & (word.rstrip(":") for word in program):
            pids[name].append(str(process.pid))
    for name, found in pids.items():
        if found:
            message = f"{name} is running as pid {', '.join(found)}; {stock_remedy(name, services)}"
            yield Finding("stock", "warning", message)


def stock_remedy(name: str, services: Sequence[str]) -> str:
    """Both services in one master run as the DHCP unit, which conflicts only with its own agent."""
    if name == STOCK_NAMES["metadata"] and "dhcp" in services:
        return f"first run `systemctl disable --now {name}`"
    return "starting our unit stops it"


def programs(settings: Settings) -> Finding:
    conf = settings.conf
    if settings.host_mode:
        is_userspace = conf.ovs.datapath_type == "netdev"
        needed = {"nft": True, "ovs-ofctl": is_userspace, "ovs-vsctl": is_userspace}
    else:
        needed = {
            "dnsmasq": True,
            "haproxy": conf.force_metadata or conf.enable_isolated_metadata,
            "ovs-vsctl": dnsmasq_settings.parse(conf).driver.kind == plugs.OPENVSWITCH,
        }
    names = ["ip", *(name for name, is_needed in needed.items() if is_needed)]
    if missing := [name for name in names if not shutil.which(name, path=system.search_path())]:
        return Finding("programs", "error", f"DHCP needs {', '.join(missing)}; install that")
    return Finding("programs", "ok", f"found {', '.join(names)}")


def hardware_offload() -> Iterator[Finding]:
    """Offloaded flows are in tc, which sees a tap's frames before nftables does."""
    setting = ("--if-exists", "get", "Open_vSwitch", ".", "other_config:hw-offload")
    with contextlib.suppress(OSError):  # This host has no Open vSwitch, or we may not ask it.
        if "true" in system.run("ovs-vsctl", f"--timeout={_SECONDS}", *setting):
            message = "hw-offload is on, so guests' requests may bypass host mode and be lost"
            yield Finding("switch", "warning", message)


def _helper(root_helper: str) -> Finding:
    if os.geteuid() == 0:
        return Finding("helper", "note", "root needs no root_helper; run this as the agent's user")
    try:
        helper.launch(root_helper, ()).close()
    except helper.CannotStart as error:
        return Finding("helper", "error", str(error))
    return Finding("helper", "ok", f"starts through {root_helper}")


def _failed(error: Unavailable) -> Finding:
    return Finding(error.peer, "error", f"{error.reason}; {_ADVICE.get(error.peer, 'try again')}")


def _neutron(settings: Settings) -> Iterator[Finding]:
    client = access.connect(settings)
    try:
        ports.ping(client, _SECONDS)
    except Unavailable as error:
        if error.peer == "neutron":
            yield Finding("broker", "ok", "takes messages")
        yield _failed(error)
        return
    yield Finding("broker", "ok", "takes messages")
    yield Finding("neutron", "ok", "answers a lookup")
    for service in settings.services:
        yield _host(client, settings.agent_type(service), settings.host)


def _host(client: Client, agent_type: str, host: str) -> Finding:
    try:
        rows = client.call(GET_AGENTS, {"agent_type": agent_type}, _SECONDS)
    except Unavailable:
        message = (
            f"this Neutron cannot list agents; see that `openstack network agent list` has {host}"
        )
        return Finding("host", "note", message)
    hosts = [row.get(DATA, row)["host"] for row in rows]
    return compare_host(host, hosts, agent_type)


def compare_host(host: str, listed: Sequence[str], agent_type: str) -> Finding:
    if host in listed:
        return Finding("host", "ok", f"takes over the row of the {agent_type} on {host}")
    short = host.partition(".")[0].lower()
    if alike := [other for other in listed if other.partition(".")[0].lower() == short]:
        message = f"Neutron has a {agent_type} on {alike[0]}, not {host}; set host = {alike[0]}"
    elif agent_type == HOST_AGENT:
        return Finding("host", "note", f"see that this node's ports have binding:host_id {host}")
    else:
        message = f"Neutron has no {agent_type} on {host}; unless this node is new, correct host"
    return Finding("host", "warning", message)


def _nova(endpoint: Endpoint) -> Iterator[Finding]:
    nova = Nova(endpoint)
    try:
        nova_check.check_api(nova, _SECONDS)
        yield Finding("nova", "ok", f"answers at {endpoint.authority}")
        nova_check.check_secret(nova, _SECONDS)
    except nova_check.Misconfigured as error:
        yield Finding("nova" if error.cause == "not nova" else "secret", "error", error.reason)
    except Unavailable as error:
        yield _failed(error)
    else:
        if endpoint.secret:
            yield Finding("secret", "ok", "Nova accepts it")
        else:
            yield Finding("secret", "warning", "it is empty; set one here and in nova.conf")
