"""One count for each answer to a guest, and one log line unless the guest has caused too many."""

import json
import logging
import time

from metadata_proxy.http.wsgi import HttpResponse, RequestState
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.logs.rate import LineLimit
from metadata_proxy.protocols.metadata import proxy_headers

# Operators use this name in default_log_levels, so it does not follow the module's.
LOG = logging.getLogger("metadata_proxy.metadata.access")

# A boot takes under a hundred requests, even if it crawls the EC2 tree.
LINES_PER_GUEST, LINES_PER_GUEST_SECOND = 300, 2
# For requests whose port is not known, because a guest may be able to invent addresses.
LINES_PER_GROUP, LINES_PER_GROUP_SECOND = 1000, 10

_MAX_TARGET = 1024
_MAX_FIELD = 64


def line(request_state: RequestState, answer: HttpResponse, seconds: float) -> str:
    """Text from the guest is quoted as JSON, so it can pass for no other field."""
    fields = {
        "status": str(answer.status),
        "bytes": str(len(answer.body)),
        "time": f"{seconds:.3f}",
    }
    if not (request := request_state.request):
        if request_state.queue_key.client:
            fields["client"] = _word(request_state.queue_key.client)
        fields["why"] = json.dumps(answer.body.decode().strip())
        return " ".join(['- "-"', *map("=".join, fields.items())])
    fields["network" if proxy_headers.NETWORK in request.headers else "router"] = _word(
        request_state.queue_key.group
    )
    address = _word(proxy_headers.last_forwarded(request.headers))
    asked = json.dumps(f"{request.method} {request.target}"[:_MAX_TARGET])
    return " ".join([address, asked, *map("=".join, (fields | request_state.notes).items())])


def _word(text: str) -> str:
    return json.dumps(text[:_MAX_FIELD])[1:-1].replace(" ", "\\u0020") or "-"


class AccessLog:
    """`keys_are_ports` says that a lane's client is a port, which no guest can invent."""

    def __init__(self, *, keys_are_ports: bool) -> None:
        self._keys_are_ports = keys_are_ports
        self._guests = LineLimit(LINES_PER_GUEST, LINES_PER_GUEST_SECOND)
        self._groups = LineLimit(LINES_PER_GROUP, LINES_PER_GROUP_SECOND)

    def record(self, request_state: RequestState, answer: HttpResponse) -> None:
        status, now = str(answer.status), time.monotonic()
        metrics.REQUESTS.add(status if status in metrics.REQUESTS.columns else "other")
        if (
            not LOG.isEnabledFor(logging.INFO)
            or (skipped := self._admit(request_state, now)) is None
        ):
            return
        text = line(request_state, answer, now - request_state.arrived)
        if skipped:
            text += f" suppressed={skipped}"
        # LOG.info would walk the stack for a caller that is always this.
        made = logging.LogRecord(LOG.name, logging.INFO, __file__, 0, text, None, None, "record")
        made.request_id = request_state.id
        LOG.handle(made)

    def _admit(self, request_state: RequestState, now: float) -> int | None:
        queue_key = request_state.queue_key
        if port_id := queue_key.client if self._keys_are_ports else request_state.port_id:
            return self._guests.admit(port_id, now)
        if (of_guest := self._guests.admit(queue_key, now)) is None:
            return None
        of_group = self._groups.admit(queue_key.group, now)
        return None if of_group is None else of_guest + of_group
