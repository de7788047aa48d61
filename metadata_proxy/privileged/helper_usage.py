"""Records the helper's CPU time and memory. Under sudo, it cannot write the scoreboard itself."""

import os
import threading
import time

from metadata_proxy.monitoring import usage
from metadata_proxy.privileged import CONTEXT, helper


@CONTEXT.entrypoint
def measure() -> tuple[float, int]:
    """The helper's CPU seconds, including the commands that it has run, and its bytes."""
    times = os.times()
    commands = times.children_user + times.children_system
    return time.process_time() + commands, usage.resident_bytes()


def start_recording() -> None:
    """Call this in the worker. It uses a thread, so that a frozen helper blocks nothing else."""
    threading.Thread(target=_record, name="helper-usage", daemon=True).start()


def _record() -> None:
    meter = usage.UsageMeter("helper", measure)
    while not helper.liveness_error():
        meter.record()
        time.sleep(usage.INTERVAL_SECONDS)
