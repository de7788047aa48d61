"""Carries log records from any process to the log writer: multiprocessing-logging on datagrams.

That library's own queue grows without bound, and has a lock that a killed worker can hold for ever.
A datagram is delivered whole or not at all, needs no lock, and is dropped and counted when the
writer falls behind. Records travel as JSON, because senders may be less trusted than the writer.
"""

import json
import logging
import queue
import select
import socket
import traceback
from collections.abc import Sequence
from typing import Any

from multiprocessing_logging import MultiProcessingHandler
from oslo_context import context

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.logs.many_lines import Line

MAX_MESSAGE = 4000
MAX_TRACEBACK = 12000
_BUFFER = 2**20
_LARGEST_DATAGRAM = 2**18
# A batch of lines holds at most about this much text. JSON can make text twelve times as long.
_BATCH_CHARACTERS = 2**14

_FIELDS = (
    *("name", "levelno", "levelname", "pathname", "filename", "module", "lineno", "funcName"),
    *("created", "msecs", "process", "processName", "thread", "threadName", "msg", "exc_text"),
)
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_CONTROLS |= {0x2028: "\\u2028", 0x2029: "\\u2029"}


def create() -> tuple[socket.socket, socket.socket]:
    """The sending end, which all processes share, and the receiving end."""
    sending, receiving = socket.socketpair(type=socket.SOCK_DGRAM)
    sending.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
    return sending, receiving


def one_line(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[:limit]}... ({len(text) - limit} more characters)"
    if text.isprintable():
        return text
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()


class LineContext(context.RequestContext):
    """The request context of a single log record."""

    def update_store(self) -> None:
        """Do not store it in the thread, or oslo.log would add it to records that have none."""


class DatagramQueue:
    """The part of multiprocessing.Queue's interface that multiprocessing-logging uses."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self.abandoned = False

    def put_nowait(self, fields: dict[str, Any]) -> None:
        try:
            self._end.send(json.dumps(fields).encode(), socket.MSG_DONTWAIT)
        except OSError:
            metrics.DROPPED_LINES.add(amount=len(fields.get("lines", [None])))

    def get(self, timeout: float) -> logging.LogRecord:
        if not self._wait(select.POLLIN, timeout):
            raise queue.Empty
        try:
            fields = json.loads(self._end.recv(_LARGEST_DATAGRAM, socket.MSG_DONTWAIT))
            record = logging.makeLogRecord({name: fields[name] for name in _FIELDS})
            if "lines" in fields:
                record.lines = [(str(id_), str(text)) for id_, text in fields["lines"]]
        except (BlockingIOError, ValueError, KeyError, TypeError):
            raise queue.Empty from None
        if request_id := fields.get("request_id"):
            record.context = LineContext(request_id=request_id)
        return record

    def qsize(self) -> int:
        """Whether a record is waiting, as 1 or 0. A closed receiver ends when this returns 0."""
        return 0 if self.abandoned else int(self._wait(select.POLLIN, 0))

    def wait_for_room(self) -> None:
        # Linux reports a unix socket as writable while at most a quarter of its buffer is used.
        self._wait(select.POLLOUT, None)

    def _wait(self, event: int, seconds: float | None) -> bool:
        poll = select.poll()
        poll.register(self._end, event)
        return bool(poll.poll(None if seconds is None else 1000 * seconds))

    def close(self) -> None:
        self._end.close()

    def join_thread(self) -> None:
        """There is no feeder thread to wait for."""


class LogSender(MultiProcessingHandler):  # type: ignore[misc]
    """The sending half of multiprocessing-logging's handler, with no thread, lock or blocking."""

    def __init__(self, end: socket.socket) -> None:
        logging.Handler.__init__(self)
        self.queue = DatagramQueue(end)

    def createLock(self) -> None:
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        if passed := bool(self.filter(record)):
            self.emit(record)
        return passed

    def send_lines(self, record: logging.LogRecord, lines: Sequence[Line]) -> None:
        fields, size = self._format_record(record), 0
        batch: list[Line] = []
        for request_id, text in lines:
            if size >= _BATCH_CHARACTERS:
                self.queue.put_nowait(fields | {"lines": batch})
                batch, size = [], 0
            batch.append((request_id, line := one_line(text, MAX_MESSAGE)))
            size += len(line)
        self.queue.put_nowait(fields | {"lines": batch})

    def _format_record(self, record: logging.LogRecord) -> dict[str, Any]:
        fields = {name: getattr(record, name) for name in _FIELDS}
        fields["msg"] = one_line(record.getMessage(), MAX_MESSAGE)
        fields["request_id"] = getattr(record, "request_id", None)
        if record.exc_info and record.exc_info[1]:
            text = "".join(traceback.format_exception(record.exc_info[1]))[-MAX_TRACEBACK:]
            lines = (one_line(line, MAX_MESSAGE) for line in text.rstrip().split("\n"))
            fields["exc_text"] = "\n".join(f"    {line}" for line in lines)
        return fields

    def close(self) -> None:
        logging.Handler.close(self)


def wait_for_room() -> None:
    """Block until most of the channel is free. Only a thread with no other work may call this."""
    for handler in logging.root.handlers:
        if isinstance(handler, LogSender):
            handler.queue.wait_for_room()
