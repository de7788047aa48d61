"""The Nova part of /readyz: whether Nova can serve this node's guests, beyond answering a ping.

The deep check costs Nova work and log lines, so it runs at startup and after guests' requests have
failed, and otherwise rarely.
"""

import dataclasses
import logging
import re
import time

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.health.status import PROBE_SECONDS
from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.protocols.metadata.deep_check import DeepCheck
from metadata_proxy.protocols.metadata.nova_client import TEMPORARY, NovaClient, NovaRequest
from metadata_proxy.protocols.metadata.request_samples import RequestSamples
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamProbe

LOG = logging.getLogger(__name__)

# How often the secret is checked on a node where no guest is served.
_IDLE_SECONDS = 600
_SAMPLE_TARGET = "/openstack/latest/meta_data.json"
# Every instance has these documents, so a 404 for one triggers the deep check.
_ALWAYS_PRESENT = re.compile(r"/(openstack|meta_data\.json|meta-data|instance-id)/?$")


class NovaReadiness:
    def __init__(self, nova: NovaClient) -> None:
        self._nova = nova
        self._samples = RequestSamples[NovaRequest]("nova")
        self._probe = UpstreamProbe([nova.peer], self._ping)
        self._deep = DeepCheck(self._check, lambda: self._samples.served_at)
        self._deep.required = True

    def record(self, request: NovaRequest, status: int | None) -> None:
        """Record Nova's status for a guest's request; None if Nova failed until the deadline."""
        if request.body:
            request = dataclasses.replace(request, body=b"")
        if status == 200:
            self._samples.served(request.project_id, request)
        elif status is None:
            self._samples.failed(request.project_id, request)
            self._deep.suspect()
        elif status != 404 or _ALWAYS_PRESENT.search(request.target):
            self._deep.suspect()

    def has_seen_failure(self) -> bool:
        return self._probe.has_seen_failure() or self._deep.has_seen_failure()

    def problems(self) -> dict[str, str]:
        if found := self._probe.problems():
            self._deep.restart()  # Nova may come back with another config.
            return found
        last_success = max(metrics.SECRET_ACCEPTED.read(), metrics.GUEST_SERVED.read("nova"))
        self._deep.required |= time.monotonic() - last_success > _IDLE_SECONDS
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
            # Nova may just be slow, or fail only for the made-up instance, which is in no cell.
            if self._samples.has_recent_success(self._ask_again):
                return
            raise
        metrics.SECRET_ACCEPTED.set(time.monotonic())
        self._samples.confirm(self._ask_again)

    def _ask_again(self, request: NovaRequest) -> bool:
        again = dataclasses.replace(request, target=_SAMPLE_TARGET)
        status = self._nova.ask_once(again, PROBE_SECONDS).status
        if status in TEMPORARY or status in (401, 403):
            reason = (
                f"Nova gives status {status} for the instances of several projects; see its log"
            )
            raise Unavailable("nova", reason)
        return status == 200
