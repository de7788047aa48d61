"""Add the server's routes to the classless static routes of a reply (RFC 3442). No I/O."""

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
    """Split the option into routes, or return None if it is invalid. A tenant can set any bytes."""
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
    """Add the `required` routes, which replace any given routes to the same destinations.

    Only the first route to each destination is kept. Clients use only the first, and cloud-init
    before 22.1 fails on a second.
    """
    if (given_routes := split(given)) is None:
        return given
    by_destination = {route[:-_HOP_BYTES]: route for route in split(required) or ()}
    merged: dict[bytes, bytes] = {}
    for route in [*given_routes, *by_destination.values()]:
        merged.setdefault(route[:-_HOP_BYTES], by_destination.get(route[:-_HOP_BYTES], route))
    return b"".join(merged.values())


def last(data: bytes, size: int) -> bytes:
    """Keep the last routes that fit, since the server's routes and the default route come last."""
    while len(data) > size:
        data = data[1 + (data[0] + 7) // 8 + _HOP_BYTES :]
    return data
