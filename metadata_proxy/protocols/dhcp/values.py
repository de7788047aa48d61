"""Parse the value of a tenant's DHCP option, by a strict form of dnsmasq's grammar. No I/O.

The tenant's text is never passed on. It becomes the option's bytes, and a canonical spelling that
dnsmasq reads as the same bytes, so dnsmasq mode and host mode send the same option.
"""

import functools
import ipaddress
import re
from dataclasses import dataclass

from metadata_proxy.model.dns_names import is_domain
from metadata_proxy.protocols.dhcp.codes import KINDS, ValueKind

_SIP_SERVER, _NTP_SERVER = (4, 120), (6, 56)

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
HEX = re.compile(r"[0-9a-fA-F]{1,2}(:[0-9a-fA-F]{1,2})+")
_NUMBER = re.compile(r"(-?[0-9]+)([bsi]?)")
_DURATION = re.compile(r"([0-9]+)([smhdw]?)")
_LIKE_IPV4 = re.compile(r"(?=.*[0-9])[0-9.,][0-9./, ]*")
_LIKE_IPV6 = re.compile(r"(?=.*:)[0-9a-fA-F:.,\[\] ]+")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SUFFIXES = {1: "b", 2: "s", 4: "i"}
_ESCAPES = {'"': '"', "\\": "\\", "t": "\t", "n": "\n", "r": "\r", "b": "\b", "e": "\x1b"}


@dataclass(frozen=True, slots=True)
class OptionValue:
    """An option's value, as text for dnsmasq (`spelling`) and as bytes on the wire (`data`).

    `addresses` marks a list of addresses, in which all zeros stands for the server's address.
    """

    spelling: str
    data: bytes
    addresses: bool = False


def read(version: int, code: int, text: str) -> OptionValue:
    """Parse a value. Raises ValueError, with a reason that does not quote the tenant's text."""
    kind = KINDS.get((version, code), ValueKind.ANY)
    if not (text := text.strip(" ")):
        return OptionValue("", b"")
    if kind is ValueKind.TEXTS:
        items = [_text(item) for item in _items(text)]
        data = b"".join(len(item.data).to_bytes(2) + item.data for item in items)
        return OptionValue(",".join(item.spelling for item in items), data)
    if kind is ValueKind.TEXT:
        return _text(text)
    if kind is ValueKind.DOMAINS:
        return _domains(text)
    if kind is ValueKind.SECONDS:
        return _seconds(text)
    if kind is ValueKind.ADDRESSES:
        return _addresses(version, text)
    return _guess((version, code), kind, text)


def _guess(option: tuple[int, int], kind: ValueKind, text: str) -> OptionValue:
    if HEX.fullmatch(text):
        data = bytes(int(byte, 16) for byte in text.split(":"))
        return OptionValue(data.hex(":"), data)
    if option == _NTP_SERVER:
        return _ntp_servers(text)
    if number := _NUMBER.fullmatch(text):
        return _number(int(number[1]), number[2], kind)
    if option == _SIP_SERVER:  # RFC 3361: the first byte says if names or addresses follow.
        inner = _addresses(4, text) if _LIKE_IPV4.fullmatch(text) else _domains(text)
        return OptionValue(inner.spelling, bytes([inner.addresses]) + inner.data)
    if option[0] == 4 and _LIKE_IPV4.fullmatch(text):
        return _routes(text) if "/" in text else _addresses(4, text)
    if option[0] == 6 and _LIKE_IPV6.fullmatch(text):
        return _addresses(6, text)
    return _text(text)


def _items(text: str) -> list[str]:
    return [item.strip(" ") for item in text.split(",")]


def _text(text: str) -> OptionValue:
    if quoted := _QUOTED.fullmatch(text):
        text = re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), quoted[1])
    elif '"' in text:
        raise ValueError("quotes must enclose the whole value")
    escaped = text.translate({ord(plain): f"\\{letter}" for letter, plain in _ESCAPES.items()})
    return OptionValue(f'"{escaped}"' if text else "", text.encode())


def _number(number: int, suffix: str, kind: ValueKind) -> OptionValue:
    if suffix:
        length = next(length for length, letter in _SUFFIXES.items() if letter == suffix)
    elif isinstance(kind.value, int):
        length = kind.value
    else:
        length = 4 if not 0 <= number < 2**16 else 2 if number >= 2**8 else 1
    if not -(2 ** (8 * length - 1)) <= number < 2 ** (8 * length):
        raise ValueError(f"the number does not fit in {length} bytes")
    return OptionValue(f"{number}{_SUFFIXES[length]}", number.to_bytes(length, signed=number < 0))


def _seconds(text: str) -> OptionValue:
    found = _DURATION.fullmatch(text.lower())
    if not found or (seconds := int(found[1]) * _UNITS[found[2]]) >= 2**31:
        raise ValueError("it needs a time, such as 600 or 10m")
    return OptionValue(str(seconds), seconds.to_bytes(4))


def _addresses(version: int, text: str) -> OptionValue:
    kind = ipaddress.IPv4Address if version == 4 else ipaddress.IPv6Address
    try:
        # Converting through `packed` drops any IPv6 scope.
        found = [kind(kind(item.strip("[]")).packed) for item in _items(text)]
    except ValueError:
        raise ValueError(f"it needs IPv{version} addresses") from None
    spelling = ",".join(str(each) if version == 4 else f"[{each}]" for each in found)
    return OptionValue(spelling, b"".join(each.packed for each in found), addresses=True)


def _routes(text: str) -> OptionValue:
    """Encode routes as in RFC 3442: a prefix length, then only the prefix's significant bytes."""
    items = _items(text)
    return OptionValue(",".join(items), b"".join(map(_route_item, items)))


@functools.lru_cache(256)  # Each port's routes are parsed, and differ from others' in few items.
def _route_item(item: str) -> bytes:
    address, slash, prefix = item.partition("/")
    packed = _addresses(4, address).data
    if slash and not (prefix.isdecimal() and int(prefix) <= 32):
        raise ValueError("a prefix length is not valid")
    return bytes([int(prefix)]) + packed[: (int(prefix) + 7) // 8] if slash else packed


def domain_bytes(name: str) -> bytes:
    labels = name.removesuffix(".").encode().split(b".")
    return b"".join(bytes([len(label)]) + label for label in labels) + b"\0"


def _domains(text: str) -> OptionValue:
    names = [item.strip('"') for item in _items(text)]
    if not all(map(is_domain, names)):
        raise ValueError("it needs domain names")
    return OptionValue(",".join(names), b"".join(map(domain_bytes, names)))


def _ntp_servers(text: str) -> OptionValue:
    """Encode NTP servers as in RFC 5908: one suboption each, typed as an address or a name."""
    if _LIKE_IPV6.fullmatch(text):
        whole = _addresses(6, text)
        packed = [whole.data[at : at + 16] for at in range(0, len(whole.data), 16)]
        parts = [(2 if address[0] == 0xFF else 1, address) for address in packed]
    else:
        whole = _domains(text)
        parts = [(3, domain_bytes(name)) for name in whole.spelling.split(",")]
    data = b"".join(code.to_bytes(2) + len(part).to_bytes(2) + part for code, part in parts)
    return OptionValue(whole.spelling, data)
