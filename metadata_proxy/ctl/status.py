"""`status`: the running agent's processes, and whether it reaches its peers."""

from dataclasses import replace

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl import absent_service
from metadata_proxy.ctl.access import NotListening, ask_agent
from metadata_proxy.ctl.outcome import Outcome, table
from metadata_proxy.model.constants import CALICO
from metadata_proxy.monitoring.health import service as health
from metadata_proxy.monitoring.health.peers import peer_states


def _heartbeat(age: float | None, overdue: str | None) -> str:
    last = "none accepted yet" if age is None else f"{age:.0f} s ago"
    return f"{last}; overdue: {overdue}" if overdue else last


def run(settings: Settings, *, live_only: bool) -> Outcome:
    service = settings.worker_services[0]
    path = settings.private_folder(service) / health.SOCKET
    try:
        overview = ask_agent(path, "/overview", 5)
    except NotListening:
        if not absent_service.runs_in_dhcp_worker(settings, service):
            raise
        return run(replace(settings, services=("dhcp",)), live_only=live_only)
    failing = ask_agent(path, "/live" if live_only else "/ready", health.DEADLINE_SECONDS)
    ages = overview["heartbeat_age"]
    # An agent that has not been restarted since an upgrade may lack the keys that `get` reads.
    services, mode = overview.get("services", list(ages)), overview.get("mode", "")
    peers = {} if live_only else peer_states(services, mode, failing)
    processes = [(p["role"], p["pid"], p["state"], f"{p['age']} s") for p in overview["processes"]]
    facts = list((peers | failing).items())
    overdue, refused = overview.get("heartbeats_overdue", {}), overview.get("reload_refused")
    facts += [(f"{name} heartbeat", _heartbeat(ages[name], overdue.get(name))) for name in ages]
    if mode == CALICO:
        age = overview["last_sync_age"]
        facts.append(("last read of etcd", "none yet" if age is None else f"{age:.0f} s ago"))
    if refused:
        facts.append(("reload", f"refused, so the old config stays: {refused}"))
    lines = [*table([("PROCESS", "PID", "STATE", "AGE"), *processes]), "", *table(facts)]
    return Outcome(not failing, overview | {"peers": peers, "failing": failing}, lines)
