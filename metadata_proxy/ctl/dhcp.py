"""`networks`, `offer`, `resync` and `restart`: ask the running DHCP worker."""

import time
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

from metadata_proxy.config.settings import HOST_AGENT, Settings
from metadata_proxy.ctl import access
from metadata_proxy.ctl.outcome import Failure, Outcome, table
from metadata_proxy.model.constants import CALICO_AGENT, OVN_SERVICE
from metadata_proxy.monitoring.health import status
from metadata_proxy.protocols.dhcp.codes import CODES

_POLL_SECONDS = 0.2
_NAMES = {(version, code): name for (version, name), code in CODES.items()}
# Options that the agent sends, but for which dnsmasq, and so `offer`, has no name.
_MORE_NAMES = {(4, 249): "ms-classless-static-route"}


def _ask(settings: Settings, route: str, post: object = None) -> Any:
    path = settings.private_folder("dhcp") / status.SOCKET
    try:
        return access.ask_agent(path, route, access.CALL_SECONDS, post)
    except access.NotListening:
        if OVN_SERVICE not in settings.services:
            raise
        raise Failure(
            "this command is for the DHCP service, and does not apply to the OVN service: OVN "
            "itself does DHCP, and sends the agent each change. Use `guests` or `explain`"
        ) from None


def networks(settings: Settings) -> Outcome:
    found = _ask(settings, "/networks")
    rows = [(n["id"], n["state"], n["ports"], n["error"]) for n in found]
    return Outcome(
        ok=all(each["state"] not in ("failing", "held") for each in found),
        data={"networks": found},
        lines=table([("NETWORK", "STATE", "PORTS", "LAST ERROR"), *rows]),
    )


def offer(settings: Settings, port_id: str) -> Outcome:
    found = _ask(settings, f"/offer?port={urllib.parse.quote(port_id.lower())}")
    if found is None:
        raise Failure(f"this agent does not serve port {port_id}; give its full id")
    rows = [(key, found[key]) for key in ("port", "network", "mac")]
    return Outcome(True, found, table([*rows, *offer_rows(found)]))


def offer_rows(found: Mapping[str, Any]) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("mtu", found["mtu"])]
    for each in found["addresses"]:
        how = "" if each["leased"] else ", not by DHCP"
        rows += [("address", f"{each['address']}{how}, as {each['name']}"), *_rows(each["options"])]
    if found["options"]:
        rows += [("port options", "these take precedence"), *_rows(found["options"])]
    return rows + [("skipped", reason) for reason in found["skipped"]]


def with_names(found: Mapping[str, Any]) -> dict[str, Any]:
    """Return the offer with a `name` in each option."""

    names = _NAMES | _MORE_NAMES

    def named(holder: Mapping[str, Any]) -> dict[str, Any]:
        options = [
            {**each, "name": names.get((each["ip_version"], each["code"]), "")}
            for each in holder["options"]
        ]
        return {**holder, "options": options}

    return named(found) | {"addresses": list(map(named, found["addresses"]))}


def _name(option: Mapping[str, Any]) -> str:
    return option.get("name") or _NAMES.get((option["ip_version"], option["code"]), "")


def _rows(options: Iterable[Mapping[str, Any]]) -> list[tuple[str, str]]:
    return [
        (
            f"  {each['code']} {_name(each)}",
            (each["value"] or "withheld") + "".join(f" if {tag}" for tag in each["tags"]),
        )
        for each in options
    ]


def resync(settings: Settings, *, confirm_removal: bool) -> Outcome:
    _ask(settings, "/resync", {"confirm_removal": confirm_removal})
    return Outcome(True, {}, ["A sync has been requested; `networks` shows the result."])


def restart(settings: Settings, network_id: str | None) -> Outcome:
    chosen = _ask(settings, "/restart", {"network": network_id and network_id.lower()})
    if chosen is None:
        if (state := _ask(settings, "/state")["agent_state"])["agent_type"] == HOST_AGENT:
            mode = "Calico mode" if state["binary"] == CALICO_AGENT else "host mode"
            raise Failure(f"{mode} runs no dnsmasq or haproxy, so there is nothing to restart")
        raise Failure(
            "the built-in mode has no daemon to restart; `resync` repairs each network, and "
            "reloading the agent replaces its worker"
        )
    if network_id is not None and not chosen:
        raise Failure(f"this agent runs no dnsmasq for network {network_id}; see `networks`")
    found = _await_restarts(settings, set(chosen))
    failed = [(each["id"], each["error"]) for each in found if each["error"]]
    lines = table([("NOT RESTARTED", "WHY"), *failed]) if failed else []
    lines.append(f"Restarted {len(found) - len(failed)} of {len(found)} networks.")
    return Outcome(not failed, {"networks": found}, lines)


def _await_restarts(settings: Settings, chosen: set[str]) -> list[dict[str, str]]:
    """Poll until no restart is pending. The worker limits the time of each, so this loop ends."""
    while True:
        found = [each for each in _ask(settings, "/restart") if each["id"] in chosen]
        if chosen and not found:
            raise Failure("the DHCP worker was replaced meanwhile; run this again")
        if all(each["state"] != "pending" for each in found):
            return found
        time.sleep(_POLL_SECONDS)
