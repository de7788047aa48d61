"""Listen to Neutron's fanouts of changed objects. They can be lost or late, so are only hints."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import oslo_messaging

from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.listener import RpcListener
from metadata_proxy.sources.neutron.parsing import DATA, FanoutEvent, parse_event

BULK_PULL = RpcMethod("bulk_pull", version="1.1")
# An upgraded Neutron sends on new topics without notice, so the topics are checked this often.
TOPIC_CHECK_SECONDS = 3600
_CLOSE_SECONDS = 3

OnEvent = Callable[[FanoutEvent], None]


def topic(client: RpcClient, kind: str, sample_id: str, seconds: float) -> str | None:
    """Return the fanout topic for a kind of object, or None if the sample has been deleted.

    The topic contains the server's version of that kind, which we learn by pulling one object.
    """
    arguments = {"resource_type": kind, "version": None, "filter_kwargs": {"id": [sample_id]}}
    reply = client.call(BULK_PULL, arguments, seconds)
    with parsing(f"the {kind} that was pulled"):
        return f"neutron-vo-{kind}-{reply[0]['versioned_object.version']}" if reply else None


class _FanoutEndpoint:
    target = oslo_messaging.Target(version="1.1")

    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = on_event

    def push(self, context: object, resource_list: Sequence[Any], event_type: str) -> None:
        for each in resource_list:
            self._on_event(parse_event(each["versioned_object.name"], each[DATA]))


class FanoutListener:
    """Calls `on_event` for each fanout. `server` names its queues, and so must be unique."""

    def __init__(self, client: RpcClient, server: str, on_event: OnEvent) -> None:
        self._client, self._server, self._endpoint = client, server, _FanoutEndpoint(on_event)
        self._listeners: dict[str, RpcListener] = {}

    def subscribe(self, sample_ids: Mapping[str, str], seconds: float) -> bool:
        """Subscribe to each kind, given a sample id for each. Returns whether a topic is new."""
        topics = {topic(self._client, kind, each, seconds) for kind, each in sample_ids.items()}
        new = {each for each in topics if each and each not in self._listeners}
        for name in sorted(new):  # oslo.messaging's queue manager numbers queues by order.
            listener = RpcListener(self._client, name, self._server, self._endpoint)
            listener.start()
            self._listeners[name] = listener
        return bool(new)

    def close(self) -> None:
        """Delete our queues, which would collect the whole cloud's events until they expire."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        for name, listener in list(self._listeners.items()):
            (closing := threading.Thread(target=listener.close, daemon=True)).start()
            # An idle listener takes up to 5 s to notice a stop, so an empty push wakes it.
            wake = RpcMethod("push", name, "1.1", server=self._server, cast=True)
            while closing.is_alive() and (left := deadline - time.monotonic()) > 0:
                try:
                    self._client.call(wake, {"resource_list": [], "event_type": "updated"}, left)
                except Unavailable:
                    return
                closing.join(0.02)

    def kinds(self) -> set[str]:
        return {name.split("-")[2] for name in list(self._listeners)}

    def wait_for_reconnect(self, seconds: float) -> bool:
        time.sleep(seconds)
        return sum(each.wait_for_reconnect(0) for each in list(self._listeners.values())) > 0
