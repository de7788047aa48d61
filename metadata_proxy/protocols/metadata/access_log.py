"""Write the access log line of each response to a guest, rate-limited per guest."""

import asyncio
import functools
import logging
import time
from json.encoder import encode_basestring_ascii as _quote

from metadata_proxy.http.wsgi import HttpResponse, RequestState
from metadata_proxy.monitoring.logs import many_lines
from metadata_proxy.monitoring.logs.line_limit import LineLimit
from metadata_proxy.protocols.metadata import haproxy_headers

# Operators use this name in default_log_levels, so it does not follow the module's.
LOG = logging.getLogger("metadata_proxy.metadata.access")

# A boot takes under a hundred requests, even if it crawls the EC2 tree.
LINES_PER_GUEST, LINES_PER_GUEST_SECOND = 300, 2
# The limit per network or router for requests with no known port, whose addresses may be forged.
LINES_PER_GROUP, LINES_PER_GROUP_SECOND = 1000, 10

# Lines wait this long, so that those of a busy worker reach the log writer together.
BATCH_SECONDS = 0.01

_MAX_TARGET = 1024
_MAX_FIELD = 64


def line(state: RequestState, answer: HttpResponse, seconds: float) -> str:
    """Format a log line. Text from the guest is quoted as JSON, so it cannot forge a field."""
    fields = f"status={answer.status} bytes={len(answer.body)} time={seconds:.3f}"
    if not (request := state.request):
        if state.queue_key.client:
            fields += f" client={_word(state.queue_key.client[:_MAX_FIELD])}"
        assert isinstance(answer.body, bytes)
        return f'- "-" {fields} why={_quote(answer.body.decode().strip())}'
    via = "network" if haproxy_headers.NETWORK in request.headers else "router"
    address = _word(haproxy_headers.last_forwarded(request.headers)[:_MAX_FIELD])
    asked = _quote(f"{request.method} {request.target}"[:_MAX_TARGET])
    notes = map("=".join, state.notes.items())
    return " ".join(
        [address, asked, fields, f"{via}={_word(state.queue_key.group[:_MAX_FIELD])}", *notes]
    )


@functools.lru_cache(1024)
def _word(text: str) -> str:
    return _quote(text)[1:-1].replace(" ", "\\u0020") or "-"


class AccessLog:
    """The access log. `keys_are_ports` says that QueueKey.client is a port ID, not an address.

    Only the event loop may use it.
    """

    def __init__(self, *, keys_are_ports: bool) -> None:
        self._keys_are_ports = keys_are_ports
        self._guests = LineLimit(LINES_PER_GUEST, LINES_PER_GUEST_SECOND)
        self._groups = LineLimit(LINES_PER_GROUP, LINES_PER_GROUP_SECOND)
        self._lines: list[many_lines.Line] = []

    def record(self, state: RequestState, answer: HttpResponse) -> None:
        now = time.monotonic()
        if not LOG.isEnabledFor(logging.INFO) or (skipped := self._admit(state, now)) is None:
            return
        text = line(state, answer, now - state.arrived)
        if skipped:
            text += f" suppressed={skipped}"
        if not self._lines:
            asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
        self._lines.append((state.id, text))

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        many_lines.info(LOG, lines)

    def _admit(self, state: RequestState, now: float) -> int | None:
        queue_key = state.queue_key
        identified = state.identity and state.identity.port_id
        if port_id := queue_key.client if self._keys_are_ports else identified:
            return self._guests.admit(port_id, now)
        if (of_guest := self._guests.admit(queue_key, now)) is None:
            return None
        of_group = self._groups.admit(queue_key.group, now)
        return None if of_group is None else of_guest + of_group
