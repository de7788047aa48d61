"""Write the access log line of each response to a guest, rate-limited per guest."""

import json
import logging
import time

from metadata_proxy.http.wsgi import HttpResponse, RequestState
from metadata_proxy.monitoring.logs.line_limit import LineLimit
from metadata_proxy.protocols.metadata import haproxy_headers

# Operators use this name in default_log_levels, so it does not follow the module's.
LOG = logging.getLogger("metadata_proxy.metadata.access")

# A boot takes under a hundred requests, even if it crawls the EC2 tree.
LINES_PER_GUEST, LINES_PER_GUEST_SECOND = 300, 2
# The limit per network or router for requests with no known port, whose addresses may be forged.
LINES_PER_GROUP, LINES_PER_GROUP_SECOND = 1000, 10

_MAX_TARGET = 1024
_MAX_FIELD = 64


def line(state: RequestState, answer: HttpResponse, seconds: float) -> str:
    """Format a log line. Text from the guest is quoted as JSON, so it cannot forge a field."""
    fields = {
        "status": str(answer.status),
        "bytes": str(len(answer.body)),
        "time": f"{seconds:.3f}",
    }
    if not (request := state.request):
        if state.queue_key.client:
            fields["client"] = _word(state.queue_key.client)
        fields["why"] = json.dumps(answer.body.decode().strip())
        return " ".join(['- "-"', *map("=".join, fields.items())])
    fields["network" if haproxy_headers.NETWORK in request.headers else "router"] = _word(
        state.queue_key.group
    )
    address = _word(haproxy_headers.last_forwarded(request.headers))
    asked = json.dumps(f"{request.method} {request.target}"[:_MAX_TARGET])
    return " ".join([address, asked, *map("=".join, (fields | state.notes).items())])


def _word(text: str) -> str:
    return json.dumps(text[:_MAX_FIELD])[1:-1].replace(" ", "\\u0020") or "-"


class AccessLog:
    """The access log. `keys_are_ports` says that QueueKey.client is a port ID, not an address."""

    def __init__(self, *, keys_are_ports: bool) -> None:
        self._keys_are_ports = keys_are_ports
        self._guests = LineLimit(LINES_PER_GUEST, LINES_PER_GUEST_SECOND)
        self._groups = LineLimit(LINES_PER_GROUP, LINES_PER_GROUP_SECOND)

    def record(self, state: RequestState, answer: HttpResponse) -> None:
        now = time.monotonic()
        if not LOG.isEnabledFor(logging.INFO) or (skipped := self._admit(state, now)) is None:
            return
        text = line(state, answer, now - state.arrived)
        if skipped:
            text += f" suppressed={skipped}"
        # LOG.info would waste time walking the stack to find its caller.
        log_record = logging.LogRecord(
            LOG.name, logging.INFO, __file__, 0, text, None, None, "record"
        )
        log_record.request_id = state.id
        LOG.handle(log_record)

    def _admit(self, state: RequestState, now: float) -> int | None:
        queue_key = state.queue_key
        identified = state.identity and state.identity.port_id
        if port_id := queue_key.client if self._keys_are_ports else identified:
            return self._guests.admit(port_id, now)
        if (of_guest := self._guests.admit(queue_key, now)) is None:
            return None
        of_group = self._groups.admit(queue_key.group, now)
        return None if of_group is None else of_guest + of_group
