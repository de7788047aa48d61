"""Validate a port's `extra_dhcp_opts`. An invalid option is skipped, with a reason. No I/O."""

import json
import re
from dataclasses import dataclass

from metadata_proxy.model.port import Port, TenantOption
from metadata_proxy.protocols.dhcp import codes, values

MAX_OPTIONS = 100
MAX_NAME = 64
MAX_VALUE = 255
# In hex, a client id must fit on one dnsmasq line with the longest name and addresses.
MAX_CLIENT_ID = 100

_NAME = re.compile(r"((?:tag:!?[A-Za-z0-9_.-]+,)*)([A-Za-z0-9+-]+)")
_CLIENT_ID_NAMES = ("client-id", "61")
_TEXT_ID = re.compile(r"[A-Za-z0-9_.+=/@-]+")
# These options set header fields or timers of the reply, which cannot be empty.
_NEED_A_VALUE = {(4, 58), (4, 59), (4, 66), (4, 67), (4, 255), (6, 32)}


@dataclass(frozen=True, slots=True)
class DhcpOption:
    """An option for requests that have all the `tags`. A tag that starts with ! must be absent."""

    version: int
    code: int
    value: values.OptionValue
    tags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ExtraDhcpOpts:
    """A port's valid options and client id. `skipped` names each invalid option and the reason."""

    options: tuple[DhcpOption, ...] = ()
    client_id: bytes = b""
    skipped: tuple[str, ...] = ()


def read(port: Port) -> ExtraDhcpOpts:
    versions = {6 if ":" in ip.address else 4 for ip in port.fixed_ips}
    options, client_id, skipped = [], b"", []
    for given in port.options[:MAX_OPTIONS]:
        try:
            if not (given.name + given.value).isprintable():
                raise ValueError("it holds a control character")
            if len(given.name) > MAX_NAME or len(given.value) > MAX_VALUE:
                raise ValueError("it is too long")
            if given.name in _CLIENT_ID_NAMES:
                client_id = client_id or _client_id(given.value, port.mac)
            elif given.version in versions:
                options.append(_option(given))
        except ValueError as error:
            skipped.append(f"{json.dumps(given.name[:MAX_NAME])}: {error}")
    if len(port.options) > MAX_OPTIONS:
        skipped.append(f"all after the first {MAX_OPTIONS}")
    return ExtraDhcpOpts(tuple(options), client_id, tuple(skipped))


def _option(given: TenantOption) -> DhcpOption:
    if not (name := _NAME.fullmatch(given.name)):
        raise ValueError("the name is not valid")
    version, word = given.version, name[2].lower()
    code = int(word) if word.isdecimal() else codes.CODES.get((version, word))
    if code is None or code >= (2**8 if version == 4 else 2**16):
        raise ValueError(f"DHCPv{version} has no such option")
    if code in codes.RESERVED[version]:
        raise ValueError("only the server sets this option")
    value = values.read(version, code, given.value)
    if not value.data and (version, code) in _NEED_A_VALUE:
        raise ValueError("it needs a value")
    if version == 4 and len(value.data) > 255:
        raise ValueError("it takes more than 255 bytes")
    return DhcpOption(version, code, value, tuple(re.findall(r"tag:([^,]+),", name[1])))


def _client_id(text: str, mac: str) -> bytes:
    if _TEXT_ID.fullmatch(text):
        data = text.encode()
    elif values.HEX.fullmatch(text):
        data = bytes(int(byte, 16) for byte in text.split(":"))
    else:
        raise ValueError("a client id is hex bytes with colons, or one plain word")
    if len(data) > MAX_CLIENT_ID:
        raise ValueError(f"a client id has at most {MAX_CLIENT_ID} bytes")
    # Most guests send 01 and their MAC as the id, and an id takes precedence over a MAC.
    if len(data) == 7 and data[0] == 1 and data[1:].hex(":") != mac:
        raise ValueError("this client id belongs to another MAC")
    return data
