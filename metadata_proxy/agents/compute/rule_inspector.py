"""Watch what lies between the taps and the gate, which other programs on the host can change."""

import collections
import logging
import socket
import threading
import time

from metadata_proxy.privileged import links, nft_rules, service_namespace

LOG = logging.getLogger(__name__)

_PERIOD_SECONDS = 30
# However often readiness is probed, an inspection is followed by a rest several times as long.
_REST_FACTOR, _SHORTEST_REST_SECONDS = 5, 1
_WAIT_SECONDS = 3
_REPEAT_SECONDS, _QUIET_SECONDS = 60, 15


class Interference:
    """Damage that we repair. Once is an accident, but guests keep failing if it is repeated."""

    def __init__(self) -> None:
        self._times = collections.deque([float("-inf")] * 3, maxlen=3)

    def note(self) -> None:
        self._times.append(time.monotonic())

    def is_repeated(self) -> bool:
        first, _, last = self._times.copy()
        return last - first < _REPEAT_SECONDS and time.monotonic() - last < _QUIET_SECONDS


def down_devices() -> list[str]:
    """Those of the gate's devices that pass no frames. A deleted one ends the worker instead."""
    down = []
    for name in nft_rules.FRAMES, nft_rules.STACK:
        try:
            if not links.has_carrier(socket.if_nametoindex(name)):
                down.append(name)
        except OSError:
            continue
    return down


class RuleInspector:
    """Sets `damaged` and then `changed` when our rules must be written afresh."""

    def __init__(self, damaged: threading.Event, changed: threading.Event) -> None:
        self._damaged, self._changed = damaged, changed
        self._due, self._done = threading.Event(), threading.Event()
        self._rested_at = 0.0
        self._obstacle = ""

    def run(self) -> None:
        while True:
            self._due.wait(_PERIOD_SECONDS)
            began = time.monotonic()
            self._inspect()
            rest = max(_SHORTEST_REST_SECONDS, _REST_FACTOR * (time.monotonic() - began))
            self._rested_at = time.monotonic() + min(rest, _PERIOD_SECONDS)
            self._due.clear()
            self._done.set()

    def _inspect(self) -> None:
        try:
            is_whole, obstacle = service_namespace.inspect()
        except OSError:
            return  # The diverter reports a helper or an nft that fails.
        if obstacle and not self._obstacle:
            LOG.error("Guests cannot be served, since %s takes their frames or ours", obstacle)
        self._obstacle = obstacle
        if not is_whole:
            self._damaged.set()
            self._changed.set()

    def problem(self) -> str | None:
        if time.monotonic() > self._rested_at:
            self._done.clear()
            self._due.set()
            self._done.wait(_WAIT_SECONDS)
        if self._obstacle:
            return f"{self._obstacle} takes guests' frames or our replies; remove it"
        return None
