"""Check that Neutron answers guests' lookups, and not only a ping."""

from concurrent.futures import Future

from metadata_proxy.agents.metadata.port_lookup import PortLookup
from metadata_proxy.model.identity import Identity, MetadataClient
from metadata_proxy.model.instance_lookup import InstanceLookup
from metadata_proxy.monitoring.health.status import PROBE_SECONDS
from metadata_proxy.protocols.metadata.deep_check import DeepCheck
from metadata_proxy.protocols.metadata.request_samples import RequestSamples
from metadata_proxy.runtime import futures
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamProbe
from metadata_proxy.sources.neutron import port_finder
from metadata_proxy.sources.neutron.client import RpcClient


class NeutronReadiness:
    """Implements InstanceLookup around `lookup`, and checks Neutron when guests' lookups fail.

    A failed lookup does not show the guest's project, so each network or router counts as one.
    """

    def __init__(self, client: RpcClient, lookup: InstanceLookup, port_lookup: PortLookup) -> None:
        self._lookup, self._port_lookup = lookup, port_lookup
        self._samples = RequestSamples[MetadataClient]("neutron")
        self._probe = UpstreamProbe(
            [client.broker, client.server],
            lambda: port_finder.ping_with_lookup(client, PROBE_SECONDS),
        )
        self._deep = DeepCheck(
            lambda: self._samples.confirm(self._ask_again), lambda: self._samples.served_at
        )

    def identify_now(self, client: MetadataClient, only_reads: bool) -> Identity | None:
        return self._lookup.identify_now(client, only_reads)

    def identify(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Future[Identity]:
        return futures.run(
            self._record(client, self._lookup.identify(client, request_id, deadline))
        )

    def _record(self, client: MetadataClient, lookup: Future[Identity]) -> futures.Steps[Identity]:
        try:
            identity = yield from futures.result_of(lookup)
        except Unavailable:
            self._samples.failed(client.via_id, client)
            self._deep.suspect()
            raise
        self._samples.served(client.via_id, client)
        return identity

    def has_seen_failure(self) -> bool:
        return self._probe.has_seen_failure() or self._deep.has_seen_failure()

    def problems(self) -> dict[str, str]:
        if found := self._probe.problems():
            self._deep.restart()
            return found
        return self._deep.problems()

    def _ask_again(self, client: MetadataClient) -> bool:
        try:
            return self._port_lookup.finds_port(client, PROBE_SECONDS)
        except Unavailable as error:
            reason = f"guests' lookups fail on several networks: {error.reason}"
            raise Unavailable(error.peer, reason) from None
