"""Parse and validate the OVN service's options."""

from dataclasses import dataclass

from oslo_config import cfg

from metadata_proxy.agents import metadata_settings
from metadata_proxy.protocols.metadata.settings import MetadataSettings
from metadata_proxy.sources.ovn import endpoints
from metadata_proxy.sources.ovn.endpoints import Endpoint


@dataclass(frozen=True)
class OvnSettings:
    local_switch: Endpoint
    southbound: Endpoint
    metadata: MetadataSettings


def parse(conf: cfg.ConfigOpts) -> OvnSettings:
    return OvnSettings(
        endpoints.local_switch(conf),
        endpoints.southbound(conf),
        metadata_settings.parse(conf, has_haproxy=False),
    )
