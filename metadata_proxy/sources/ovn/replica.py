"""A live copy of chosen rows of one OVSDB database, kept by the `ovs` library on one thread."""

import contextlib
import math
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

PROBE_SECONDS = 2.5

_TICK_MILLISECONDS = 500
_LONGEST_BACKOFF_MILLISECONDS = 4000
# A connection is made, or moves to another server, within this time. Transactions wait that long.
_CONNECT_SECONDS = 2
# Once a transaction has waited this long, more would only pile up behind it.
_OVERDUE_SECONDS = 2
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

    def is_monitoring(self) -> bool:
        return bool(self._session.is_connected() and self.state == self.IDL_S_MONITORING)

    def is_settled(self) -> bool:
        """Whether the server has sent the rows for the latest conditions."""
        states = [table.condition_state for table in self.tables.values()]
        return all(each.new is None and each.requested is None for each in states)

    def wait(self, waiting: poller.Poller) -> None:
        """Unlike the library's version, this does not spin while a condition waits to be sent."""
        self._session.wait(waiting)
        self._session.recv_wait(waiting)


class _Sent(NamedTuple):
    transaction: idl.Transaction
    future: Future[None]
    at: float


class Replica:
    """`conditions` chooses the rows, and may depend on those copied so far.

    `rows` is None until the first complete copy, and keeps the last one during an outage. Both
    callbacks run on the thread that calls `run`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        database: Database,
        conditions: Callable[[Rows], Conditions],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        streams.set_up(endpoint.tls)
        self._endpoint, self._database = endpoint, database
        self._conditions, self._on_change = conditions, on_change
        self.rows: Rows | None = None
        self.is_connected = False
        self.health = UpstreamHealth(endpoint.peer)
        self._probe = UpstreamProbe([self.health], self._check)
        self._queued: queue.SimpleQueue[tuple[Sequence[Operation], Future[None]]]
        self._queued = queue.SimpleQueue()
        self._sent: list[_Sent] = []
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._connected_at, self._are_conditions_due = time.monotonic(), True

    def conditions_changed(self) -> None:
        self._are_conditions_due = True
        os.eventfd_write(self._wakeup, 1)

    def transact(self, operations: Sequence[Operation], seconds: float) -> None:
        """Run a transaction, and wait until `rows` is at least as new as it. Raises Unavailable."""
        future: Future[None] = futures.uncancellable()
        self._queued.put((operations, future))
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
        while True:
            # A new Idl also forgets a cluster's log index, which falls if the cluster is rebuilt.
            with contextlib.closing(_Idl(self._endpoint, self._database)) as connection:
                self._follow(connection)
            self._disconnected()

    def _follow(self, connection: _Idl) -> None:
        """Keep `rows` current, until the server has not been in step for the endpoint's timeout."""
        in_step_at, seen, copy = time.monotonic(), 0, self.rows or {}
        self._set_conditions(connection, copy)
        while time.monotonic() < in_step_at + self._endpoint.timeout:
            connection.run()
            if connection.is_monitoring() and connection.change_seqno != seen:
                seen, copy = connection.change_seqno, self._copy(connection)
                self._are_conditions_due = True
            if self._are_conditions_due:
                self._set_conditions(connection, copy)
            if connection.is_monitoring():
                connection.send_cond_change()
                self._connected_at = time.monotonic()
                if connection.is_settled():
                    self._publish(copy)
                    in_step_at = self._sent[0].at if self._sent else time.monotonic()
            else:
                self._disconnected()
            self._send_queued(connection)
            self._block(connection)

    def _set_conditions(self, connection: _Idl, copy: Rows) -> None:
        self._are_conditions_due = False
        for table, clauses in self._conditions(copy).items():
            connection.cond_change(table, clauses)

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

    def _send_queued(self, connection: _Idl) -> None:
        is_connected, now = connection.is_monitoring(), time.monotonic()
        if not (is_connected or self.health.problem):
            return  # The connection may be about to be made.
        while not self._queued.empty():
            operations, future = self._queued.get()
            if not is_connected:
                self._fail(future, self.health.problem or "")
            elif now > min((each.at for each in self._sent), default=math.inf) + _OVERDUE_SECONDS:
                self._fail(future, f"no answer for {now - self._sent[0].at:.0f} s")
            else:
                transaction = idl.Transaction(connection)
                for operation in operations:
                    transaction.add_op(operation)
                transaction.commit()
                self._sent.append(_Sent(transaction, future, now))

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
