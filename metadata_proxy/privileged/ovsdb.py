"""Ask Open vSwitch's database (OVSDB) which interfaces work, and how a port is set up.

The first may run on every port event, so it uses the OVSDB protocol (RFC 7047) directly where it
can, which costs far less than starting ovs-vsctl.
"""

import contextlib
import json
import re
import socket
from collections.abc import Sequence
from typing import Any

from metadata_proxy.privileged import system

_SECONDS = 2
_UNIX = re.compile(r"--db=unix:(/[^,]*)")
_TCP = re.compile(r"--db=tcp:\[?([^,]+?)\]?:(\d+)")


def working_interfaces(vsctl: Sequence[str], name: str | None) -> set[str]:
    """The interfaces with an OpenFlow port and an iface-id; `name` narrows it. Raises OSError."""
    if not (connection := _connect(vsctl)):
        query = ["find", "Interface", "ofport>0", 'external_ids:iface-id!=""']
        query += [f"name={name}"] if name else []
        options = [*vsctl, f"--timeout={_SECONDS}", "--bare", "--", "--columns=name"]
        return set(system.run("ovs-vsctl", *options, *query).split())
    with connection:
        try:
            return {row["name"] for row in _select(connection, name) if _works(row)}
        except (LookupError, TypeError) as error:
            raise OSError(f"Open vSwitch's database gave an unexpected reply: {error!r}") from None


def port_record(vsctl: Sequence[str], name: str) -> tuple[int | None, str] | None:
    """A port's VLAN tag and its iface-id, or None if there is no such port. Raises OSError."""
    words = [*vsctl, f"--timeout={_SECONDS}", "--format=json"]
    for table, column in ("Port", "tag"), ("Interface", "external_ids"):
        words += ["--", f"--columns={column}", "find", table, f"name={system.checked(name)}"]
    listings = system.run("ovs-vsctl", *words).splitlines()
    ports, interfaces = (json.loads(listing)["data"] for listing in listings)
    if not (ports and interfaces):
        return None
    [tag], [(_, pairs)] = ports[0], interfaces[0]
    return tag if isinstance(tag, int) else None, dict(pairs).get("iface-id", "")


def _connect(vsctl: Sequence[str]) -> socket.socket | None:
    """Connect to the database. None if only ovs-vsctl can use its address, as with TLS."""
    for word in vsctl:
        if tcp := _TCP.fullmatch(word):
            return socket.create_connection((tcp[1], int(tcp[2])), _SECONDS)
        if unix := _UNIX.fullmatch(word):
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(_SECONDS)
                connection.connect(unix[1])
                on_failure.pop_all()
            return connection
    return None


def _select(connection: socket.socket, name: str | None) -> list[dict[str, Any]]:
    select = {
        "op": "select",
        "table": "Interface",
        "where": [["name", "==", name]] if name else [],
        "columns": ["name", "ofport", "external_ids"],
    }
    request = {"id": 0, "method": "transact", "params": ["Open_vSwitch", select]}
    connection.sendall(json.dumps(request).encode())
    reply = b""
    while data := connection.recv(2**20):
        reply += data
        with contextlib.suppress(ValueError):  # A reply is complete when it parses as JSON.
            return list(json.loads(reply)["result"][0]["rows"])
    raise OSError("Open vSwitch's database closed the connection")


def _works(row: dict[str, Any]) -> bool:
    """An `ofport` that is not set is an empty set, and that of a failed port is -1."""
    has_port = isinstance(row["ofport"], int) and row["ofport"] > 0
    return has_port and bool(dict(row["external_ids"][1]).get("iface-id"))
