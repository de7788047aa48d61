"""Receive Neutron's casts on one topic, in the order sent."""

import threading
import time
from typing import Any

import oslo_messaging

from metadata_proxy.sources.neutron.client import RpcClient

_LOOK_SECONDS = 0.5


class RpcListener:
    def __init__(self, client: RpcClient, topic: str, host: str, endpoint: object) -> None:
        target = oslo_messaging.Target(topic=topic, server=host)
        self._server = oslo_messaging.get_rpc_server(client.transport, target, [endpoint])
        self._channel: Any = None
        self.listening = threading.Event()

    def start(self) -> None:
        """Blocks until the broker has our queues."""
        self._server.start(override_pool_size=1)
        self._context = self._server.listener._poll_style_listener.conn
        while (channel := self._current_channel()) is None:
            time.sleep(0.01)
        self._channel = channel
        self.listening.set()

    def close(self) -> None:
        """Can block for as long as the broker is away."""
        self._server.stop()
        self._server.listener.cleanup()  # As wait() would, after a second spent on idle threads.

    def wait_for_reconnect(self, seconds: float) -> bool:
        """Whether we listen on a new connection since last asked, so casts may have been lost."""
        deadline = time.monotonic() + seconds
        while (channel := self._current_channel()) in (None, self._channel):
            if time.monotonic() >= deadline:
                return False
            time.sleep(min(seconds, _LOOK_SECONDS))
        self._channel = channel
        return True

    def _current_channel(self) -> Any:
        """oslo.messaging tells nobody of a reconnect. None until the queues are consumed again."""
        if not (connection := self._context.connection):  # Closed.
            return None
        channel = connection.channel
        return None if connection._new_tags else channel
