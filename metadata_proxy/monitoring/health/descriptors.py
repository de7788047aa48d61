"""Detects a worker that has run out of file descriptors, and so cannot accept a health check."""

import errno
import os
import time

from metadata_proxy.monitoring import metrics

# A guest's request needs one descriptor for the guest's connection and one for Nova's.
_NEEDED = 2
_RECENT_SECONDS = 1


def _are_free(count: int) -> bool:
    opened = []
    try:
        for _ in range(count):
            opened.append(os.open("/", os.O_PATH))
    except OSError as error:
        return error.errno not in (errno.EMFILE, errno.ENFILE)
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return True


class DescriptorShortage:
    """Records a worker's shortage in the scoreboard. Call `seconds` several times a second."""

    def __init__(self, service: str) -> None:
        self._service = service
        self._last_free = time.monotonic()

    def seconds(self) -> float:
        """How long this process has been short of descriptors."""
        now = time.monotonic()
        if _are_free(_NEEDED):
            self._last_free = now
        elif self._service in metrics.OUT_OF_DESCRIPTORS.columns:
            metrics.OUT_OF_DESCRIPTORS.set(now, self._service)
        return now - self._last_free


def problem(service: str) -> str | None:
    if time.monotonic() - metrics.OUT_OF_DESCRIPTORS.read(service) > _RECENT_SECONDS:
        return None
    return f"a {service} worker is out of file descriptors; check LimitNOFILE and fs.file-max"
