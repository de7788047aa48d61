"""`identity_cache_seconds`: put a Cache before the lookups, and evict on Neutron's pushes."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

from metadata_proxy.agents.metadata.identity_cache import IdentityCache, touched_by
from metadata_proxy.agents.metadata.port_lookup import PortLookup
from metadata_proxy.model.identity import Identity, MetadataClient
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.fanout import ASK_AGAIN_SECONDS, FanoutListener

_CALL_SECONDS = 10
_LOOK_SECONDS = 0.2
_RETRY_SECONDS = 5


class CachingLookup:
    def __init__(
        self, client: RpcClient, port_lookup: PortLookup, lifetime: float, name: str
    ) -> None:
        self._port_lookup = port_lookup
        self._cache: IdentityCache[Identity] = IdentityCache(lifetime)
        self.fanout_listener = FanoutListener(client, name, self._on_event)
        self._example: Identity | None = None

    def identify(
        self, metadata_client: MetadataClient, request_id: str, deadline: float
    ) -> Identity:
        key, began = (
            (metadata_client.via, metadata_client.via_id, metadata_client.ip_or_mac),
            time.monotonic(),
        )
        if metadata_client.only_reads and (identity := self._cache.get(key, began)):
            metrics.CACHE_HITS.add()
            return identity
        identity = self._example = self._port_lookup.identify(metadata_client, request_id, deadline)
        self._cache.put(
            key,
            identity,
            began,
            (metadata_client.via_id, metadata_client.ip_or_mac, *identity.depends_on),
        )
        return identity

    def _on_event(self, kind: str, data: Mapping[str, Any]) -> None:
        self._cache.changed(touched_by(kind, data), time.monotonic())

    def listen(self) -> None:
        """The topics can be learnt only from real objects, so this waits for a first guest."""
        due = -math.inf
        while True:
            if self.fanout_listener.wait_for_reconnect(_LOOK_SECONDS):
                self._cache.flush(time.monotonic())
            if (example := self._example) and time.monotonic() > due:
                self._example, due = None, time.monotonic() + _RETRY_SECONDS
                with contextlib.suppress(Unavailable):
                    if self._follow(example):
                        due = time.monotonic() + ASK_AGAIN_SECONDS

    def _follow(self, example: Identity) -> bool:
        ids = {"Port": example.port_id, "Network": example.network_id, "Subnet": example.subnet_id}
        any_new = self.fanout_listener.follow(ids, _CALL_SECONDS)
        if (complete := self.fanout_listener.kinds() == ids.keys()) and any_new:
            self._cache.flush(time.monotonic())
        return complete
