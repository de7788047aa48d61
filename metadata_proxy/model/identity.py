"""Who sent a metadata request, and which instance that is."""

import re
from dataclasses import dataclass
from typing import Literal

# Tenants can set device_id to any text, and it goes into a header of the request to Nova.
_SAFE_ID = re.compile(r"[\x21-\x7e]{1,255}")


class InstanceNotFound(Exception):
    """No single instance matches. The message says why, for the operator only."""


@dataclass(frozen=True)
class MetadataClient:
    """Where a metadata request came from: an address, on a network or behind a router.

    `ip_or_mac` is what the guest's port must have. It is a MAC if the address is link-local IPv6.
    """

    via: Literal["network", "router"]
    via_id: str
    address: str
    ip_or_mac: str
    by_mac: bool


@dataclass(frozen=True)
class Identity:
    """The instance that a request is answered as.

    `depends_on` holds the ids of the Neutron objects whose change could make this identity wrong.
    `address` is the port's first address, whichever the request came from.
    """

    instance_id: str
    project_id: str
    port_id: str
    network_id: str
    lookup_id: str
    subnet_id: str = ""
    depends_on: tuple[str, ...] = ()
    address: str = ""


def check_ids(port_id: str, instance_id: str, project_id: str) -> None:
    if not (_SAFE_ID.fullmatch(instance_id) and _SAFE_ID.fullmatch(project_id)):
        raise InstanceNotFound(f"the device_id or project_id of port {port_id} is not an id")
