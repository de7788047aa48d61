"""An RPC client for Neutron, with its own transport, whose calls always end at their deadline.

oslo.messaging's timeout covers only the wait for a reply: while the broker is away a call can
block without limit. So each call runs in a thread that its caller can walk away from, and the
number of such threads is bounded. Never make an RpcClient in a process that will fork.
"""

import concurrent.futures
import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import oslo_messaging
from amqp.exceptions import AMQPError
from kombu.exceptions import KombuError
from oslo_concurrency import lockutils
from oslo_config import cfg

from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamHealth
from metadata_proxy.sources.neutron import send_pool

MAX_CALLS = 48
# We wait this much longer than oslo.messaging does. Its timeout then means that Neutron did not
# reply, and ours that the broker is unreachable.
_GRACE_SECONDS = 0.5
_BROKER_ERRORS = (oslo_messaging.MessagingException, AMQPError, KombuError, OSError)


@dataclass(frozen=True)
class RpcMethod:
    """A method of Neutron's. `version` is the lowest that has it, so that old servers accept it.

    `refusals` are the exceptions by which it rejects its arguments. They do not count as outages.
    """

    name: str
    topic: str = "q-plugin"
    version: str = "1.0"
    refusals: tuple[str, ...] = ()
    server: str | None = None
    cast: bool = False


class Rejected(Unavailable):
    """Neutron ran the method, which raised or gave a reply that is of no use."""

    def __init__(self, reason: str) -> None:
        super().__init__("neutron", reason)


class ServerError(Rejected):
    """Neutron raised an exception that is none of the method's known refusals."""


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Rejected(f"{what} is not usable: {error!r}") from None


def _own_queue_names(conf: cfg.ConfigOpts, process: str) -> None:
    """Give this process its own counter for the names that `use_queue_manager` gives to queues.

    Processes that share a counter share its lock, and take each other's replies if one of them
    resets it. The counter is a file in /dev/shm that outlives us, so its name includes the user.
    """
    group = "oslo_messaging_rabbit"
    conf.set_default("processname", "metadata-proxy", group)
    conf.set_override("processname", f"{conf[group].processname}-{process}-{os.geteuid()}", group)
    lockutils.set_defaults("/dev/shm")


class RpcClient:
    """Calls Neutron, and tracks its health and the broker's. `process` is unique on the node.

    With `one_sender` it holds two connections to the broker at most: one to send, one for replies.
    """

    def __init__(self, conf: cfg.ConfigOpts, process: str, *, one_sender: bool = False) -> None:
        _own_queue_names(conf, process)
        self.transport = oslo_messaging.get_rpc_transport(conf)
        self._send_pool = send_pool.install(self.transport) if one_sender else None
        self.broker, self.server = UpstreamHealth("broker"), UpstreamHealth("neutron")
        # Only a retry moves a connection to another member of the cluster.
        others = len(oslo_messaging.TransportURL.parse(conf).hosts[1:])
        target = oslo_messaging.Target()
        self._rpc = oslo_messaging.get_rpc_client(self.transport, target, retry=others)
        self._permits = threading.BoundedSemaphore(MAX_CALLS)
        self._due: dict[object, float] = {}

    def call(
        self,
        method: RpcMethod,
        arguments: Mapping[str, object],
        timeout: float,
        request_id: str = "",
    ) -> Any:
        """Return Neutron's reply, or raise Unavailable. A call that failed may still run."""
        started = time.monotonic()
        if not self._permits.acquire(blocking=False):
            raise self.broker.failed(f"{MAX_CALLS} calls are still waiting", started)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._due[future] = started + timeout + _GRACE_SECONDS
        work = (future, method, arguments, timeout, request_id or f"req-{uuid.uuid4()}")
        try:
            threading.Thread(target=self._work, args=work, name=method.name, daemon=True).start()
        except RuntimeError as no_thread:
            self._release(future)
            raise Unavailable("agent", str(no_thread)) from None
        try:
            error = future.exception(timeout + _GRACE_SECONDS)
        except TimeoutError:
            raise self.broker.failed("unreachable or not responding", started) from None
        if error:
            raise self._explain(error, method, started)
        self.broker.answered()
        if not method.cast:
            self.server.answered()
        return future.result()

    def overdue_seconds(self) -> float:
        """How long the oldest abandoned call has been blocked inside the library."""
        return max(0, time.monotonic() - min(self._due.copy().values(), default=float("inf")))

    def _work(
        self,
        future: concurrent.futures.Future[Any],
        method: RpcMethod,
        arguments: Mapping[str, object],
        timeout: float,
        request_id: str,
    ) -> None:
        try:
            if self._send_pool:
                self._send_pool.set_deadline(time.monotonic() + timeout)
            rpc = self._rpc.prepare(
                topic=method.topic, server=method.server, version=method.version, timeout=timeout
            )
            send = rpc.cast if method.cast else rpc.call
            future.set_result(send(_admin_context(request_id), method.name, **arguments))
        except Exception as error:
            future.set_exception(error)
        finally:
            self._release(future)

    def _release(self, future: object) -> None:
        del self._due[future]
        self._permits.release()

    def _explain(self, error: BaseException, method: RpcMethod, started: float) -> Unavailable:
        if isinstance(error, oslo_messaging.MessagingTimeout):
            if self.broker.failed_at > started:
                # The broker may have lost the call, so the timeout says nothing about Neutron.
                return Unavailable("broker", f"failed during {method.name}")
            self.broker.answered()
            return self.server.failed(f"no reply to {method.name} in time", started)
        if isinstance(error, oslo_messaging.RemoteError):
            kind, detail = error.exc_type, error.value
        elif isinstance(error, _BROKER_ERRORS):
            return self.broker.failed(_first_line(error) or type(error).__name__, started)
        else:
            kind, detail = type(error).__name__, error  # A built-in exception is not wrapped.
        self.broker.answered()
        reason = f"{method.name} raised {kind}: {_first_line(detail)}"
        if kind in method.refusals:
            self.server.answered()
            return Rejected(reason)
        self.server.failed(reason, started)
        return ServerError(reason)


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].partition("\\n")[0][:200]


def _admin_context(request_id: str) -> dict[str, object]:
    """Without is_admin, Neutron finds nothing and reports no error."""
    return {
        "is_admin": True,
        "roles": ["admin", "member", "reader"],
        "request_id": request_id,
        "user": None,
        "user_id": None,
        "project_id": None,
        "auth_token": None,
    }
