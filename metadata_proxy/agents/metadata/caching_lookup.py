"""The lookup for `identity_cache_seconds`. Neutron's fanout notifications evict its entries."""

import contextlib
import math
import time
from concurrent.futures import Future

from metadata_proxy.agents.metadata.identity_cache import IdentityCache, touched_by
from metadata_proxy.model.identity import Identity, MetadataClient
from metadata_proxy.model.instance_lookup import InstanceLookup
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import futures
from metadata_proxy.runtime.futures import Steps, result_of
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.fanout import TOPIC_CHECK_SECONDS, FanoutListener
from metadata_proxy.sources.neutron.parsing import FanoutEvent

_CALL_SECONDS = 10
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 5


class CachingLookup:
    """Implements InstanceLookup in front of another lookup. Only GET and HEAD use the cache."""

    def __init__(self, rpc: RpcClient, lookup: InstanceLookup, lifetime: float) -> None:
        self._lookup = lookup
        self._cache: IdentityCache[Identity] = IdentityCache(lifetime)
        self.fanouts = FanoutListener(rpc, self._on_event)
        self._sample: Identity | None = None

    def identify_now(self, client: MetadataClient, only_reads: bool) -> Identity | None:
        key = client.via, client.via_id, client.ip_or_mac
        if cached := self._cache.get(key, time.monotonic()) if only_reads else None:
            metrics.CACHE_HITS.add()
        return cached

    def identify(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Future[Identity]:
        return futures.run(self._identify(client, request_id, deadline))

    def _identify(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Steps[Identity]:
        key, began = (client.via, client.via_id, client.ip_or_mac), time.monotonic()
        identity = yield from result_of(self._lookup.identify(client, request_id, deadline))
        self._sample = identity
        depends_on = client.via_id, client.ip_or_mac, *identity.depends_on
        self._cache.put(key, identity, began, depends_on)
        return identity

    def _on_event(self, event: FanoutEvent) -> None:
        self._cache.changed(touched_by(event), time.monotonic())

    def listen(self) -> None:
        """Keep listening to the fanouts. Finding their topics takes the ids of a first guest."""
        due = -math.inf
        while True:
            if self.fanouts.wait_for_reconnect(_POLL_SECONDS):
                self._cache.flush(time.monotonic())
            if (sample := self._sample) and time.monotonic() > due:
                self._sample, due = None, time.monotonic() + _RETRY_SECONDS
                with contextlib.suppress(Unavailable):
                    if self._subscribe(sample):
                        due = time.monotonic() + TOPIC_CHECK_SECONDS

    def _subscribe(self, sample: Identity) -> bool:
        ids = {"Port": sample.port_id, "Network": sample.network_id, "Subnet": sample.subnet_id}
        any_new = self.fanouts.subscribe(ids, _CALL_SECONDS)
        if (complete := self.fanouts.kinds() == ids.keys()) and any_new:
            self._cache.flush(time.monotonic())
        return complete
