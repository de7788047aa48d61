"""How a child shows the master that it makes progress, and which phase it is in.

Both go through gunicorn's per-worker file, which needs no lock and survives an exec. The file's
access time holds time.monotonic(), and its length holds the phase.
"""

import enum
import os
import time


class Phase(enum.IntEnum):
    STARTING = 0
    READY = 1
    LEAVING = 2


def beat(descriptor: int) -> None:
    now = time.monotonic()
    os.utime(descriptor, (now, now))


def enter(descriptor: int, phase: Phase) -> None:
    os.ftruncate(descriptor, phase)
    beat(descriptor)


def read(descriptor: int) -> tuple[Phase, float]:
    """The phase, and the time of the last beat. Truncating a file leaves its access time alone."""
    status = os.fstat(descriptor)
    return Phase(min(status.st_size, Phase.LEAVING)), status.st_atime
