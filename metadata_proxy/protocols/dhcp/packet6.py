"""DHCPv6 messages: RFC 8415. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from metadata_proxy.model.errors import MalformedPacket

SERVER_PORT, CLIENT_PORT = PORTS = 547, 546
ALL_SERVERS = "ff02::1:2"

SOLICIT, ADVERTISE, REQUEST, CONFIRM, RENEW, REBIND, REPLY, RELEASE, DECLINE = range(1, 10)
INFORMATION_REQUEST = 11
CLIENT_ID, SERVER_ID, ASSOCIATION, TEMPORARY, ADDRESS, WANTED, PREFERENCE = range(1, 8)
STATUS, RAPID_COMMIT, USER_CLASS = 13, 14, 15
PREFIXES, REFRESH_TIME, FQDN = 25, 32, 39

Options = list[tuple[int, bytes]]


@dataclass(frozen=True, slots=True)
class Dhcp6Message:
    kind: int
    transaction: bytes
    options: Options

    def first(self, code: int) -> bytes | None:
        return next((value for each, value in self.options if each == code), None)


def parse(data: bytes) -> Dhcp6Message:
    if len(data) < 4:
        raise MalformedPacket("too short")
    return Dhcp6Message(data[0], data[1:4], parse_options(data[4:]))


def parse_options(area: bytes) -> Options:
    found, at = [], 0
    while at < len(area):
        if (end := at + 4 + int.from_bytes(area[at + 2 : at + 4])) > len(area):
            raise MalformedPacket("an option is cut short")
        found.append((int.from_bytes(area[at : at + 2]), area[at + 4 : end]))
        at = end
    return found


def option(code: int, value: bytes) -> bytes:
    return code.to_bytes(2) + len(value).to_bytes(2) + value


def options(pairs: Iterable[tuple[int, bytes]]) -> bytes:
    return b"".join(option(code, value) for code, value in pairs)
