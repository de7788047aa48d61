"""`guests`: list the guests of all of this node's services in one table."""

import ipaddress
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl import absent_service, access
from metadata_proxy.ctl.outcome import Failure, Outcome, table
from metadata_proxy.model.constants import OVN_SERVICE
from metadata_proxy.model.guest_status import GuestStatus, ServiceUse, printable
from metadata_proxy.monitoring.health import status

# As much of a port's id as a tap's name holds. `explain` accepts such a prefix.
_PORT_PREFIX = 11
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))
_HEADINGS = (
    *("INSTANCE", "PORT", "ADDRESS", "TAP", "STATE"),
    *("LEASE", "METADATA", "LOAD", "DROPS", "PROBLEM"),
)


@dataclass(frozen=True)
class GuestListing:
    """One service's reply to `GET /guests`."""

    since: float
    guests: Sequence[GuestStatus]

    @classmethod
    def parse(cls, reply: Mapping[str, Any]) -> "GuestListing":
        guests = [
            GuestStatus(
                **each | {key: ServiceUse(**each[key]) for key in ("dhcp", "dns", "metadata")}
            )
            for each in reply["guests"]
        ]
        return cls(reply["since"], guests)


def _drops(guest: GuestStatus) -> int:
    return guest.dhcp.dropped + guest.dns.dropped + guest.metadata.dropped


def _by_address(guest: GuestStatus) -> tuple[object, ...]:
    packed = [ipaddress.ip_address(each).packed for each in guest.addresses[:1] if each]
    return guest.network_id, [(len(each), each) for each in packed], guest.tap


SORTS: dict[str, Callable[[GuestStatus], Any]] = {
    "address": _by_address,
    "instance": lambda guest: guest.instance_id,
    "state": lambda guest: (guest.state in ("served", "seen"), guest.state),
    "load": lambda guest: -guest.load,
    "drops": lambda guest: -_drops(guest),
}


def run(settings: Settings, sort: str) -> Outcome:
    """Ask every service whatever `services` says, because each may have its own master."""
    listings, errors, absent = {}, [], []
    for service in "dhcp", "metadata", OVN_SERVICE:
        path = settings.private_folder(service) / status.SOCKET
        try:
            reply = access.ask_agent(path, "/guests", access.CALL_SECONDS)
            listings[service] = GuestListing.parse(reply)
        except access.NotListening:
            absent.append(service)
        except access.NoAnswer as error:
            errors.append(f"{error}; {absent_service.RESTART_FIX}")
    if not listings:
        raise Failure(
            "; ".join(errors)
            or f"no agent is listening in {settings.state_path}; start it, or give this command "
            "the same --config-file"
        )
    for service in absent:
        metadata_socket = Path(settings.conf.metadata_proxy_socket or "")
        step = absent_service.judge(settings, service, metadata_socket)
        if step.result == "broken":
            errors.append(f"{step.detail}; {step.fix}")
    guests = merge(listings.get("dhcp"), listings.get("metadata"))
    if ovn := listings.get(OVN_SERVICE):
        guests = merge_ovn(guests, ovn)
    guests = sorted(sorted(guests, key=_by_address), key=SORTS[sort])
    since, now = max(each.since for each in listings.values()), time.time()
    rows = lines(guests, now, has_leases=[*listings] != [OVN_SERVICE])
    footer = f"Requests are on record for the last {_age(now - since)}."
    return Outcome(
        ok=not errors,
        data={
            "services": list(listings),
            "since": since,
            "guests": list(map(asdict, guests)),
            "errors": errors,
        },
        lines=[*rows, footer, *(f"The list is incomplete: {e}" for e in errors)],
    )


def merge(dhcp: GuestListing | None, metadata: GuestListing | None) -> list[GuestStatus]:
    """Give each port one record. A guest that only the metadata service knows is "seen"."""
    guests = list(dhcp.guests if dhcp else ())
    by_port, seen = {guest.port_id: guest for guest in guests}, {}
    # Services of one master share their records, so the DHCP service's listing has the requests.
    is_shared = dhcp and metadata and dhcp.since == metadata.since
    for asker in sorted(metadata.guests if metadata else (), key=lambda g: g.metadata.last_at or 0):
        if not (guest := by_port.get(asker.port_id)):
            if asker.metadata.requests or asker.metadata.dropped:
                asker.state = "seen"
                seen[asker.port_id] = asker  # The port's latest instance comes last.
        elif not is_shared and printable(guest.instance_id) == asker.instance_id:
            guest.load += asker.load
            guest.metadata = _sum(guest.metadata, asker.metadata)
    return [*guests, *seen.values()]


def merge_ovn(others: Sequence[GuestStatus], ovn: GuestListing) -> list[GuestStatus]:
    """Add the OVN service's guests. A bare metal port may have its lease from the DHCP service."""
    leases, ids = {g.port_id: g.dhcp for g in others}, {g.port_id for g in ovn.guests}
    own = [replace(guest, dhcp=leases.get(guest.port_id, guest.dhcp)) for guest in ovn.guests]
    return own + [guest for guest in others if guest.port_id not in ids]


def _sum(one: ServiceUse, other: ServiceUse) -> ServiceUse:
    last = max(one, other, key=lambda use: use.last_at or 0)
    requests, dropped = one.requests + other.requests, one.dropped + other.dropped
    return ServiceUse(last.last_at, last.last_result, requests, dropped)


def lines(guests: Sequence[GuestStatus], now: float, *, has_leases: bool = True) -> list[str]:
    """Format the table. Columns that are empty in every row, such as TAP, are left out."""
    if not guests:
        return ["No guests."]
    rows = [_row(guest, now, has_leases) for guest in guests]
    shown = [index for index in range(len(_HEADINGS)) if any(row[index] for row in rows)]
    filled = ([cell or "-" for cell in row[:-1]] + row[-1:] for row in rows)
    return table([[row[index] for index in shown] for row in (_HEADINGS, *filled)])


def _row(guest: GuestStatus, now: float, has_leases: bool) -> list[str]:
    first, *others = guest.addresses or [""]
    return [
        printable(guest.instance_id) or "-",
        guest.port_id[:_PORT_PREFIX] or "-",
        f"{first} (+{len(others)})" if others else first or "-",
        guest.tap,
        guest.state,
        _last(guest.dhcp, now) if has_leases else "",
        _last(guest.metadata, now),
        str(guest.load),
        str(_drops(guest)),
        guest.problem,
    ]


def _last(use: ServiceUse, now: float) -> str:
    if use.last_at is None:
        return "leased" if use.last_result else "-"
    return f"{_age(now - use.last_at)} ({use.last_result})"


def _age(seconds: float) -> str:
    size, unit = next((each for each in _UNITS if seconds >= 2 * each[0]), (1, "s"))
    return f"{max(0, int(seconds // size))} {unit}"
