"""An oslo.messaging driver that needs no broker: messages are files in a shared folder.

It is oslo.messaging's RabbitMQ driver on a kombu virtual transport, so calls, casts and fanouts
take their usual path. Select it with `transport_url = url(folder)`. Whoever can write to the folder
can send and receive. Messages do not expire and are not redelivered.
"""

import json
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from queue import Empty
from typing import Any
from urllib.parse import quote

import kombu.transport
from kombu.transport import virtual
from oslo_config import cfg
from oslo_messaging import TransportURL
from oslo_messaging._drivers.impl_rabbit import RabbitDriver

SCHEME = "metadata-proxy-demo"


def url(folder: Path) -> str:
    return f"{SCHEME}://{quote(str(folder.resolve()))}"


def _prefix(*parts: str) -> str:
    return "".join(f"{quote(part, safe='')}," for part in parts)


class FolderChannel(virtual.Channel):
    """Stores one file per message and one per binding. Atomic renames make locks unnecessary."""

    # Makes kombu share bindings through `_queue_bind`, for every type of exchange.
    supports_fanout = True

    def __init__(self, connection: Any, **kwargs: Any) -> None:
        super().__init__(connection, **kwargs)  # type: ignore[no-untyped-call]
        self._folder = Path(connection.client.virtual_host)
        # oslo.messaging registers a handler for returned messages here.
        self.events: defaultdict[str, set[Any]] = defaultdict(set)

    def _scratch(self) -> Path:
        return self._folder / f"scratch,{uuid.uuid4()}"

    def _publish_file(self, name: str, content: Any) -> None:
        draft = self._scratch()
        draft.write_text(json.dumps(content))
        draft.chmod(0o644)  # The reader may be another user.
        draft.rename(self._folder / name)

    def _files(self, *parts: str) -> Iterator[Path]:
        # This runs at every poll, and making a Path for each file of a long queue is slow.
        prefix = _prefix(*parts)
        names = sorted(name for name in os.listdir(self._folder) if name.startswith(prefix))
        return map(self._folder.joinpath, names)

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str | None, queue: str) -> None:
        self._publish_file(_prefix("binding", exchange, queue), [routing_key, pattern, queue])

    def _delete(self, queue: str, exchange: str, *args: Any, **kwargs: Any) -> None:
        (self._folder / _prefix("binding", exchange, queue)).unlink(missing_ok=True)
        self._purge(queue)

    def get_table(self, exchange: str) -> list[Any]:
        table = []
        for path in self._files("binding", exchange):
            try:
                table.append(json.loads(path.read_text()))
            except FileNotFoundError:
                continue  # The queue was deleted meanwhile.
        return table

    def _put(self, queue: str, message: Any, **kwargs: Any) -> None:
        order = f"{time.monotonic_ns():020}"
        self._publish_file(_prefix("message", queue, order, uuid.uuid4().hex), message)

    def _put_fanout(self, exchange: str, message: Any, routing_key: str, **kwargs: Any) -> None:
        for _, _, queue in self.get_table(exchange):
            self._put(queue, message)

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for path in self._files("message", queue):
            try:
                claimed = path.rename(self._scratch())
            except FileNotFoundError:
                continue  # Another consumer took it.
            message = json.loads(claimed.read_text())
            claimed.unlink()
            return message
        raise Empty

    def _purge(self, queue: str) -> int:
        messages = list(self._files("message", queue))
        for path in messages:
            path.unlink(missing_ok=True)
        return len(messages)


class FolderTransport(virtual.Transport):
    Channel = FolderChannel
    driver_type = driver_name = SCHEME
    polling_interval = 0.01
    implements = virtual.Transport.implements.extend(
        exchange_type=frozenset(["direct", "topic", "fanout"])
    )

    def verify_connection(self, connection: Any) -> bool:
        # After an error, oslo.messaging closes its channel. kombu would hand out that closed
        # channel again unless it sees that the connection is lost.
        return bool(self.channels)

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        # oslo.messaging notices a request to stop only between these calls, so keep them short.
        super().drain_events(connection, min(timeout or 0.1, 0.1))  # type: ignore[no-untyped-call]


kombu.transport.TRANSPORT_ALIASES[SCHEME] = f"{__name__}:FolderTransport"


class Driver(RabbitDriver):  # type: ignore[misc]
    def __init__(
        self,
        conf: cfg.ConfigOpts,
        url: TransportURL,
        default_exchange: str | None = None,
        allowed_remote_exmods: list[str] | None = None,
    ) -> None:
        # The base class appends the virtual host to "SCHEME://", and kombu parses the result.
        folder = "/" + quote(f"/{url.virtual_host}", safe="")
        kombu_url = TransportURL(conf, f"kombu+{SCHEME}", folder)
        super().__init__(conf, kombu_url, default_exchange, allowed_remote_exmods)
