"""Sets up logging in every process but the log writer: levels, rate limits and the sender."""

import configparser
import logging
import socket
import sys
import threading
import time
from collections.abc import Mapping

from oslo_config import cfg

from metadata_proxy.config.files import ConfigError
from metadata_proxy.monitoring.logs.channel import LogSender
from metadata_proxy.monitoring.logs.line_limit import LineLimit

LOG = logging.getLogger(__name__)

Levels = Mapping[str, int]

# Deployers' logging files often route only the `neutron` logger, so these loggers inherit from it.
OWN_LOGGERS = ("metadata_proxy", "reporter", "gunicorn")
_MESSAGING = ("oslo.messaging", "oslo_messaging", "amqp", "kombu")
_REPEAT_SECONDS = 60
# These may log for every request or connection that fails, so a guest could make them repeat.
_PER_REQUEST = (
    "asyncio",
    "metadata_proxy.http",
    "metadata_proxy.runtime.upstream_health",
    "metadata_proxy.sources.neutron.batch_loader",
    "metadata_proxy.sources.neutron.parsing",
)


class MessagingLogFilter(logging.Filter):
    """Limits each message of the messaging libraries to one a minute. They log every retry."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.INFO or not record.name.startswith(_MESSAGING):
            return True
        origin, now = (record.pathname, record.lineno), time.monotonic()
        if now < self._quiet_until.get(origin, 0):
            return False
        self._quiet_until[origin] = now + _REPEAT_SECONDS
        record.exc_info = None
        return True


class RateLimitFilter(logging.Filter):
    """Keeps each message that a request can cause to 20 at once, and six a minute after that."""

    def __init__(self) -> None:
        super().__init__()
        self._limit = LineLimit(burst=20, per_second=0.1)
        self._lock = threading.Lock()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(_PER_REQUEST):
            return True
        # The first argument names the peer. Limit each peer apart, so one cannot hide another.
        subject = str(record.args[:1]) if isinstance(record.args, tuple) else ""
        with self._lock:
            skipped = self._limit.admit((record.pathname, record.lineno, subject), time.monotonic())
        if skipped:
            record.msg, record.args = f"{record.getMessage()} (suppressed={skipped})", None
        return skipped is not None


def levels(conf: cfg.ConfigOpts) -> Levels:
    """The loggers' levels as oslo.log would set them, found without opening any log."""
    if conf.log_config_append:
        named = _levels_in(conf.log_config_append)
        if "neutron" in named:
            named = dict.fromkeys(OWN_LOGGERS, named["neutron"]) | named
    else:
        named = {"": "DEBUG" if conf.debug else "INFO"}
        named |= dict(pair.partition("=")[::2] for pair in conf.default_log_levels)
    numbers = logging.getLevelNamesMapping()
    try:
        return {name: int(numbers.get(level, level)) for name, level in named.items()}
    except ValueError as error:
        raise ConfigError(f"a log level is not valid: {error}") from None


def _levels_in(path: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        with open(path, encoding="utf-8") as file:
            parser.read_file(file)
        keys = [key.strip() for key in parser.get("loggers", "keys").split(",")]
        return {
            "" if key == "root" else parser.get(f"logger_{key}", "qualname"): level
            for key in keys
            if (level := parser.get(f"logger_{key}", "level", fallback=None))
        }
    except (OSError, ValueError, configparser.Error) as error:
        raise ConfigError(f"cannot use log_config_append {path}: {error}") from None


def send_to(end: socket.socket, wanted: Levels) -> None:
    """Send this process's records, uncaught exceptions and warnings to the log writer."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger):
            logger.setLevel(logging.NOTSET)
    for name, level in {"": logging.WARNING, **wanted}.items():
        logging.getLogger(name).setLevel(level)
    sender = LogSender(end)
    sender.addFilter(MessagingLogFilter())
    sender.addFilter(RateLimitFilter())
    logging.root.handlers = [sender]
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: LOG.critical("Unhandled error", exc_info=error)
    threading.excepthook = lambda args: LOG.error("A thread failed", exc_info=args.exc_value)
