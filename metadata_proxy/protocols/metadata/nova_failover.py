"""Sends a request to the first of several Nova hosts that answers it.

A GET that one host is slow to answer is also sent to the next host, and the first usable reply
wins. Giving each host a share of the deadline instead would fail every guest when all hosts are
slow. Any other request is sent once, to a host that has just answered a GET.
"""

import asyncio
import collections
import threading
import time
from collections.abc import Callable, Sequence

from metadata_proxy.http import client
from metadata_proxy.http.client import HttpReply, Reserve
from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.protocols.metadata.nova_check import NovaProbes
from metadata_proxy.protocols.metadata.nova_host import (
    TEMPORARY,
    Encode,
    MaybeDelivered,
    NovaHost,
)
from metadata_proxy.protocols.metadata.nova_monitor import HostMonitor

# The longest wait for one host before the next is asked too.
_NEXT_HOST_SECONDS = 2
# A 404 is normal for an optional document, but then comes right after a 200.
_JUST_SERVED_SECONDS = 2
# How often a new worker's first requests look whether a host has passed its check.
_FIRST_CHECK_POLL_SECONDS = 0.01
# These statuses may concern only one instance, so they never mark a host as failing.
_OF_ONE_INSTANCE = frozenset({429, 500})

# Whether a reply ends the search. If no host's reply does, the best of the others is returned.
Accept = Callable[[HttpReply], bool]


def encode_ping(authority: str) -> bytes:
    """The request for Nova's version list, which needs no identity."""
    return client.encode("GET", "/", authority)


def lists_versions(reply: HttpReply) -> bool:
    return nova_check.judge_versions(reply, "") is None


def is_final(reply: HttpReply) -> bool:
    """Whether other hosts would give the same status. Nova gives 403 only for a wrong secret."""
    return reply.status not in TEMPORARY and reply.status != 403


def in_order(monitors: Sequence[HostMonitor]) -> list[HostMonitor]:
    """The hosts to try: the working ones as listed, and then the failing ones as a last resort.

    A misconfigured host would give guests wrong answers, so it is left out. If all are, the first
    is used alone, and the node fails and reports the cause as it does with a single host.
    """
    usable = [each for each in monitors if not each.is_misconfigured] or [monitors[0]]
    return sorted(usable, key=lambda each: (0, 0.0) if each.works else (1, -each.served_at))


class NovaFailover:
    """Has `NovaHost.send`'s contract, for several hosts. It starts no thread until it is used."""

    def __init__(self, hosts: Sequence[tuple[NovaHost, NovaProbes]]) -> None:
        self._lock = threading.Lock()
        self._monitors = [HostMonitor(host, probes, self._lock) for host, probes in hosts]

    def close_idle(self) -> None:
        for monitor in self._monitors:
            monitor.host.close_idle()

    async def send(
        self,
        encode: Encode,
        deadline: float,
        reserve: Reserve | None,
        repeatable: bool,
        may_stream: bool = False,
        accept: Accept = is_final,
    ) -> HttpReply:
        if repeatable:
            monitor, reply = await self._race(_Race(encode, deadline, reserve, may_stream), accept)
        else:
            monitor, reply = await self._race(_Race(encode_ping, deadline), lists_versions)
            if not lists_versions(reply):
                raise OSError(f"{monitor.host.authority} does not list Nova's versions")
            try:
                reply = await monitor.host.send(encode, deadline, reserve, repeatable=False)
            except client.ReplyDeclined:
                raise
            except OSError as error:
                monitor.suspect(with_secret=True)  # Perhaps only the guest's time ran out.
                kind = MaybeDelivered if isinstance(error, MaybeDelivered) else OSError
                raise kind(f"{monitor.host.authority}: {error}") from None
        if reply.stream:
            reply.stream.ended.add_done_callback(lambda ended: _note_end(monitor, ended))
        elif reply.status != 200:
            has_just_served = time.monotonic() - monitor.served_at < _JUST_SERVED_SECONDS
            monitor.suspect(with_secret=not (accept(reply) and has_just_served))
        elif encode is not encode_ping:
            monitor.served_at = time.monotonic()
        return reply

    async def _race(self, race: "_Race", accept: Accept) -> tuple[HostMonitor, HttpReply]:
        try:
            return await race.run(await self._candidates(race.deadline), accept)
        except RuntimeError as error:  # The thread limit was reached, perhaps briefly.
            raise OSError(str(error)) from None
        except _NoReplies:
            problems = (
                f"{each.host.authority}: {race.errors.get(each) or each.problem or 'not asked'}"
                for each in self._monitors
            )
            raise OSError("; ".join(problems)) from None
        finally:
            race.cancel()

    async def _candidates(self, deadline: float) -> list[HostMonitor]:
        """The hosts to try. A new worker first waits for a check, so as to skip the wrong ones."""
        monitors = self._monitors
        for monitor in monitors:
            monitor.start()
        until = time.monotonic() + client.remaining(deadline) / 2
        while not (any(m.works for m in monitors) or all(m.problem for m in monitors)):
            if time.monotonic() > until:
                break
            await asyncio.sleep(_FIRST_CHECK_POLL_SECONDS)
        with self._lock:
            return in_order(monitors)


