"""Log many lines for little more than the cost of one. `batches` is the log writer's side."""

import logging
from collections.abc import Sequence

# A request ID and a message.
Line = tuple[str, str]


def info(logger: logging.Logger, lines: Sequence[Line]) -> None:
    """Log the lines at INFO, all with the present time."""
    for handler in logging.root.handlers:
        # This is the channel's LogSender, which cannot be imported without oslo's libraries.
        if lines and (send_lines := getattr(handler, "send_lines", None)):
            path, number, function, _ = logger.findCaller(stacklevel=2)
            place = logger.name, logging.INFO, path, number
            send_lines(logging.LogRecord(*place, "", (), None, function), lines)
            return
    for request_id, message in lines:
        logger.info("%s", message, extra={"request_id": request_id}, stacklevel=2)
