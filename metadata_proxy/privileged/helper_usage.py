"""Records the helper's CPU time and memory. Under sudo, it cannot write the scoreboard itself."""

import os
import threading
import time

from metadata_proxy.monitoring import usage
from metadata_proxy.privileged import CONTEXT, helper

_asked_at: float | None = None


@CONTEXT.entrypoint
def measure() -> tuple[float, int]:
    """The helper's CPU seconds, including the commands that it has run, and its bytes."""
    times = os.times()
    commands = times.children_user + times.children_system
    return time.process_time() + commands, usage.resident_bytes()


def start_recording() -> None:
    """Call this in the worker. It uses a thread, so that a frozen helper blocks nothing else."""
    threading.Thread(target=_record, name="helper-usage", daemon=True).start()


def silent_seconds() -> float:
    """How long the helper has owed an answer. It has threads to spare, so is frozen if it does."""
    return time.monotonic() - since if (since := _asked_at) else 0


def _record() -> None:
    global _asked_at
    meter = usage.UsageMeter("helper", measure)
    while not helper.liveness_error():
        _asked_at = time.monotonic()
        meter.record()
        _asked_at = None
        time.sleep(usage.INTERVAL_SECONDS)
