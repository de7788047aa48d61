"""The names of Calico's keys in etcd. No I/O."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.ids import is_id

_REGION = re.compile(r"[a-z0-9]([-a-z0-9]{0,44}[a-z0-9])?")
# Each dash in the host, the instance and the port is doubled.
_ENDPOINT_NAME = re.compile(r"((?:[^-]|--)+)-openstack-(.*)-([-0-9a-f]{40})", re.DOTALL)


class EndpointName(NamedTuple):
    host: str
    instance_id: str
    port_id: str


@dataclass(frozen=True)
class Keys:
    """The prefixes of the keys that one host reads."""

    host: str
    region: str = ""

    @classmethod
    def of(cls, settings: Settings) -> "Keys":
        region = settings.conf.calico.openstack_region or ""
        if region and not _REGION.fullmatch(region):
            raise ConfigError(
                f"openstack_region {region} must be at most 46 lower-case letters, digits and "
                "dashes, with no dash at either end"
            )
        return cls(settings.host, region)

    @property
    def all_endpoints(self) -> str:
        namespace = f"openstack-region-{self.region}" if self.region else "openstack"
        return f"/calico/resources/v3/projectcalico.org/workloadendpoints/{namespace}/"

    @property
    def endpoints(self) -> str:
        return f"{self.all_endpoints}{self.host.replace('-', '--')}-openstack-"

    @property
    def subnets(self) -> str:
        return f"/calico/dhcp/v2/{f'region-{self.region}' if self.region else 'no-region'}/subnet/"

    def endpoint_name(self, key: str) -> EndpointName | None:
        """Read an endpoint's key, which tells whose it is even if its value cannot be read."""
        if not (found := _ENDPOINT_NAME.fullmatch(key.removeprefix(self.all_endpoints))):
            return None
        name = EndpointName(*(part.replace("--", "-") for part in found.groups()))
        return name if is_id(name.port_id) else None
