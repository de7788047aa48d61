"""The guest behind a port, as every protocol sees it."""

from dataclasses import dataclass

from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port


@dataclass(frozen=True, eq=False)
class Guest:
    """A port that is being served, together with its network."""

    port: Port
    network: Network
