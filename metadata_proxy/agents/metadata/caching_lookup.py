"""`identity_cache_seconds`: put a Cache before the lookups, and evict on Neutron's pushes."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

from metadata_proxy.agents.metadata.identity_cache import Cache, touched_by
from metadata_proxy.agents.metadata.port_lookup import Identifier
from metadata_proxy.model.identity import Asker, Identity
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import Client
from metadata_proxy.sources.neutron.fanout import ASK_AGAIN_SECONDS, Pushes

_CALL_SECONDS = 10
_LOOK_SECONDS = 0.2
_RETRY_SECONDS = 5


class Remembering:
    def __init__(self, client: Client, identifier: Identifier, lifetime: float, name: str) -> None:
        self._identifier = identifier
        self._cache: Cache[Identity] = Cache(lifetime)
        self.pushes = Pushes(client, name, self._heard)
        self._example: Identity | None = None

    def identify(self, asker: Asker, request_id: str, deadline: float) -> Identity:
        key, began = (asker.via, asker.via_id, asker.mark), time.monotonic()
        if asker.only_reads and (identity := self._cache.get(key, began)):
            metrics.CACHE_HITS.add()
            return identity
        identity = self._example = self._identifier.identify(asker, request_id, deadline)
        self._cache.put(key, identity, began, (asker.via_id, asker.mark, *identity.rests_on))
        return identity

    def _heard(self, kind: str, data: Mapping[str, Any]) -> None:
        self._cache.changed(touched_by(kind, data), time.monotonic())

    def listen(self) -> None:
        """The topics can be learnt only from real objects, so this waits for a first guest."""
        due = -math.inf
        while True:
            if self.pushes.wait_for_reconnect(_LOOK_SECONDS):
                self._cache.flush(time.monotonic())
            if (example := self._example) and time.monotonic() > due:
                self._example, due = None, time.monotonic() + _RETRY_SECONDS
                with contextlib.suppress(Unavailable):
                    if self._follow(example):
                        due = time.monotonic() + ASK_AGAIN_SECONDS

    def _follow(self, example: Identity) -> bool:
        ids = {"Port": example.port_id, "Network": example.network_id, "Subnet": example.subnet_id}
        any_new = self.pushes.follow(ids, _CALL_SECONDS)
        if (complete := self.pushes.kinds() == ids.keys()) and any_new:
            self._cache.flush(time.monotonic())
        return complete
