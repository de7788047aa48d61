"""Put our own routes into the classless static routes of a reply (RFC 3442). No I/O."""

import functools
from collections.abc import Iterable

from metadata_proxy.model.network import Route
from metadata_proxy.protocols.dhcp import policy, values

_HOP_BYTES = 4


def encode(routes: Iterable[Route]) -> bytes:
    text = ",".join(f"{route.destination},{route.next_hop}" for route in routes)
    return values.read(4, policy.ROUTES, text).data


def default_route(next_hop: bytes) -> bytes:
    return b"\0" + next_hop


def split(data: bytes) -> list[bytes] | None:
    """None unless the bytes are whole routes. A tenant may give any bytes for this option."""
    found = []
    while data:
        size = 1 + (data[0] + 7) // 8 + _HOP_BYTES
        if data[0] > 32 or size > len(data):
            return None
        found.append(data[:size])
        data = data[size:]
    return found


@functools.lru_cache(1024)
def merge(given: bytes, required: bytes) -> bytes:
    """The `required` routes replace any to the same destinations.

    Of the rest only the first to each destination is kept: that is the one which a client uses,
    and cloud-init before 22.1 fails at a second.
    """
    if (theirs := split(given)) is None:
        return given
    ours = {route[:-_HOP_BYTES]: route for route in split(required) or ()}
    merged: dict[bytes, bytes] = {}
    for route in [*theirs, *ours.values()]:
        merged.setdefault(route[:-_HOP_BYTES], ours.get(route[:-_HOP_BYTES], route))
    return b"".join(merged.values())


def last(data: bytes, size: int) -> bytes:
    """The last routes that fit. Those to our addresses and the default route come last."""
    while len(data) > size:
        data = data[1 + (data[0] + 7) // 8 + _HOP_BYTES :]
    return data
