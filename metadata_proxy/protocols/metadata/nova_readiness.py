"""Whether Nova and Neutron can serve this node's guests, beyond answering a ping.

The deeper checks cost the peer work and lines in its log. So they run when guests have failed, and
otherwise hardly ever.
"""

import dataclasses
import logging
import re
import threading
import time
from collections.abc import Callable

from metadata_proxy.agents.metadata.port_lookup import Identifier, Identity
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health.status import PROBE_SECONDS
from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.protocols.metadata.app import Identify
from metadata_proxy.protocols.metadata.nova import TEMPORARY, Nova, Question
from metadata_proxy.protocols.metadata.proxy_headers import Asker
from metadata_proxy.protocols.metadata.request_samples import Witnesses
from metadata_proxy.runtime.upstream_health import Probe, Unavailable
from metadata_proxy.sources.neutron import ports
from metadata_proxy.sources.neutron.client import Client

LOG = logging.getLogger(__name__)

# The gap between checks doubles while their result stays the same.
_FIRST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 2, 16
# How often the secret is checked on a node where no guest is served.
_IDLE_SECONDS = 600
_WITNESS_TARGET = "/openstack/latest/meta_data.json"
# Every instance has these, so a 404 for one is worth a look.
_ALWAYS_THERE = re.compile(r"/(openstack|meta_data\.json|meta-data|instance-id)/?$")


class _DeepCheck:
    """Runs `check`, which raises Unavailable, when there is a reason to and it is not too soon."""

    def __init__(self, check: Callable[[], None], served_at: Callable[[], float]) -> None:
        self._check, self._served_at = check, served_at
        self._lock = threading.Lock()
        self._fault: Unavailable | None = None
        self._gap: float = _FIRST_GAP_SECONDS
        self._began = self._ended = self._suspected_at = float("-inf")
        self.required = False  # Whether it must run even if guests are served.

    def suspect(self) -> None:
        self._suspected_at = time.monotonic()

    def suspects(self) -> bool:
        return bool(self._fault) or self._suspected_at > max(self._began, self._served_at())

    def restart(self) -> None:
        """After an outage, when what was found before it no longer counts."""
        with self._lock:
            self._fault, self._ended, self.required = None, float("-inf"), True

    def problems(self) -> dict[str, str]:
        with self._lock:
            waited = time.monotonic() - self._ended
            if (self.required or self.suspects()) and (waited > self._gap or self._is_disproved()):
                self._run(after_a_rest=waited > 2 * _LONGEST_GAP_SECONDS)
            return {self._fault.peer: self._fault.reason} if self._fault else {}

    def _is_disproved(self) -> bool:
        """A server that checks no signature may well answer guests, so that proves nothing."""
        fault = self._fault
        if isinstance(fault, nova_check.Misconfigured) and fault.cause != "wrong secret":
            return False
        is_rested = time.monotonic() - self._ended > _FIRST_GAP_SECONDS
        return bool(fault) and is_rested and self._served_at() > self._ended

    def _run(self, *, after_a_rest: bool) -> None:
        self._began, before = time.monotonic(), self._fault
        try:
            self._check()
            self._fault = None
        except Unavailable as error:
            self._fault = error
        self._ended, self.required = time.monotonic(), False
        changed = bool(before) != bool(self._fault)
        longer = min(2 * self._gap, _LONGEST_GAP_SECONDS)
        self._gap = _FIRST_GAP_SECONDS if changed or after_a_rest else longer
        if self._fault and changed:
            LOG.error("Guests cannot be served: %s", self._fault)
        elif before and changed:
            LOG.info("Guests can be served by %s again", before.peer)


class NovaReadiness:
    def __init__(self, nova: Nova) -> None:
        self._nova = nova
        self._witnesses = Witnesses[Question]("nova")
        self._probe = Probe([nova.peer], self._ping)
        self._deep = _DeepCheck(self._check, lambda: self._witnesses.served_at)
        self._deep.required = True

    def saw(self, question: Question, status: int | None) -> None:
        """Note Nova's status for a guest, or None if it failed for the whole of the deadline."""
        if question.body:
            question = dataclasses.replace(question, body=b"")
        if status == 200:
            self._witnesses.served(question.project_id, question)
        elif status is None:
            self._witnesses.failed(question.project_id, question)
            self._deep.suspect()
        elif status != 404 or _ALWAYS_THERE.search(question.target):
            self._deep.suspect()

    def suspects(self) -> bool:
        return self._probe.suspects() or self._deep.suspects()

    def problems(self) -> dict[str, str]:
        if found := self._probe.problems():
            self._deep.restart()  # Nova may come back with another config.
            return found
        proven_at = max(metrics.SECRET_ACCEPTED.read(), metrics.GUEST_SERVED.read("nova"))
        self._deep.required |= time.monotonic() - proven_at > _IDLE_SECONDS
        return self._deep.problems()

    def _ping(self) -> None:
        nova_check.check_api(self._nova, PROBE_SECONDS)

    def _check(self) -> None:
        self._ping()
        try:
            nova_check.check_secret(self._nova, PROBE_SECONDS)
        except nova_check.Misconfigured:
            raise
        except Unavailable:
            # Nova may be slower than a probe waits, or fail only on an instance that is in no cell.
            if self._witnesses.vouch(self._ask_again):
                return
            raise
        metrics.SECRET_ACCEPTED.set(time.monotonic())
        self._witnesses.confirm(self._ask_again)

    def _ask_again(self, question: Question) -> bool:
        again = dataclasses.replace(question, target=_WITNESS_TARGET)
        status = self._nova.ask_once(again, PROBE_SECONDS).status
        if status in TEMPORARY or status in (401, 403):
            reason = (
                f"Nova gives status {status} for the instances of several projects; see its log"
            )
            raise Unavailable("nova", reason)
        return status == 200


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
