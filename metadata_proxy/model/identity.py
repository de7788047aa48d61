"""Who sent a metadata request, and which instance that is."""

import re
from dataclasses import dataclass
from typing import Literal


class InstanceNotFound(Exception):
    """No single instance matches. The message says why, for the operator only."""


@dataclass(frozen=True)
class MetadataClient:
    """`ip_or_mac` is what the guest's port must have: an address or, for link-local IPv6, a MAC."""

    via: Literal["network", "router"]
    via_id: str
    address: str
    ip_or_mac: str
    by_mac: bool
    only_reads: bool = False


# Tenants write device_id, and it goes into a header.
_SAFE_ID = re.compile(r"[\x21-\x7e]{1,255}")


@dataclass(frozen=True)
class Identity:
    """`depends_on` holds the ids of the objects whose change could make it untrue."""

    instance_id: str
    project_id: str
    port_id: str
    network_id: str
    lookup_id: str
    subnet_id: str = ""
    depends_on: tuple[str, ...] = ()


def check_ids(port_id: str, instance_id: str, project_id: str) -> None:
    if not (_SAFE_ID.fullmatch(instance_id) and _SAFE_ID.fullmatch(project_id)):
        raise InstanceNotFound(f"the device_id or project_id of port {port_id} is not an id")
