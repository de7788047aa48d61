"""The guest behind a port, as every protocol sees it."""

from dataclasses import dataclass, field

from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port


@dataclass(frozen=True, eq=False)
class Guest:
    """A port that is being served, together with its network.

    `is_withheld` says that the guest may be another instance than the one that the port names.
    """

    port: Port
    network: Network
    is_withheld: bool = field(default=False, kw_only=True)
