"""Whether Neutron can answer guests' lookups, beyond answering a ping."""

from metadata_proxy.agents.metadata.port_lookup import Identifier
from metadata_proxy.model.identity import Asker, Identity
from metadata_proxy.monitoring.health.status import PROBE_SECONDS
from metadata_proxy.protocols.metadata.app import Identify
from metadata_proxy.protocols.metadata.deep_check import _DeepCheck
from metadata_proxy.protocols.metadata.request_samples import Witnesses
from metadata_proxy.runtime.upstream_health import Probe, Unavailable
from metadata_proxy.sources.neutron import ports
from metadata_proxy.sources.neutron.client import Client


class NeutronReadiness:
    """A failed lookup tells no project, so each network or router counts as a tenant."""

    def __init__(self, client: Client, identifier: Identifier) -> None:
        self._identifier = identifier
        self._witnesses = Witnesses[Asker]("neutron")
        self._probe = Probe(
            [client.broker, client.server], lambda: ports.look_up_nobody(client, PROBE_SECONDS)
        )
        self._deep = _DeepCheck(
            lambda: self._witnesses.confirm(self._ask_again), lambda: self._witnesses.served_at
        )

    def watching(self, identify: Identify) -> Identify:
        def watched(asker: Asker, request_id: str, deadline: float) -> Identity:
            try:
                identity = identify(asker, request_id, deadline)
            except Unavailable:
                self._witnesses.failed(asker.via_id, asker)
                self._deep.suspect()
                raise
            self._witnesses.served(asker.via_id, asker)
            return identity

        return watched

    def suspects(self) -> bool:
        return self._probe.suspects() or self._deep.suspects()

    def problems(self) -> dict[str, str]:
        if found := self._probe.problems():
            self._deep.restart()
            return found
        return self._deep.problems()

    def _ask_again(self, asker: Asker) -> bool:
        try:
            return self._identifier.finds(asker, PROBE_SECONDS)
        except Unavailable as error:
            reason = f"guests' lookups fail on several networks: {error.reason}"
            raise Unavailable(error.peer, reason) from None
