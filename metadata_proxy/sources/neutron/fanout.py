"""Listen to Neutron's fanouts of changed objects. They can be lost or late, so are only hints.

oslo.messaging's RPC server takes a connection, two threads and three queues for each topic. So this
module consumes the fanout queues through the library's RabbitMQ driver, all on one connection.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

from oslo_messaging._drivers import common as driver_common

from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.listener import consuming_channel
from metadata_proxy.sources.neutron.parsing import DATA, FanoutEvent, parse_event

LOG = logging.getLogger(__name__)

BULK_PULL = RpcMethod("bulk_pull", version="1.1")
# An upgraded Neutron sends on new topics without notice, so the topics are checked this often.
TOPIC_CHECK_SECONDS = 3600
_CLOSE_SECONDS = 3
# The listener's thread notices a new topic, or a request to close, within this time.
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 1

OnEvent = Callable[[FanoutEvent], None]


def topic(client: RpcClient, kind: str, sample_id: str, seconds: float) -> str | None:
    """Return the fanout topic for a kind of object, or None if the sample has been deleted.

    The topic contains the server's version of that kind, which we learn by pulling one object.
    """
    arguments = {"resource_type": kind, "version": None, "filter_kwargs": {"id": [sample_id]}}
    reply = client.call(BULK_PULL, arguments, seconds)
    with parsing(f"the {kind} that was pulled"):
        return f"neutron-vo-{kind}-{reply[0]['versioned_object.version']}" if reply else None


class FanoutListener:
    """Calls `on_event` for each fanout, from the one thread that may use its connection."""

    def __init__(self, client: RpcClient, on_event: OnEvent) -> None:
        self._client, self._on_event = client, on_event
        self._thread = threading.Thread(target=self._run, name="fanout consumer", daemon=True)
        self._wanted: frozenset[str] = frozenset()
        self._bound: frozenset[str] = frozenset()
        self._bound_changed = threading.Condition()
        self._closing, self._reconnected = threading.Event(), threading.Event()
        self._connection: Any = None
        self._channel: Any = None

    def subscribe(self, sample_ids: Mapping[str, str], seconds: float) -> bool:
        """Subscribe to each kind, given a sample id for each. Returns whether a topic is new.

        Blocks until the broker has our queues. Only one thread may call it.
        """
        topics = {topic(self._client, kind, each, seconds) for kind, each in sample_ids.items()}
        if not (new := {each for each in topics if each} - self._wanted):
            return False
        self._wanted |= new
        if not self._thread.ident:
            self._thread.start()
        with self._bound_changed:
            return self._bound_changed.wait_for(lambda: self._bound == self._wanted)

    def close(self) -> None:
        """Delete our queues, which would collect the whole cloud's events until they expire."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)

    def kinds(self) -> set[str]:
        return {name.split("-")[2] for name in self._bound}

    def wait_for_reconnect(self, seconds: float) -> bool:
        """Return whether there was a reconnect since the last call, which may have lost events."""
        if reconnected := self._reconnected.wait(seconds):
            self._reconnected.clear()
        return reconnected

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                self._bind_new_topics()
                self._consume()
            except Exception as error:
                LOG.warning("Cannot receive Neutron's fanout notifications: %r", error)
                self._closing.wait(_RETRY_SECONDS)
        # If the broker is down, the queues are left to expire.
        with contextlib.suppress(Exception):
            self._delete_queues()

    def _delete_queues(self) -> None:
        # Deleting a queue that is still consumed would fail the deletion of the next one.
        for consumer, tag in self._connection.connection._consumers.items():
            consumer.cancel(tag)
        self._connection.close()

    def _bind_new_topics(self) -> None:
        if not self._connection:
            driver = self._client.transport._driver
            self._connection = driver._get_connection(driver_common.PURPOSE_LISTEN)
        connection = self._connection.connection
        # The topics are sorted because oslo.messaging's queue manager numbers queues by order.
        for name in sorted(self._wanted - self._bound):
            before = connection.channel
            try:
                connection.declare_fanout_consumer(name, self._on_message)
            finally:
                if connection.channel is not before:
                    # If it reconnects here, the library does not resume the earlier consumers.
                    connection._new_tags = set(connection._consumers.values())
            LOG.info("Listening to %s", name)
            self._channel = self._channel or connection.channel
            with self._bound_changed:
                self._bound |= {name}
                self._bound_changed.notify()

    def _consume(self) -> None:
        with contextlib.suppress(driver_common.Timeout):
            self._connection.consume(timeout=_POLL_SECONDS)
        if (channel := consuming_channel(self._connection)) not in (None, self._channel):
            self._channel = channel
            self._reconnected.set()

    def _on_message(self, message: Any) -> None:
        """If this raises, the library logs the error and discards the message."""
        for each in message["args"]["resource_list"]:
            self._on_event(parse_event(each["versioned_object.name"], each[DATA]))
        message.acknowledge()
