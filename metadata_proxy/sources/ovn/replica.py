"""A live copy of chosen rows of one OVSDB database, kept by the `ovs` library on one thread."""

import contextlib
import os
import queue
import select
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ovs import poller
from ovs.db import idl

from metadata_proxy.runtime import futures
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamHealth, UpstreamProbe
from metadata_proxy.sources.ovn import client, streams
from metadata_proxy.sources.ovn.endpoints import Endpoint
from metadata_proxy.sources.ovn.schema import Clause, Database, Operation, Rows

# The rows to copy, by table. A row must meet one of the clauses; a table not named is copied whole.
Conditions = Mapping[str, list[Clause]]
# Chooses the rows, given those copied so far.
Choice = Callable[[Rows], Conditions]

PROBE_SECONDS = 2.5

_TICK_MILLISECONDS = 500
_LONGEST_BACKOFF_MILLISECONDS = 4000
# A connection is made, or moves to another server, within this time. Transactions wait that long.
_CONNECT_SECONDS = 2
# Once a request has waited this long, more would only pile up behind it.
_OVERDUE_SECONDS = 2
# After this long, another server is tried if there is one. The time doubles with each such move,
# so that servers that are only slow get to answer.
_PATIENCE_SECONDS = 10
# ovsdb-server sends all earlier changes ahead of a reply, so even this brings a copy up to date.
_NO_CHANGE: Operation = {"op": "comment", "comment": ""}


class _Idl(idl.Idl):  # type: ignore[misc]
    """Adds what the library keeps private."""

    def __init__(self, endpoint: Endpoint, database: Database) -> None:
        wanted = idl.SchemaHelper(schema_json=database.schema())
        wanted.register_all()
        remotes = ",".join(endpoint.remotes)
        # Any member of a cluster will do, and so will a relay.
        super().__init__(remotes, wanted, endpoint.probe_milliseconds, leader_only=False)
        self._session.reconnect.set_backoff(1000, _LONGEST_BACKOFF_MILLISECONDS)

    def has_server(self) -> bool:
        return bool(self._session.is_connected())

    def is_monitoring(self) -> bool:
        return self.has_server() and bool(self.state == self.IDL_S_MONITORING)

    def set_conditions(self, conditions: Conditions) -> None:
        for table, clauses in conditions.items():
            self.cond_change(table, clauses)
        if self.is_monitoring():
            self.send_cond_change()

    def is_settled(self) -> bool:
        """Whether the server has sent the rows for the latest conditions."""
        states = [table.condition_state for table in self.tables.values()]
        return all(each.new is None and each.requested is None for each in states)

    def wait(self, waiting: poller.Poller) -> None:
        """Unlike the library's version, this does not spin while a condition waits to be sent."""
        self._session.wait(waiting)
        self._session.recv_wait(waiting)


class _Queued(NamedTuple):
    operations: Sequence[Operation]
    future: Future[None]
    deadline: float


class _Sent(NamedTuple):
    transaction: idl.Transaction
    future: Future[None]
    at: float


