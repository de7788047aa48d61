"""Whether Neutron can answer guests' lookups, beyond answering a ping."""

from metadata_proxy.agents.metadata.port_lookup import PortLookup
from metadata_proxy.model.identity import Identity, MetadataClient
from metadata_proxy.monitoring.health.status import PROBE_SECONDS
from metadata_proxy.protocols.metadata.app import Identify
from metadata_proxy.protocols.metadata.deep_check import DeepCheck
from metadata_proxy.protocols.metadata.request_samples import RequestSamples
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamProbe
from metadata_proxy.sources.neutron import ports
from metadata_proxy.sources.neutron.client import RpcClient


class NeutronReadiness:
    """A failed lookup tells no project, so each network or router counts as a tenant."""

    def __init__(self, client: RpcClient, port_lookup: PortLookup) -> None:
        self._port_lookup = port_lookup
        self._witnesses = RequestSamples[MetadataClient]("neutron")
        self._probe = UpstreamProbe(
            [client.broker, client.server], lambda: ports.look_up_nobody(client, PROBE_SECONDS)
        )
        self._deep = DeepCheck(
            lambda: self._witnesses.confirm(self._ask_again), lambda: self._witnesses.served_at
        )

    def watching(self, identify: Identify) -> Identify:
        def watched(metadata_client: MetadataClient, request_id: str, deadline: float) -> Identity:
            try:
                identity = identify(metadata_client, request_id, deadline)
            except Unavailable:
                self._witnesses.failed(metadata_client.via_id, metadata_client)
                self._deep.suspect()
                raise
            self._witnesses.served(metadata_client.via_id, metadata_client)
            return identity

        return watched

    def suspects(self) -> bool:
        return self._probe.suspects() or self._deep.suspects()

    def problems(self) -> dict[str, str]:
        if found := self._probe.problems():
            self._deep.restart()
            return found
        return self._deep.problems()

    def _ask_again(self, metadata_client: MetadataClient) -> bool:
        try:
            return self._port_lookup.finds(metadata_client, PROBE_SECONDS)
        except Unavailable as error:
            reason = f"guests' lookups fail on several networks: {error.reason}"
            raise Unavailable(error.peer, reason) from None
