"""The only code that opens or writes a log: oslo.log behind multiprocessing-logging's receiver."""

import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path

from multiprocessing_logging import MultiProcessingHandler
from oslo_config import cfg
from oslo_log import formatters, handlers, log

from metadata_proxy import __version__
from metadata_proxy.config.files import ConfigError
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.logs import batches, journal
from metadata_proxy.monitoring.logs.channel import DatagramQueue, LineContext
from metadata_proxy.monitoring.logs.senders import OWN_LOGGERS

LOG = logging.getLogger(__name__)


def check(conf: cfg.ConfigOpts) -> None:
    """Refuse options that would lose lines, without opening any log."""
    check_formats(conf)
    _check_file(conf)


def check_formats(conf: cfg.ConfigOpts) -> None:
    formatter = formatters.ContextFormatter(datefmt=conf.log_date_format, config=conf)
    plain = {"name": __name__, "msg": "a sample", "levelno": logging.INFO, "context": None}
    # Each sample brings one more format into play.
    samples: dict[str, dict[str, object]] = {
        "logging_default_format_string": {},
        "logging_debug_format_suffix": {"levelno": logging.DEBUG},
        "logging_exception_prefix": {"exc_info": (OSError, OSError(), None)},
        "logging_context_format_string or logging_user_identity_format": {"context": LineContext()},
    }
    for option, fields in samples.items():
        record = logging.makeLogRecord(plain | fields)
        try:
            line = formatter.format(record)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"a line has no field {error}" if isinstance(error, KeyError) else error
            raise ConfigError(f"{option} is not valid: {reason}") from None
        if record.msg not in line:
            raise ConfigError(f"{option} leaves out the message; add %(message)s")


def file_path(conf: cfg.ConfigOpts) -> Path | None:
    if conf.log_config_append or not (conf.log_file or conf.log_dir):
        return None
    return Path(conf.log_dir or "", conf.log_file or f"{conf.prog}.log")


def _check_file(conf: cfg.ConfigOpts) -> None:
    if not (path := file_path(conf)):
        return
    if path.is_dir() or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ConfigError(
            f"cannot write the log {path}; create its folder and let user {os.geteuid()} write"
        )


def set_up(conf: cfg.ConfigOpts) -> None:
    """Open the configured logs in this process. Failing that, use stderr and say why."""
    logging.root.handlers = []
    handlers.journal = journal  # type: ignore[attr-defined]
    # oslo.log names files and entries after the stack's first frame: in a thread, threading.py.
    handlers._get_binary_name = lambda: conf.prog
    try:
        log.setup(conf, "metadata-proxy", __version__, fix_eventlet=False)
    except Exception as error:
        logging.basicConfig(stream=sys.stderr, force=True)
        LOG.error("Cannot open the log, so writing here until the next reload: %s", error)
    for follower in map(logging.getLogger, OWN_LOGGERS):
        inherits = conf.log_config_append and not follower.handlers
        follower.parent = logging.getLogger("neutron") if inherits else logging.root
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            # The default is a traceback on stderr for each line that a full disk refuses.
            handler.handleError = lambda record: metrics.DROPPED_LINES.add()


class _Dispatcher(logging.Handler):
    """Hands a received record to the handlers of the logger that made it."""

    _next_notice = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        lines = vars(record).pop("lines", None)
        try:
            if lines:
                batches.write(record, lines)
            else:
                logging.getLogger(record.name).handle(record)
            self._mention_drops()
        except Exception:
            metrics.DROPPED_LINES.add(amount=len(lines) if lines else 1)

    def _mention_drops(self) -> None:
        if time.monotonic() < self._next_notice:
            return
        self._next_notice = time.monotonic() + 1
        total = metrics.DROPPED_LINES.read()
        if (unannounced := total - metrics.DROPS_ANNOUNCED.read()) > 0:
            LOG.warning("Dropped %d log lines: the log was full, stalled or too slow", unannounced)
            # On a full disk the notice itself is dropped, and must be given again.
            if metrics.DROPPED_LINES.read() == total:
                metrics.DROPS_ANNOUNCED.set(total)


class LogReceiver(MultiProcessingHandler):  # type: ignore[misc]
    """The receiving half of multiprocessing-logging's handler. Only its thread waits for a disk."""

    def __init__(self, end: socket.socket, conf: cfg.ConfigOpts) -> None:
        logging.Handler.__init__(self)
        self.sub_handler = _Dispatcher()
        self.queue = DatagramQueue(end)
        self._is_closed = False
        self._receive_thread = threading.Thread(target=self._work, args=[conf], daemon=True)
        self._receive_thread.start()

    def _work(self, conf: cfg.ConfigOpts) -> None:
        set_up(conf)
        self._receive()

    def working(self) -> bool:
        return self._receive_thread.is_alive()

    def finish(self, *, has_successor: bool) -> None:
        """Stop receiving. A successor gets the queued records; without one, write them first."""
        self.queue.abandoned = has_successor
        self._is_closed = True
        self._receive_thread.join(5)

    def close(self) -> None:
        """Do nothing: logging.config closes every handler, and this one must keep running."""
