"""`networks`, `offer` and `resync`: ask the running DHCP worker."""

import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl import access
from metadata_proxy.ctl.outcome import Failure, Outcome, table
from metadata_proxy.dhcp.codes import CODES
from metadata_proxy.health import status

_NAMES = {(version, code): name for (version, name), code in CODES.items()}


def _ask(settings: Settings, route: str, post: object = None) -> Any:
    path = settings.private_folder("dhcp") / status.SOCKET
    return access.ask_agent(path, route, access.CALL_SECONDS, post)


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
    rows = [(key, found[key]) for key in ("port", "network", "mac", "mtu")]
    for each in found["addresses"]:
        how = "" if each["leased"] else ", not by DHCP"
        rows += [("address", f"{each['address']}{how}, as {each['name']}"), *_rows(each["options"])]
    if found["options"]:
        rows += [("the port's own", "which take precedence"), *_rows(found["options"])]
    rows += [("skipped", reason) for reason in found["skipped"]]
    return Outcome(True, found, table(rows))


def _rows(options: Iterable[Mapping[str, Any]]) -> list[tuple[str, str]]:
    return [
        (
            f"  {each['code']} {_NAMES.get((each['ip_version'], each['code']), '')}",
            (each["value"] or "withheld") + "".join(f" if {tag}" for tag in each["tags"]),
        )
        for each in options
    ]


def resync(settings: Settings, *, confirm_removal: bool) -> Outcome:
    _ask(settings, "/resync", {"confirm_removal": confirm_removal})
    return Outcome(True, {}, ["A sync is on its way; `networks` shows the result."])
