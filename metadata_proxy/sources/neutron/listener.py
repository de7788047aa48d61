"""Receive Neutron's casts on one topic, in the order sent."""

import threading
import time
from typing import Any

import oslo_messaging

from metadata_proxy.sources.neutron.client import RpcClient

_LOOK_SECONDS = 0.5


def consuming_channel(context: Any) -> Any:
    """Return a connection's AMQP channel, or None while it reconnects. The library has no hook."""
    if not (connection := context.connection):  # Closed.
        return None
    channel = connection.channel
    return None if connection._new_tags else channel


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
        while (channel := consuming_channel(self._context)) is None:
            time.sleep(0.01)
        self._channel = channel
        self.listening.set()

    def wait_for_reconnect(self, seconds: float) -> bool:
        """Return whether there was a reconnect since the last call, which may have lost casts."""
        deadline = time.monotonic() + seconds
        while (channel := consuming_channel(self._context)) in (None, self._channel):
            if time.monotonic() >= deadline:
                return False
            time.sleep(min(seconds, _LOOK_SECONDS))
        self._channel = channel
        return True
