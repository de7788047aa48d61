"""One log line and one count for each answer to a guest."""

import json
import logging
import time

from metadata_proxy import metrics
from metadata_proxy.metadata import asker
from metadata_proxy.web.wsgi import Answer, Exchange

LOG = logging.getLogger(__name__)

_MAX_TARGET = 1024
_MAX_FIELD = 64


def line(exchange: Exchange, answer: Answer, seconds: float) -> str:
    """Text from the guest is quoted as JSON, so it can pass for no other field."""
    fields = {
        "status": str(answer.status),
        "bytes": str(len(answer.body)),
        "time": f"{seconds:.3f}",
    }
    if not (request := exchange.request):
        fields["why"] = json.dumps(answer.body.decode().strip())
        return " ".join(['- "-"', *map("=".join, fields.items())])
    lane = asker.lane(request.headers)
    fields["network" if asker.NETWORK in request.headers else "router"] = _word(lane.group)
    asked = json.dumps(f"{request.method} {request.target[:_MAX_TARGET]}")
    return " ".join([_word(lane.client), asked, *map("=".join, (fields | exchange.notes).items())])


def _word(text: str) -> str:
    return json.dumps(text[:_MAX_FIELD])[1:-1].replace(" ", "\\u0020") or "-"


def record(exchange: Exchange, answer: Answer) -> None:
    status = str(answer.status)
    metrics.REQUESTS.add(status if status in metrics.REQUESTS.columns else "other")
    if LOG.isEnabledFor(logging.INFO):
        text = line(exchange, answer, time.monotonic() - exchange.arrived)
        # LOG.info would walk the stack for a caller that is always this.
        made = logging.LogRecord(LOG.name, logging.INFO, __file__, 0, text, None, None, "record")
        made.request_id = exchange.id
        LOG.handle(made)