def _note_end(monitor: HostMonitor, ended: asyncio.Future[OSError | None]) -> None:
    """No other host can take over a reply that the guest has begun to get, so use another next."""
    if ended.cancelled():
        return
    if error := ended.result():
        monitor.failed(str(error))
    else:
        monitor.served_at = time.monotonic()


class _NoReplies(Exception):
    """No host gave any reply."""


class _Race:
    """One GET, sent to one host after another until a reply is accepted. Each gets a task."""

    def __init__(
        self,
        encode: Encode,
        deadline: float,
        reserve: Reserve | None = None,
        may_stream: bool = False,
    ) -> None:
        self._encode, self.deadline, self._reserve = encode, deadline, reserve
        self._may_stream = may_stream
        self._running: dict[HostMonitor, asyncio.Task[HttpReply | OSError]] = {}
        self._started_at: dict[HostMonitor, float] = {}
        self._rejected: dict[HostMonitor, HttpReply] = {}
        self.errors: dict[HostMonitor, str] = {}
        # The guest's one reservation covers the large replies of all the running attempts.
        self._reserved: dict[HostMonitor, int] = {}

    async def run(
        self, hosts: Sequence[HostMonitor], accept: Accept
    ) -> tuple[HostMonitor, HttpReply]:
        patience = min(_NEXT_HOST_SECONDS, client.remaining(self.deadline) / (len(hosts) + 1))
        waiting = collections.deque(hosts)
        while (waiting or self._running) and (left := self.deadline - time.monotonic()) > 0:
            if waiting:
                self._start(waiting.popleft())
            if not (monitor := await self._next_to_end(min(patience, left))):
                # A host that hangs must not keep the others from being retried.
                waiting = waiting or collections.deque(h for h in hosts if h not in self._running)
                continue
            if (reply := self._finish(monitor)) and accept(reply):
                self._mark_failing(hosts[: hosts.index(monitor)])
                return monitor, reply
            if reply:
                self._rejected[monitor] = reply
                monitor.suspect(with_secret=True)
        for monitor in self._running:
            self.errors[monitor] = "timed out"
            monitor.suspect(with_secret=True)
        if not self._rejected:
            raise _NoReplies
        # Prefer a temporary failure, which is retried, to one host's 403.
        return min(self._rejected.items(), key=lambda each: each[1].status not in TEMPORARY)

    def cancel(self) -> None:
        for task in self._running.values():
            if task.cancel() or task.cancelled() or task.exception():
                continue
            if isinstance(reply := task.result(), HttpReply) and reply.stream:
                reply.stream.ended.cancel()
        self._running = {}

    def _start(self, monitor: HostMonitor) -> None:
        self._started_at.setdefault(monitor, time.monotonic())
        self._running[monitor] = asyncio.create_task(self._send(monitor))

    async def _send(self, monitor: HostMonitor) -> HttpReply | OSError:
        def reserve(size: int) -> bool:
            if monitor not in self._running:
                return False
            others = sum(n for each, n in self._reserved.items() if each is not monitor)
            if self._reserve and not self._reserve(others + size):
                if others:  # Leave the memory to the reply that is already arriving.
                    raise OSError("no memory for a second copy of the reply")
                return False
            self._reserved[monitor] = size
            return True

        host = monitor.host
        try:
            return await host.send(self._encode, self.deadline, reserve, True, self._may_stream)
        except OSError as error:
            return error.with_traceback(None)

    async def _next_to_end(self, seconds: float) -> HostMonitor | None:
        tasks = self._running.values()
        await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return next((monitor for monitor, task in self._running.items() if task.done()), None)

    def _finish(self, monitor: HostMonitor) -> HttpReply | None:
        """Record the end of one host's attempt, and return its reply if there is one."""
        result = self._running.pop(monitor).result()
        if isinstance(result, HttpReply):
            return result  # Its memory stays reserved, as a rejected reply is kept too.
        self._reserved.pop(monitor, None)
        if isinstance(result, client.ReplyDeclined):
            raise result
        self.errors[monitor] = str(result)
        monitor.suspect(with_secret=True)  # It may be restarting with another config.
        return None

    def _mark_failing(self, passed_over: Sequence[HostMonitor]) -> None:
        """Mark the hosts that failed a request which a later host has served."""
        for monitor in passed_over:
            if reply := self._rejected.get(monitor):
                if reply.status not in _OF_ONE_INSTANCE:
                    monitor.failed(f"status {reply.status}")
            elif error := self.errors.get(monitor):
                monitor.failed(error)
            elif time.monotonic() - self._started_at[monitor] >= _NEXT_HOST_SECONDS / 2:
                monitor.failed("another host answered first")
            else:  # A guest that had little time left proves nothing about the host.
                monitor.suspect(with_secret=False)
