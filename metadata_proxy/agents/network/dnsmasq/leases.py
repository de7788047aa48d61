"""dnsmasq's lease file: which leases may stay, and what it starts with. No I/O."""

import contextlib
import ipaddress
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from metadata_proxy.agents.network.dnsmasq.render import PortLines


@dataclass(frozen=True, slots=True)
class LeaseOwner:
    """The port that owns an address. `client_id` is set on the port, not chosen by the guest."""

    mac: str
    client_id: bytes


@dataclass(frozen=True, slots=True)
class Lease:
    """One lease. `holder` is a MAC or, for IPv6, an IAID. `client_id` is hex with colons, or *."""

    line: str
    holder: str
    address: str
    client_id: str

    @property
    def expiry(self) -> int:
        """A time.time(), or 0 for an infinite lease and for a seeded one."""
        return int(self.line.split()[0])

    @property
    def is_given(self) -> bool:
        """Whether a guest is known to have asked for this lease, which a seeded one never shows."""
        return bool(self.expiry) or self.client_id != "*"

    @property
    def is_v6(self) -> bool:
        return ":" in self.address


@dataclass(frozen=True)
class LeaseFile:
    server_id: str
    leases: list[Lease]


def owners(ports: Iterable[PortLines]) -> dict[str, LeaseOwner]:
    return {
        name.address: LeaseOwner(lines.port.mac, lines.offer.extras.client_id)
        for lines in ports
        for _, name in lines.offer.leases
    }


def owners_in(host_file: str) -> dict[str, LeaseOwner]:
    """Read each address's owner from a host file that we or the stock agent wrote."""
    found = {}
    for mac, *fields in (line.split(",") for line in host_file.splitlines()):
        text = next((field[3:] for field in fields if field.startswith("id:")), "")
        client_id = text.encode()
        with contextlib.suppress(ValueError):
            client_id = bytes(int(b, 16) for b in text.split(":")) if ":" in text else client_id
        for field in fields:
            if field[:1] == "[" or field[:1].isdecimal():
                with contextlib.suppress(ValueError):
                    found[str(ipaddress.ip_address(field.strip("[]")))] = LeaseOwner(mac, client_id)
    return found


def parse(text: str) -> LeaseFile:
    """Parse a lease file. dnsmasq rewrites it in place, so an incomplete last line is ignored."""
    server_id, leases = "", []
    for line in text.split("\n")[:-1]:
        match line.split():
            case ["duid", duid]:
                server_id = duid
            case [expiry, holder, address, _, client_id] if expiry.isdecimal():
                leases.append(Lease(line, holder, address, client_id))
    return LeaseFile(server_id, leases)


def is_stale(lease: Lease, now: Mapping[str, LeaseOwner], before: Mapping[str, LeaseOwner]) -> bool:
    """Return whether a lease's holder no longer owns its address.

    An IPv6 lease has no MAC, so only the earlier owners in `before` can show that.
    """
    owner = now.get(lease.address)
    if owner is None or before.get(lease.address, owner) != owner:
        return True
    if lease.is_v6 or (owner.client_id and lease.client_id == owner.client_id.hex(":")):
        return False
    return lease.holder != owner.mac


def seeded(old: LeaseFile, now: Mapping[str, LeaseOwner], before: Mapping[str, LeaseOwner]) -> str:
    """Return the lease file for a start.

    dnsmasq ignores the renewal of a lease that it has no record of, so each IPv4 address gets one.
    """
    kept = {lease.address: lease for lease in old.leases if not is_stale(lease, now, before)}
    lines = [f"0 {owner.mac} {address} * *" for address, owner in now.items() if ":" not in address]
    if old.server_id:
        lines.append(f"duid {old.server_id}")
        lines += [lease.line for lease in kept.values() if lease.is_v6]
    return "".join(f"{line}\n" for line in lines)
