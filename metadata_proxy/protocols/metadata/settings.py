"""The metadata service's settings, as `agents.metadata_settings` parses them from the config."""

from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.model.account import Account
from metadata_proxy.protocols.metadata.nova_client import NovaEndpoint


@dataclass(frozen=True)
class MetadataSettings:
    socket: Path
    socket_mode: int
    backlog: int
    workers: int
    requests_at_once: int
    deadline: float
    cache_seconds: float
    account: Account | None
    nova: NovaEndpoint
