"""A Guru Meditation Report on SIGUSR2, for any of our processes."""

import contextlib
import importlib
import logging
import os
import signal
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path

from oslo_config import cfg

from metadata_proxy import __version__

LOG = logging.getLogger(__name__)

_PACKAGE = types.SimpleNamespace(
    vendor_string=lambda: "metadata-proxy",
    product_string=lambda: "metadata-proxy",
    version_string_with_package=lambda: __version__,
)
_WRITE_SECONDS = 0.5
_STDERR = 2

# A second signal would run inside the first one's report, and cancel its alarm.
_reporting = threading.Lock()


def preload() -> None:
    """Import the library now. It is large and rarely used, so otherwise `report` imports it."""
    importlib.import_module("oslo_reports.generators.conf")
    importlib.import_module("oslo_reports.guru_meditation_report")


def report(conf: cfg.ConfigOpts, frame: types.FrameType | None = None) -> None:
    """Write to stderr, or to a file in `[oslo_reports] log_dir`. Secrets are masked.

    This blocks the main thread's loop, so the report is cut short if its destination is slow.
    """
    if not _reporting.acquire(blocking=False):
        return
    try:
        from oslo_reports.generators.conf import ConfigReportGenerator
        from oslo_reports.guru_meditation_report import TextGuruMeditation

        TextGuruMeditation.persistent_sections = [("Options", ConfigReportGenerator(conf))]
        text = TextGuruMeditation(_PACKAGE, frame).run()
        stamp = time.strftime(TextGuruMeditation.timestamp_fmt, time.gmtime())
        with _time_limit(_WRITE_SECONDS):
            _write(f"{text}\n".encode(errors="backslashreplace"), conf.oslo_reports.log_dir, stamp)
    except Exception as error:
        # A standalone reporter writes its log directly, perhaps to the same stalled destination.
        with contextlib.suppress(TimeoutError), _time_limit(_WRITE_SECONDS):
            LOG.warning("Cannot write the whole report that SIGUSR2 asked for: %s", error)
    finally:
        _reporting.release()


def _write(data: bytes, folder: str | None, stamp: str) -> None:
    if folder:
        Path(folder, f"metadata-proxy-{os.getpid()}_gurumeditation_{stamp}").write_bytes(data)
        return
    # Avoid sys.stderr: a stalled thread may hold its lock, and it buffers what it cannot write.
    while data:
        data = data[os.write(_STDERR, data) :]


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise TimeoutError in the block after `seconds`, by SIGALRM.

    The master may not start a thread, and O_NONBLOCK would affect every process that shares stderr.
    """

    def expire(*_: object) -> None:
        raise TimeoutError("its destination is stalled")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
