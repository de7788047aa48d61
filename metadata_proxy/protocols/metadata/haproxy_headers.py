"""Identify a request's client from the headers that haproxy adds. No I/O."""

import functools
import ipaddress
from collections.abc import Mapping
from typing import Literal

from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.model.constants import UUID
from metadata_proxy.model.identity import InstanceNotFound, MetadataClient

NETWORK = "x-neutron-network-id"
ROUTER = "x-neutron-router-id"
FORWARDED = "x-forwarded-for"

_MAX_ID = 64
# The router id in openstack-helm's liveness and readiness probes.
_PROBE_ROUTER = "pod-health-probe-check-ignore-errors"


class MalformedRequest(Exception):
    """The request's headers are invalid. The message may be sent to the guest."""


def parse(headers: Mapping[str, str]) -> MetadataClient:
    """Raises MalformedRequest, or InstanceNotFound if no port could match the headers."""
    return _parse(headers.get(NETWORK), headers.get(ROUTER), last_forwarded(headers))


@functools.lru_cache(4096)  # A boot is some thirty requests with the same headers.
def _parse(network: str | None, router: str | None, text: str) -> MetadataClient:
    via_id = (network or router or "").lower()
    if (network is None) == (router is None) or not via_id or "," in via_id:
        raise MalformedRequest("exactly one network id or router id is needed")
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise MalformedRequest("the forwarded address is missing or not valid") from None
    if "%" in text:
        raise MalformedRequest("the forwarded address has a scope")
    if not UUID.fullmatch(via_id):
        raise InstanceNotFound("the id is not a UUID")
    via: Literal["network", "router"] = "network" if network else "router"
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped:
            address = address.ipv4_mapped
        elif address.is_link_local:
            return MetadataClient(via, via_id, text, _mac_in(address), by_mac=True)
    return MetadataClient(via, via_id, text, str(address), by_mac=False)


def queue_key(headers: Mapping[str, str]) -> QueueKey:
    """The fair queue's key: one for each address or MAC, and one for all invalid requests."""
    via_id = headers.get(NETWORK) or headers.get(ROUTER) or ""
    try:
        return QueueKey(via_id, parse(headers).ip_or_mac)
    except (MalformedRequest, InstanceNotFound):
        return QueueKey(via_id[:_MAX_ID], "")


def is_probe(headers: Mapping[str, str]) -> bool:
    """Whether this is a deployer's health probe, which comes straight to the socket.

    A guest's request never matches, because haproxy puts a real network or router id in it.
    """
    return headers.get(ROUTER) == _PROBE_ROUTER and NETWORK not in headers


def last_forwarded(headers: Mapping[str, str]) -> str:
    """The last X-Forwarded-For value, which is haproxy's. Earlier ones come from the guest."""
    return headers.get(FORWARDED, "").rpartition(",")[2].strip(" \t")


def _mac_in(address: ipaddress.IPv6Address) -> str:
    """Undo the modified EUI-64 mapping of RFC 4291, appendix A."""
    interface = address.packed[8:]
    if interface[3:5] != b"\xff\xfe":
        raise InstanceNotFound("the link-local address is not derived from a MAC")
    return bytes([interface[0] ^ 0x02, *interface[1:3], *interface[5:]]).hex(":")
