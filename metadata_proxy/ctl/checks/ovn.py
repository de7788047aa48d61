"""Check the OVN service's two databases: this node's Open vSwitch, and each southbound server."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import SECONDS, Finding, Level, folders
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn import agent_keys, client, endpoints, southbound, switch
from metadata_proxy.sources.ovn.endpoints import Endpoint
from metadata_proxy.sources.ovn.schema import Rows
from metadata_proxy.sources.ovn.switch import SwitchState

_NAMED_TAPS = 3


def configured(settings: Settings) -> Iterator[Finding]:
    if not settings.is_set("ovn_sb_connection", "ovn"):
        message = (
            f"[ovn] ovn_sb_connection is not set, so it is {settings.conf.ovn.ovn_sb_connection}; "
            "unless the database runs on the node, add the file that sets it"
        )
        yield Finding("southbound", "warning", message)


def databases(settings: Settings) -> Iterator[Finding]:
    """The southbound servers are checked even without the switch, though not for its chassis."""
    state, ids = SwitchState(), dict[str, str]()
    local = endpoints.local_switch(settings.conf)
    wanted = switch.conditions({})
    searches = {table: [wanted.get(table, [])] for table in switch.DATABASE.tables}
    try:
        rows = client.select(local, switch.DATABASE, searches, SECONDS)
    except Unavailable as error:
        advice = "check [ovs] ovsdb_connection, and that Open vSwitch runs"
        yield _unreachable(settings, error, "error", advice)
    else:
        state, ids = switch.parse(rows), root_ids(rows)
        yield from _switch(state, ids)
    yield from configured(settings)
    yield from _southbound(settings, state, ids.get("ovn-remote", ""))


def root_ids(rows: Rows) -> dict[str, str]:
    """The switch's own `external_ids`, which configure ovn-controller."""
    return next((dict(row["external_ids"]) for row in rows["Open_vSwitch"]), {})


def _unreachable(settings: Settings, error: Unavailable, level: Level, advice: str) -> Finding:
    if "Permission denied" in error.reason:
        advice = "the agent's user needs access to that socket, or the agent must run as root"
        level = level if folders.is_agents_user(settings) else "note"
    return Finding(error.peer, level, f"{error.reason}; {advice}")


def _switch(state: SwitchState, ids: Mapping[str, str]) -> Iterator[Finding]:
    if not state.chassis:
        message = "Open vSwitch has no external_ids:system-id; set it to this node's chassis name"
        yield Finding("ovsdb", "error", message)
    if state.datapath is None:
        message = (
            f"the bridge {state.bridge} does not exist; start ovn-controller, or correct "
            "external_ids:ovn-bridge in Open vSwitch"
        )
        yield Finding("ovsdb", "error", message)
    else:
        message = f"has the bridge {state.bridge}, with the {state.datapath} datapath"
        yield Finding("ovsdb", "ok", message)
    if not ids.get("ovn-remote"):
        message = (
            "Open vSwitch has no external_ids:ovn-remote; if this cloud does not use OVN, "
            "run the service metadata instead"
        )
        yield Finding("ovsdb", "warning", message)
    if state.has_offload:
        message = "hw-offload is on, so every guest is identified by its MAC and IP address"
        yield Finding("ovsdb", "note", message)
    # The stock agent's veths are named like taps too, but have no attached-mac.
    guests = (each for each in state.interfaces if each.name[:3] in ("tap", "vhu") and each.mac)
    if taps := [each.name for each in guests if not each.instances]:
        more = f" and {len(taps) - _NAMED_TAPS} more" * (len(taps) > _NAMED_TAPS)
        message = (
            "these devices get no metadata, since their Interface has neither vm-uuid nor vm-id: "
            f"{', '.join(taps[:_NAMED_TAPS])}{more}; if they are guests', hard-reboot those"
        )
        yield Finding("ovsdb", "warning", message)


def _southbound(settings: Settings, state: SwitchState, ovn_remote: str) -> Iterator[Finding]:
    central = endpoints.southbound(settings.conf)

    def ask(remote: str) -> list[Finding] | Unavailable:
        try:
            return list(_server(remote, central, state))
        except Unavailable as error:
            return error

    with ThreadPoolExecutor(len(central.remotes)) as pool:
        results = list(pool.map(ask, central.remotes))
    # The agent needs only one server that works.
    level: Level = "warning" if any(isinstance(each, list) for each in results) else "error"
    advice = "check that server, and [ovn] ovn_sb_connection"
    if ovn_remote and {*ovn_remote.split(",")} != {*central.remotes}:
        advice += f"; ovn-controller uses {ovn_remote}"
    for result in results:
        if isinstance(result, Unavailable):
            yield _unreachable(settings, result, level, advice)
        else:
            yield from result


def _server(remote: str, central: Endpoint, state: SwitchState) -> Iterator[Finding]:
    """Raises Unavailable."""
    own_row = [[agent_keys.row_of(state.chassis)]]
    # This matches no row, but fails if the server's schema lacks a column that the worker reads.
    columns = {table: [[client.NO_ROW]] for table in southbound.DATABASE.tables}
    client.select_at(remote, central, southbound.DATABASE, columns, SECONDS)
    yield Finding("southbound", "ok", f"answers at {remote}")
    if not state.chassis:
        return
    rows = client.select_at(
        remote, central, agent_keys.DATABASE, {"Chassis_Private": own_row}, SECONDS
    )
    if not rows["Chassis_Private"]:
        message = (
            f"{remote} has no chassis {state.chassis}; start ovn-controller, and check that "
            "ovn_sb_connection names the database that it uses"
        )
        yield Finding("chassis", "error", message)
        return
    yield Finding("chassis", "ok", f"OVN has this node's chassis, {state.chassis}")
    yield from _heartbeat(remote, central, state)


def _heartbeat(remote: str, central: Endpoint, state: SwitchState) -> Iterator[Finding]:
    change = agent_keys.update(state.chassis, {agent_keys.BRIDGE: state.bridge})
    refusal = client.refusal(remote, central, agent_keys.DATABASE, change, SECONDS)
    name = central.tls.common_name() if central.tls and remote.startswith("ssl:") else state.chassis
    mismatch = f"the CN of ovn_sb_certificate is {name!r}, not the chassis name {state.chassis}"
    if refusal:
        cause = refusal if name == state.chassis else f"{mismatch}; use ovn-controller's files"
        message = f"{remote} refuses heartbeats, so Neutron will list the agent as dead: {cause}"
        yield Finding("chassis", "warning", message)
    elif name != state.chassis:
        yield Finding("chassis", "note", f"{mismatch}, which works only while OVN's RBAC is off")
