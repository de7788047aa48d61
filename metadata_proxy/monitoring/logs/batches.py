"""Write a batch of lines that differ only in their request IDs and messages.

oslo.log takes about as long to format a line as a worker takes to serve the request. So for a plain
stream or file, oslo.log formats only the first line, the others copy its layout, and all are
written together. Every other handler, formatter or filter gets each line as a record of its own.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from logging.handlers import WatchedFileHandler

from oslo_log import formatters

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.logs.channel import LineContext
from metadata_proxy.monitoring.logs.many_lines import Line

_PLAIN_HANDLERS = (logging.StreamHandler, logging.FileHandler, WatchedFileHandler)


def write(common: logging.LogRecord, lines: Sequence[Line]) -> None:
    """Do what `Logger.handle` would for each line. `common` has the fields that they share."""
    logger = logging.getLogger(common.name)
    handlers = [each for each in _handlers_of(logger) if common.levelno >= each.level]
    if logger.filters or logger.disabled or not handlers:
        for line in lines:
            logger.handle(_record(common, line))
        return
    for handler in handlers:
        if not _write_together(handler, common, lines):
            for line in lines:
                handler.handle(_record(common, line))


def _handlers_of(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _record(common: logging.LogRecord, line: Line) -> logging.LogRecord:
    record = copy.copy(common)
    record.context, record.msg = LineContext(request_id=line[0]), line[1]
    return record


def _write_together(
    handler: logging.Handler, common: logging.LogRecord, lines: Sequence[Line]
) -> bool:
    """Returns False, having written nothing, if the handler needs a record for each line."""
    if not (
        isinstance(handler, logging.StreamHandler)
        and type(handler) in _PLAIN_HANDLERS
        and type(handler.formatter) is formatters.ContextFormatter
        and handler.stream
        and not handler.filters
        and lines
    ):
        return False
    first_id, first_message = lines[0]
    around = handler.format(_record(common, lines[0])).split(first_message)
    if len(around) != 2:  # The format shortens or repeats the message.
        return False
    before, after = around[0].split(first_id), (around[1] + handler.terminator).split(first_id)
    if len(before) + len(after) < 3:  # The format shortens the request ID, or has none.
        return False
    text = "".join([f"{id_.join(before)}{message}{id_.join(after)}" for id_, message in lines])
    handler.acquire()
    try:
        if isinstance(handler, WatchedFileHandler):
            handler.reopenIfNeeded()
        handler.stream.write(text)
        handler.stream.flush()
    except (OSError, ValueError):
        metrics.DROPPED_LINES.add(amount=len(lines))
    finally:
        handler.release()
    return True
