"""Select rows on a short connection, for `check`, for searches and to name an outage's cause.

The `ovs` library reduces every failure to an errno, which cannot tell a wrong CA from a full disk.
"""

import contextlib
import json
import random
import socket
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ovs.db import data, types

from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn.endpoints import Endpoint, host_and_port
from metadata_proxy.sources.ovn.schema import STRING, Clause, Database, Operation, Row, Rows

_SERVER = Database("_Server", {"Database": {"model": STRING, "connected": "boolean"}})
_CUT_OFF = {"clustered": "its cluster", "relay": "the database that it relays"}
_CLOSED_HINTS = {
    "tcp": ", and may expect ssl:",
    "ssl": ", and may expect tcp: or refuse ovn_sb_certificate",
}
_TLS_ALERT = b"\x15"

NO_ROW: Clause = ["_uuid", "==", ["uuid", "00000000-0000-0000-0000-000000000000"]]

# For each table, the searches to run. A row must meet all the clauses of one search.
Searches = Mapping[str, Sequence[Sequence[Clause]]]


def select(endpoint: Endpoint, database: Database, searches: Searches, seconds: float) -> Rows:
    """Ask the servers in turn, until one answers. Raises Unavailable."""
    failures, remotes = [], endpoint.remotes
    for remote in random.sample(remotes, len(remotes)):
        try:
            return select_at(remote, endpoint, database, searches, seconds / len(remotes))
        except Unavailable as error:
            failures.append(error.reason)
    raise Unavailable(endpoint.peer, "; ".join(sorted(failures)))


def select_at(
    remote: str, endpoint: Endpoint, database: Database, searches: Searches, seconds: float
) -> Rows:
    """Ask one server. Raises Unavailable, also if the server's rows may be out of date."""
    deadline = time.monotonic() + seconds
    with _session(remote, endpoint, seconds) as connection:
        named = {"Database": [[["name", "==", database.name]]]}
        if not (served := _select(connection, _SERVER, named, deadline)["Database"]):
            raise OSError(f"it has no database {database.name}")
        if not served[0]["connected"]:
            raise OSError(f"it is cut off from {_CUT_OFF.get(served[0]['model'], 'its peers')}")
        return _select(connection, database, searches, deadline)


def refusal(
    remote: str, endpoint: Endpoint, database: Database, operation: Operation, seconds: float
) -> str | None:
    """Find out why a server would refuse a change, in a transaction that is always aborted."""
    deadline = time.monotonic() + seconds
    with _session(remote, endpoint, seconds) as connection:
        return _error(_transact(connection, database, [operation, {"op": "abort"}], deadline)[:1])


@contextlib.contextmanager
def _session(remote: str, endpoint: Endpoint, seconds: float) -> Iterator[socket.socket]:
    """Connect, and turn every failure in the block into Unavailable."""
    try:
        with _connect(remote, endpoint, max(0.001, seconds)) as connection:
            yield connection
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise Unavailable(endpoint.peer, f"{remote}: {_reason(error, remote, seconds)}") from None


def _reason(error: Exception, remote: str, seconds: float) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer within {max(0, seconds):.1f} s"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate fails the check against ovn_sb_ca_cert ({error.verify_message})"
    if isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason):
        return f"it refuses ovn_sb_certificate ({error.reason.lower().replace('_', ' ')})"
    if isinstance(error, ssl.SSLError | ConnectionResetError | BrokenPipeError):
        return f"it closed the connection{_CLOSED_HINTS.get(remote.partition(':')[0], '')}"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return "it is not an OVSDB server"


def _connect(remote: str, endpoint: Endpoint, seconds: float) -> socket.socket:
    kind, _, suffix = remote.partition(":")
    with contextlib.ExitStack() as on_failure:
        if kind == "unix":
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(seconds)
            connection.connect(suffix)
        else:
            connection = socket.create_connection(host_and_port(suffix), seconds)
            on_failure.enter_context(connection)
        if kind == "ssl" and endpoint.tls:
            connection = endpoint.tls.context().wrap_socket(connection)
        on_failure.pop_all()
    return connection


def _select(
    connection: socket.socket, database: Database, searches: Searches, deadline: float
) -> Rows:
    operations: list[dict[str, Any]] = [
        {"op": "select", "table": name, "where": each, "columns": ["_uuid", *database.tables[name]]}
        for name, listed in searches.items()
        for each in listed
    ]
    results = _transact(connection, database, operations, deadline)
    if error := _error(results):
        raise OSError(f"it refuses the search: {error}")
    found: dict[str, dict[str, Row]] = {table: {} for table in searches}
    for operation, result in zip(operations, results, strict=True):
        columns = database.tables[table := operation["table"]]
        found[table] |= {raw["_uuid"][1]: _row(raw, columns) for raw in result["rows"]}
    return {table: [*rows.values()] for table, rows in found.items()}


def _transact(
    connection: socket.socket, database: Database, operations: Sequence[Operation], deadline: float
) -> list[Any]:
    request = {"id": 0, "method": "transact", "params": [database.name, *operations]}
    connection.sendall(json.dumps(request).encode())
    reply = _receive(connection, deadline)
    if error := _error([reply]):
        raise OSError(f"it refuses the request: {error}")
    return list(reply["result"])


def _error(results: Iterable[Row | None]) -> str | None:
    failed = (each for each in results if each and each.get("error"))
    return next((str(each.get("details") or each["error"]) for each in failed), None)


def _receive(connection: socket.socket, deadline: float) -> dict[str, Any]:
    received = bytearray()
    while True:
        connection.settimeout(max(0.001, deadline - time.monotonic()))
        received += (more := connection.recv(2**20))
        if not more or received.startswith(_TLS_ALERT):
            raise ConnectionResetError
        if not received.startswith(b"{"):
            raise ValueError
        with contextlib.suppress(ValueError):  # A reply is complete when it parses as JSON.
            if more.rstrip().endswith(b"}"):
                return dict(json.loads(received))


def _row(raw: Row, columns: Mapping[str, Any]) -> Row:
    return {
        name: data.Datum.from_json(types.Type.from_json(kind), raw[name]).to_python(lambda v, _: v)
        for name, kind in {"_uuid": "uuid", **columns}.items()
    }
