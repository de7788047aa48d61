"""Detect other programs' changes to the nftables rules and devices that redirect frames."""

import collections
import logging
import socket
import threading
import time

from metadata_proxy.privileged import links, nft_rules, service_namespace

LOG = logging.getLogger(__name__)

_PERIOD_SECONDS = 30
# However often readiness is probed, each inspection is followed by a pause several times as long.
_PAUSE_FACTOR, _MIN_PAUSE_SECONDS = 5, 1
_WAIT_SECONDS = 3
_REPEAT_SECONDS, _QUIET_SECONDS = 60, 15


class RepairHistory:
    """The times of the last three repairs. One is harmless, but repeated damage disrupts guests."""

    def __init__(self) -> None:
        self._times = collections.deque([float("-inf")] * 3, maxlen=3)

    def note(self) -> None:
        self._times.append(time.monotonic())

    def is_repeated(self) -> bool:
        first, _, last = self._times.copy()
        return last - first < _REPEAT_SECONDS and time.monotonic() - last < _QUIET_SECONDS


def down_devices() -> list[str]:
    """List the service namespace's devices that are down. A deleted device ends the worker."""
    down = []
    for name in nft_rules.FRAMES, nft_rules.STACK:
        try:
            if not links.has_carrier(socket.if_nametoindex(name)):
                down.append(name)
        except OSError:
            continue
    return down


class RuleInspector:
    """Inspects the rules periodically and on a readiness probe.

    It sets `damaged` and then `changed` when the rules must be rewritten.
    """

    def __init__(self, damaged: threading.Event, changed: threading.Event) -> None:
        self._damaged, self._changed = damaged, changed
        self._due, self._done = threading.Event(), threading.Event()
        self._next_allowed_at = 0.0
        self._obstacle = ""

    def run(self) -> None:
        while True:
            self._due.wait(_PERIOD_SECONDS)
            began = time.monotonic()
            self._inspect()
            pause = max(_MIN_PAUSE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))
            self._next_allowed_at = time.monotonic() + min(pause, _PERIOD_SECONDS)
            self._due.clear()
            self._done.set()

    def _inspect(self) -> None:
        try:
            is_intact, obstacle = service_namespace.inspect()
        except OSError:
            return  # RuleSync reports failures of the privileged helper and of nft.
        if obstacle and not self._obstacle:
            LOG.error(
                "Guests cannot be served, since %s intercepts their frames or the replies", obstacle
            )
        self._obstacle = obstacle
        if not is_intact:
            self._damaged.set()
            self._changed.set()

    def problem(self) -> str | None:
        if time.monotonic() > self._next_allowed_at:
            self._done.clear()
            self._due.set()
            self._done.wait(_WAIT_SECONDS)
        if self._obstacle:
            return f"{self._obstacle} intercepts guests' frames or the replies; remove it"
        return None
