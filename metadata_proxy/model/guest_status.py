"""What a worker tells an operator about one guest. `guests --json` prints these records."""

import re
from dataclasses import dataclass, field
from typing import Literal

from metadata_proxy.model.port import Port

# Only `guests` gives the state "seen", to a guest that only the metadata service knows.
GuestState = Literal["served", "pending", "disabled", "failing", "unmatched", "seen"]

_MAX_FIELD = 45
_PLAIN = re.compile("[ -~]*")


def printable(text: str) -> str:
    """Make an id short and safe to print. A tenant can set device_id to any text."""
    return text[:_MAX_FIELD] if _PLAIN.fullmatch(text) else ascii(text)[1:-1][:_MAX_FIELD]


@dataclass
class ServiceUse:
    """A guest's use of DHCP, DNS or metadata. `dropped` counts what its limits have refused.

    `last_at` is a time.time(). `last_result` is the HTTP status, the DNS response code or the type
    of the DHCP reply. dnsmasq mode knows only the last lease: it counts no DHCP requests, and an
    infinite or DHCPv6 lease has a result but no time.

    `complete_since` is set if a request before that time.time() may be missing from this record,
    whatever the worker says of its records in general. It is the present if any may be missing.
    """

    last_at: float | None = None
    last_result: int | str | None = None
    requests: int = 0
    dropped: int = 0
    complete_since: float | None = None


@dataclass(frozen=True)
class LeaseAttempts:
    """How a guest's last request for a lease of one IP version ended, in host mode.

    `failures` counts the requests since the guest's last lease. It is 0 just after a lease.
    """

    last_at: float
    last_result: str
    failures: int


@dataclass
class GuestStatus:
    """A guest that is served here, or a tap that matches no port and so has only its name.

    `problem` says why the state is not "served". `load` counts the requests of the last minute.
    """

    state: GuestState
    port_id: str = ""
    instance_id: str = ""
    network_id: str = ""
    mac: str = ""
    addresses: list[str] = field(default_factory=list)
    tap: str = ""
    problem: str = ""
    load: int = 0
    dhcp: ServiceUse = field(default_factory=ServiceUse)
    dns: ServiceUse = field(default_factory=ServiceUse)
    metadata: ServiceUse = field(default_factory=ServiceUse)

    @classmethod
    def of(cls, port: Port, state: GuestState, tap: str = "", problem: str = "") -> "GuestStatus":
        addresses = [ip.address for ip in port.fixed_ips]
        return cls(
            state, port.id, port.device_id, port.network_id, port.mac, addresses, tap, problem
        )
