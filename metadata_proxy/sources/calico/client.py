"""Read etcd through its JSON API, from whichever of its servers works.

In that API, keys and values are base64, integers are strings, and empty fields are left out.
"""

import base64
import contextlib
import http.client
import json
import math
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from metadata_proxy.runtime import futures
from metadata_proxy.runtime.upstream_health import UpstreamHealth
from metadata_proxy.sources.calico.settings import EtcdSettings

Result = TypeVar("Result")

PAGE_KEYS = 200
# A page of real endpoints has about 200 KiB.
MAX_REPLY_BYTES = 32 * 2**20
# The last five are from a reply that is not what the API promises.
FAULTS = (
    *(OSError, http.client.HTTPException),
    *(ValueError, LookupError, TypeError, AttributeError, RecursionError),
)

_TOKEN = re.compile(r"[\x21-\x7e]+")
_MESSAGE_CHARACTERS, _LOGIN_SECONDS = 200, 300
# With this, a member that has lost its cluster fails a request, or ends a watch, at once.
_HEADERS = {"Content-Type": "application/json", "Grpc-Metadata-Hasleader": "true"}


class Refused(OSError):
    """etcd has answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"status {status}: {message[:_MESSAGE_CHARACTERS]!r}")
        self.status = status


class Server(NamedTuple):
    """One address of a host in `etcd_host`."""

    host: str
    address: str

    def __str__(self) -> str:
        return self.host if self.host == self.address else f"{self.host} ({self.address})"


class KeyValue(NamedTuple):
    key: str
    revision: int
    value: bytes

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "KeyValue":
        key, value = (base64.b64decode(each) for each in (raw["key"], raw.get("value", "")))
        return cls(key.decode(errors="backslashreplace"), int(raw["mod_revision"]), value)


def prefix_range(prefix: str) -> dict[str, str]:
    start = prefix.encode()
    return {"key": _base64(start), "range_end": _base64(start[:-1] + bytes([start[-1] + 1]))}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"its reply is not etcd's ({type(error).__name__}); check etcd_port and the TLS options"


class _Connection(http.client.HTTPConnection):
    """It goes to one address, again if a proxy in front of etcd has closed it."""

    def __init__(self, server: Server, settings: EtcdSettings) -> None:
        super().__init__(server.host, settings.port)
        self._address, self._tls = server.address, settings.tls

    def connect(self) -> None:
        plain = socket.create_connection((self._address, self.port), self.timeout)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = self._tls.wrap_socket(plain, server_hostname=self.host) if self._tls else plain


class Session:
    """One connection, on which every read sees the same `revision`. Its methods raise FAULTS.

    etcd's first read is linearizable, so that revision has every write made before the session.
    """

    def __init__(self, etcd: "EtcdClient", server: Server, patience: float, end: float) -> None:
        self.server, self.revision, self.cluster_id = server, 0, ""
        self._etcd, self._patience, self._end = etcd, patience, end
        self._http = _Connection(server, etcd.settings)

    def close(self) -> None:
        self._http.close()

    def _timeout(self) -> float:
        if (left := self._end - time.monotonic()) <= 0:
            raise TimeoutError
        return min(self._patience, left)

    def post(self, path: str, body: object, token: str) -> http.client.HTTPResponse:
        """Send a request, and return its reply once the status is 200."""
        self._http.timeout = self._timeout()
        login = {"Authorization": token} if token else {}
        self._http.request("POST", path, json.dumps(body).encode(), _HEADERS | login)
        self.socket: socket.socket = self._http.sock
        self.socket.settimeout(self._timeout())
        if (reply := self._http.getresponse()).status == 200:
            return reply
        message = self._read(reply).decode(errors="replace")
        with contextlib.suppress(*FAULTS):
            message = str(json.loads(message)["message"])
        raise Refused(reply.status, message)

    def _read(self, reply: http.client.HTTPResponse) -> bytes:
        data = bytearray()
        with reply:
            while part := reply.read1(2**16):
                data += part
                self._timeout()
                if len(data) > MAX_REPLY_BYTES:
                    raise OSError(f"its reply is longer than {MAX_REPLY_BYTES} bytes")
        return bytes(data)

    def new_token(self) -> str:
        """Log in. The token is empty if etcd needs none."""
        settings = self._etcd.settings
        login = {"name": settings.username, "password": settings.password}
        try:
            token = json.loads(self._read(self.post("/v3/auth/authenticate", login, "")))["token"]
        except Refused as error:
            if "authentication is not enabled" not in str(error):
                raise
            return ""
        if not _TOKEN.fullmatch(token):
            raise ValueError("not a token")
        return str(token)

    def _range(self, request: Mapping[str, object]) -> Any:
        def ask() -> Any:
            body = {**request, "revision": self.revision}
            return json.loads(self._read(self.post("/v3/kv/range", body, self._etcd.token)))

        token = self._etcd.token
        try:
            reply = ask()
        except Refused as error:
            # A missing token gets 400, an expired one 401, and one from before a new role 403.
            if not self._etcd.settings.username or error.status not in (400, 401, 403):
                raise
            if self._etcd.token == token:
                self._etcd.log_in(self.server).result(self._timeout())
            reply = ask()
        if not self.revision:
            header = reply["header"]
            self.revision, self.cluster_id = int(header["revision"]), header["cluster_id"]
        return reply

    def count(self, prefix: str) -> int:
        return int(self._range({**prefix_range(prefix), "count_only": True}).get("count", 0))

    def get(self, key: str) -> list[KeyValue]:
        return [*map(KeyValue.parse, self._range({"key": _base64(key.encode())}).get("kvs", ()))]

    def scan(self, prefix: str, *, keys_only: bool = False) -> Iterator[KeyValue]:
        request = {**prefix_range(prefix), "limit": PAGE_KEYS, "keys_only": keys_only}
        while True:
            reply = self._range(request)
            yield from map(KeyValue.parse, reply.get("kvs", ()))
            if not reply.get("more"):
                return
            request["key"] = _base64(base64.b64decode(reply["kvs"][-1]["key"]) + b"\0")


class EtcdClient:
    """Thread-safe. It stays with one server until that fails, and hosts choose different ones."""

    def __init__(self, settings: EtcdSettings) -> None:
        self.settings, self.token = settings, ""
        self.health = UpstreamHealth("etcd")
        self._failed_at: dict[Server, float] = {}
        self._logins: dict[Server, Future[None]] = {}
        self._lock = threading.Lock()

    def log_in(self, server: Server) -> Future[None]:
        """Get a new token, or join the login that is under way.

        etcd spends some 70 ms on each password, even if its client has given up. If hosts repeated
        their slow logins, a restarted etcd would never catch up. So a login outlasts its read.
        """
        with self._lock:
            if not (login := self._logins.get(server)) or login.done():
                login = self._logins[server] = futures.uncancellable()
                threading.Thread(
                    None, self._log_in, "etcd login", [server, login], daemon=True
                ).start()
            return login

    def _log_in(self, server: Server, login: Future[None]) -> None:
        session = Session(self, server, _LOGIN_SECONDS, time.monotonic() + _LOGIN_SECONDS)
        try:
            with contextlib.closing(session):
                self.token = session.new_token()
            login.set_result(None)
        except FAULTS as error:
            login.set_exception(error)

    def servers(self, faults: list[str]) -> list[Server]:
        """List the servers, the best first. A host that has no address is added to `faults`."""
        found = set()
        for host in self.settings.hosts:
            try:
                entries = socket.getaddrinfo(host, self.settings.port, type=socket.SOCK_STREAM)
                found |= {Server(host, str(entry[4][0])) for entry in entries}
            except OSError as error:
                faults.append(f"{host}: {describe(error)}")
        # Python's hash of a string differs from one process to the next.
        return sorted(found, key=lambda each: (self._failed_at.get(each, -math.inf), hash(each)))

    def note_failure(self, server: Server) -> None:
        self._failed_at[server] = time.monotonic()

    def read(self, work: Callable[[Session], Result], seconds: float) -> Result:
        """Do the work on the first server on which it succeeds. Raises Unavailable."""
        began, faults = time.monotonic(), list[str]()
        servers = self.servers(faults)
        for server in servers:
            try:
                # A frozen server may use up only its share of the time.
                session = Session(self, server, seconds / len(servers), began + seconds)
                with contextlib.closing(session):
                    result = work(session)
            except FAULTS as error:
                self.note_failure(server)
                faults.append(f"{server}: {describe(error)}")
            else:
                self.health.answered()
                return result
        raise self.health.failed("; ".join(sorted(faults)), began)
