"""Tracks whether the upstream peers answer this process: the broker, Neutron and Nova."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

LOG = logging.getLogger(__name__)

# A success or failure younger than this needs no probe, which bounds the load from health checks.
_SUCCESS_VALID_SECONDS = 5
_FAILURE_VALID_SECONDS = 2


class Unavailable(Exception):
    """A request to a peer failed, perhaps only temporarily."""

    def __init__(self, peer: str, reason: str) -> None:
        super().__init__(f"{peer}: {reason}")
        self.peer, self.reason = peer, reason


class UpstreamUnusable(Unavailable):
    """A peer answers, but its answers cannot serve guests. Another answer does not clear this."""


class UpstreamHealth:
    """One peer's latest outcome. An outage is logged once as it begins and once as it ends."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.problem: str | None = None
        self.answered_at = self.failed_at = self._failing_since = float("-inf")
        self._lock = threading.Lock()

    def answered(self) -> None:
        with self._lock:
            self.answered_at = time.monotonic()
            was_failing, self.problem = self.problem, None
        if was_failing:
            seconds = self.answered_at - self._failing_since
            LOG.info("Outage of %s ended after %.0f s", self.name, seconds)

    def failed(self, reason: str, asked_at: float) -> Unavailable:
        """Record a failure, unless the peer has answered another request since `asked_at`."""
        with self._lock:
            counts = self.answered_at < asked_at
            begins = counts and not self.problem
            if counts:
                self.problem, self.failed_at = reason, time.monotonic()
            if begins:
                self._failing_since = asked_at
        if begins:
            LOG.error("Outage of %s began: %s", self.name, reason)
        return Unavailable(self.name, reason)


class UpstreamProbe:
    """Finds the first failing peer on a path. It probes only if there is no recent outcome.

    One guest's request can fail for reasons of its own, so only a failed probe counts.
    """

    def __init__(self, path: Sequence[UpstreamHealth], ask: Callable[[], object]) -> None:
        self._path, self._ask = path, ask
        self._lock = threading.Lock()
        self._asked_at = float("-inf")
        self._failed = False
        # A failure that UpstreamHealth does not record, such as an answer from the wrong server.
        self._unusable: dict[str, str] = {}

    def has_seen_failure(self) -> bool:
        """Whether a request has failed, though no probe may have confirmed the failure yet."""
        return bool(self._unusable or self._first_problem())

    def problems(self) -> dict[str, str]:
        with self._lock:
            if self.has_seen_failure():
                due = self._asked_at + _FAILURE_VALID_SECONDS
            else:
                self._failed = False
                due = max(self._asked_at, self._path[-1].answered_at) + _SUCCESS_VALID_SECONDS
            if time.monotonic() > due:
                self._probe()
            return (self._unusable or self._first_problem()) if self._failed else {}

    def _probe(self) -> None:
        try:
            self._ask()
            self._failed, self._unusable = False, {}
        except Unavailable as error:
            self._failed = True
            self._unusable = (
                {error.peer: error.reason} if isinstance(error, UpstreamUnusable) else {}
            )
        finally:
            self._asked_at = time.monotonic()

    def _first_problem(self) -> dict[str, str]:
        return next(({p.name: problem} for p in self._path if (problem := p.problem)), {})
