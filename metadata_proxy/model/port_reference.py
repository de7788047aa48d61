"""Read the text by which a ticket names a guest: an id, an address, a MAC or a device. No I/O."""

import ipaddress
import re
from dataclasses import dataclass

MIN_PREFIX = 4

# Nova, os-vif and the DHCP agent name devices with one of these and the start of the port's id.
_DEVICE = re.compile(r"(?:tap|qvo|qvb|qbr|vhu|ns-)([0-9a-f]{8}-[0-9a-f]{2})")
_ID_START = re.compile(rf"[0-9a-f]{{{MIN_PREFIX},32}}")
_OCTETS = re.compile(r"[0-9a-f]{1,2}([:-][0-9a-f]{1,2}){5}")
_TWELVE_DIGITS = re.compile(
    r"[0-9a-f]{12}|[0-9a-f]{4}([.:-][0-9a-f]{4}){2}|[0-9a-f]{6}-[0-9a-f]{6}"
)


@dataclass(frozen=True)
class PortReference:
    """Every reading of one text, in Neutron's spelling. `full_id` is a port's or an instance's."""

    full_id: str = ""
    id_prefix: str = ""
    address: str = ""
    macs: tuple[str, ...] = ()


def parse(text: str) -> PortReference:
    """Raises ValueError if the text has no reading."""
    word = text.strip().lower()
    if device := _DEVICE.fullmatch(word):
        return PortReference(id_prefix=device[1])
    if by_address := _by_address(word):
        return by_address
    mac, start = _mac(word), _id_start(word)
    if len(start) == 36:
        return PortReference(full_id=start)
    if not (mac or start):
        raise ValueError(
            f"{text[:80]!r} is not an instance's or a port's id, the first {MIN_PREFIX} or more "
            "characters of a port's id, an IP address, a MAC or a tap's name"
        )
    return PortReference(id_prefix=start, macs=guest_macs(mac) if mac else ())


def guest_macs(mac: str) -> tuple[str, ...]:
    """The MACs that a port may have. libvirt gives a tap its guest's fa:… MAC as fe:…."""
    return (mac, f"fa{mac[2:]}") if mac.startswith("fe") else (mac,)


def _by_address(word: str) -> PortReference | None:
    bare = re.sub(r"(%[^/\]]+)?\]?(/\d+)?$", "", word.removeprefix("["), count=1)
    try:
        address = ipaddress.ip_address(bare)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv4Address):
        return PortReference(address=str(address))
    if address.is_link_local and (end := address.packed[8:])[3:5] == b"\xff\xfe":
        # Neutron does not store link-local addresses, but this one contains the MAC (RFC 4291).
        return PortReference(macs=(bytes([end[0] ^ 0x02, *end[1:3], *end[5:]]).hex(":"),))
    return PortReference(address=str(address.ipv4_mapped or address))


def _mac(word: str) -> str:
    if _OCTETS.fullmatch(word):
        return bytes(int(octet, 16) for octet in re.split("[:-]", word)).hex(":")
    if _TWELVE_DIGITS.fullmatch(word):
        return bytes.fromhex(re.sub("[.:-]", "", word)).hex(":")
    return ""


def _id_start(word: str) -> str:
    """Spell the start of a UUID with its dashes. The word must have all of them, or none."""
    if not _ID_START.fullmatch(digits := word.replace("-", "")):
        return ""
    groups = digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]
    dashed = "-".join(filter(None, groups))
    return dashed if word.removesuffix("-") in (digits, dashed) else ""
