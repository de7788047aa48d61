"""Waiting on conditions instead of sleeping."""

import time


def until(condition, timeout=30, what=None, interval=0.02):
    """Return the first true value of `condition()`, or fail after `timeout` seconds."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > end:
            raise AssertionError(f"waited {timeout} s for {what or condition}")
        time.sleep(interval)
    return value
