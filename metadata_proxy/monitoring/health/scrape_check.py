"""Runs the readiness check for a scrape, which cannot wait as long as the check may take."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass

from metadata_proxy.monitoring.health import peers
from metadata_proxy.monitoring.health.checks import Failing

# Well below the 10 s after which Prometheus gives up on a scrape, by default.
_WAIT_SECONDS = 2


@dataclass(frozen=True)
class ScrapedReadiness:
    """`ready` is None, and a peer is missing from `peers_up`, if its state is not known."""

    ready: bool | None
    peers_up: dict[str, bool]


class ScrapeCheck:
    """Runs one check at a time, in the background, and only when a scrape asks for it."""

    def __init__(
        self,
        services: Sequence[str],
        mode: str,
        check: Callable[[], Failing],
        wait: float = _WAIT_SECONDS,
    ) -> None:
        self._services, self._mode, self._check, self._wait = services, mode, check, wait
        self._pool = futures.ThreadPoolExecutor(1, "scrape-check")
        self._lock = threading.Lock()
        self._running: futures.Future[Failing] | None = None
        self._last: Failing = {}

    def __call__(self) -> ScrapedReadiness:
        """If the check is slow, repeat the previous check's failures but none of its successes."""
        with self._lock:
            if not self._running or self._running.done():
                self._running = self._pool.submit(self._run)
            running = self._running
        try:
            failing, is_fresh = running.result(self._wait), True
        except TimeoutError:
            failing, is_fresh = self._last, False
        states = peers.peer_states(self._services, self._mode, failing)
        up = {peer: False for peer in states if peer in failing}
        if is_fresh:
            up |= {peer: True for peer, state in states.items() if state == peers.OK}
        return ScrapedReadiness(not failing if failing or is_fresh else None, up)

    def _run(self) -> Failing:
        try:
            self._last = self._check()
        except Exception as error:
            # /readyz would fail too, and the scrape's other metrics are still worth having.
            self._last = dict.fromkeys(self._services, str(error))
        return self._last
