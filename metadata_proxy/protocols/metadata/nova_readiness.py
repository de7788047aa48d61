"""Whether Nova and Neutron can serve this node's guests, beyond answering a ping.

The deeper checks cost the peer work and lines in its log. So they run when guests have failed, and
otherwise hardly ever.
"""

import dataclasses
import logging
import re
import time

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health.status import PROBE_SECONDS
from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.protocols.metadata.deep_check import DeepCheck
from metadata_proxy.protocols.metadata.nova import TEMPORARY, NovaClient, NovaRequest
from metadata_proxy.protocols.metadata.request_samples import RequestSamples
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamProbe

LOG = logging.getLogger(__name__)

# How often the secret is checked on a node where no guest is served.
_IDLE_SECONDS = 600
_WITNESS_TARGET = "/openstack/latest/meta_data.json"
# Every instance has these, so a 404 for one is worth a look.
_ALWAYS_THERE = re.compile(r"/(openstack|meta_data\.json|meta-data|instance-id)/?$")


class NovaReadiness:
    def __init__(self, nova: NovaClient) -> None:
        self._nova = nova
        self._witnesses = RequestSamples[NovaRequest]("nova")
        self._probe = UpstreamProbe([nova.peer], self._ping)
        self._deep = DeepCheck(self._check, lambda: self._witnesses.served_at)
        self._deep.required = True

    def saw(self, question: NovaRequest, status: int | None) -> None:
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
        except nova_check.NovaMisconfigured:
            raise
        except Unavailable:
            # Nova may be slower than a probe waits, or fail only on an instance that is in no cell.
            if self._witnesses.vouch(self._ask_again):
                return
            raise
        metrics.SECRET_ACCEPTED.set(time.monotonic())
        self._witnesses.confirm(self._ask_again)

    def _ask_again(self, question: NovaRequest) -> bool:
        again = dataclasses.replace(question, target=_WITNESS_TARGET)
        status = self._nova.ask_once(again, PROBE_SECONDS).status
        if status in TEMPORARY or status in (401, 403):
            reason = (
                f"Nova gives status {status} for the instances of several projects; see its log"
            )
            raise Unavailable("nova", reason)
        return status == 200
