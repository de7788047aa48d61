"""One host's endpoints and its region's subnets, as etcd held them at one revision."""

from dataclasses import dataclass, replace

from metadata_proxy.sources.calico.client import KeyValue, Server, Session
from metadata_proxy.sources.calico.keys import Keys


@dataclass(frozen=True)
class Snapshot:
    server: Server
    cluster_id: str
    revision: int
    endpoints: list[KeyValue]
    subnets: list[KeyValue]

    @classmethod
    def read(cls, keys: Keys, session: Session, *, keys_only: bool = False) -> "Snapshot":
        endpoints = [*session.scan(keys.endpoints, keys_only=keys_only)]
        subnets = [*session.scan(keys.subnets, keys_only=keys_only)]
        return cls(session.server, session.cluster_id, session.revision, endpoints, subnets)

    def revisions(self) -> dict[str, int]:
        return {each.key: each.revision for each in (*self.endpoints, *self.subnets)}

    def without_entries(self) -> "Snapshot":
        return replace(self, endpoints=[], subnets=[])

    def continues(self, earlier: "Snapshot") -> bool:
        """Whether a watch that was open at the earlier snapshot can still be trusted.

        It cannot after a fail-over, or if etcd has been restored or replaced.
        """
        is_same = (self.server, self.cluster_id) == (earlier.server, earlier.cluster_id)
        return is_same and self.revision >= earlier.revision