class Replica:
    """`rows` is None until the first complete copy, and keeps the last one during an outage.

    `choice` and `on_change` run on the thread that calls `run`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        database: Database,
        choice: Choice,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        streams.set_up(endpoint.tls)
        self._endpoint, self._database = endpoint, database
        self._choice, self._on_change = choice, on_change
        self.rows: Rows | None = None
        self.is_connected = False
        self.health = UpstreamHealth(endpoint.peer)
        self._probe = UpstreamProbe([self.health], self._check)
        self._queued: queue.SimpleQueue[_Queued] = queue.SimpleQueue()
        self._sent: list[_Sent] = []
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._connected_at = self._in_step_at = self._dialled_at = 0.0
        self._patience = _PATIENCE_SECONDS

    def choose(self, choice: Choice) -> None:
        """Copy other rows. A transaction that is started after this call waits for them."""
        self._choice = choice
        os.eventfd_write(self._wakeup, 1)

    def transact(self, operations: Sequence[Operation], seconds: float) -> None:
        """Run a transaction, and wait until `rows` is at least as new as it. Raises Unavailable."""
        future: Future[None] = futures.uncancellable()
        self._queued.put(_Queued(operations, future, time.monotonic() + seconds))
        os.eventfd_write(self._wakeup, 1)
        try:
            future.result(seconds)
        except TimeoutError:
            raise Unavailable(self._endpoint.peer, f"no answer within {seconds:g} s") from None

    def catch_up(self, seconds: float) -> None:
        """Wait until `rows` has every change that the server had before this call."""
        self.transact([_NO_CHANGE], seconds)

    def problems(self) -> dict[str, str]:
        """Say why the copy is not current, under the peer's name. It may probe the server."""
        return self._probe.problems()

    def _check(self) -> None:
        asked_at = time.monotonic()
        try:
            self.catch_up(PROBE_SECONDS)
        except Unavailable as error:
            raise self.health.failed(self._cause() or error.reason, asked_at) from None

    def _cause(self) -> str | None:
        """Find out why there is no connection, by making one that reports its errors."""
        if self.is_connected:
            return None
        # No row has the nil UUID, but a column that the server lacks still fails the search.
        nothing = [[["_uuid", "==", ["uuid", "00000000-0000-0000-0000-000000000000"]]]]
        searches = dict.fromkeys(self._database.tables, nothing)
        try:
            client.select(self._endpoint, self._database, searches, PROBE_SECONDS)
        except Unavailable as error:
            return error.reason
        return None

    def run(self) -> None:
        self._connected_at = time.monotonic()
        while True:
            # A new Idl also forgets a cluster's log index, which falls if the cluster is rebuilt.
            with contextlib.closing(_Idl(self._endpoint, self._database)) as connection:
                self._follow(connection)
            self._disconnected()

    def _follow(self, connection: _Idl) -> None:
        """Keep `rows` current, until the server has not been in step for the endpoint's timeout."""
        self._in_step_at = time.monotonic()
        choice, seen, copy = self._choice, 0, self.rows or {}
        connection.set_conditions(choice(copy))
        while time.monotonic() < self._in_step_at + self._endpoint.timeout:
            connection.run()
            if connection.is_monitoring():
                self._connected_at = time.monotonic()
                if connection.change_seqno != seen:
                    seen, copy = connection.change_seqno, self._copy(connection)
                    connection.set_conditions(choice(copy))
                connection.send_cond_change()
                if connection.is_settled():
                    self._publish(copy)
                    self._in_step_at = self._sent[0].at if self._sent else time.monotonic()
            else:
                self._disconnected()
            due = self._take_queued(connection)
            # A new choice waits for the last one's rows. Otherwise, while ports come faster than
            # the server answers, no copy would ever be complete.
            is_loading = connection.is_monitoring() and not connection.is_settled()
            if choice is not self._choice and not is_loading:
                connection.set_conditions((choice := self._choice)(copy))
            self._send(connection, due)
            self._leave_silent_server(connection)
            self._block(connection)

    def _copy(self, connection: _Idl) -> Rows:
        return {
            table: [
                {"_uuid": key, **{name: getattr(row, name) for name in columns}}
                for key, row in connection.tables[table].rows.items()
            ]
            for table, columns in self._database.tables.items()
        }

    def _publish(self, copy: Rows) -> None:
        if copy is not self.rows or not self.is_connected:
            self.rows, self.is_connected = copy, True
            self.health.answered()
            self._on_change()
        for each in [*self._sent]:
            if (status := each.transaction.commit()) == idl.Transaction.INCOMPLETE:
                continue
            self._sent.remove(each)
            self.health.answered()
            self._patience = _PATIENCE_SECONDS
            if status == idl.Transaction.SUCCESS:
                each.future.set_result(None)
            else:
                self._fail(each.future, f"it refused a change: {each.transaction.get_error()}")

    def _disconnected(self) -> None:
        self.is_connected = False
        while self._sent:
            self._fail(self._sent.pop().future, "the connection was lost")
        now = time.monotonic()
        if not self.health.problem and now > self._connected_at + _CONNECT_SECONDS:
            self.health.failed(f"no connection to {', '.join(self._endpoint.remotes)}", now)

    def _take_queued(self, connection: _Idl) -> list[_Queued]:
        """Return the transactions that can be sent now, and fail those that would wait in vain."""
        now = time.monotonic()
        if not connection.is_monitoring():
            problem = self.health.problem  # Without one, the connection may be about to be made.
        elif now > self._in_step_at + _OVERDUE_SECONDS:
            problem = f"no answer for {now - self._in_step_at:.0f} s"
        else:
            problem = None
        if not (problem or (connection.is_monitoring() and connection.is_settled())):
            return []
        taken = [self._queued.get() for _ in range(self._queued.qsize())]
        if not problem:
            return [each for each in taken if now < each.deadline]
        for each in taken:
            self._fail(each.future, problem)
        return []

    def _send(self, connection: _Idl, due: Sequence[_Queued]) -> None:
        for operations, future, _ in due:
            transaction = idl.Transaction(connection)
            for operation in operations:
                transaction.add_op(operation)
            transaction.commit()
            self._sent.append(_Sent(transaction, future, time.monotonic()))

    def _leave_silent_server(self, connection: _Idl) -> None:
        """The library's probes take two minutes to notice a server that hangs or has lost power."""
        now = time.monotonic()
        if not connection.has_server() or len(self._endpoint.remotes) == 1:
            self._dialled_at = now
        elif now > max(self._in_step_at, self._dialled_at) + self._patience:
            self._dialled_at, self._patience = now, 2 * self._patience
            connection.force_reconnect()

    def _fail(self, future: Future[None], reason: str) -> None:
        future.set_exception(Unavailable(self._endpoint.peer, reason))

    def _block(self, connection: _Idl) -> None:
        waiting = poller.Poller()
        connection.wait(waiting)
        waiting.fd_wait(self._wakeup, select.POLLIN)
        waiting.timer_wait(_TICK_MILLISECONDS)
        waiting.block()
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
