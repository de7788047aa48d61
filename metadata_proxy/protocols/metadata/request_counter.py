"""Count each answer to a guest, in the metrics and in the guest's own record of activity."""

import time
from collections import OrderedDict
from collections.abc import Callable

from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.wsgi import RequestState
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.monitoring.activity import GuestKey
from metadata_proxy.protocols.metadata import haproxy_headers

MAX_SENDERS = 4096


class RequestCounter:
    """Not thread-safe: the event loop calls it.

    A limit may refuse a request before its lookup. Host mode then names the guest by its tap, with
    `guest_at`. Behind haproxy, the refusal counts for the guest that last had the sender's address.
    """

    def __init__(self, guest_at: Callable[[str], GuestKey | None] | None = None) -> None:
        self._guest_at = guest_at
        self._last_guests: OrderedDict[QueueKey, GuestKey] = OrderedDict()

    def count(self, state: RequestState, status: int) -> None:
        if state.request and haproxy_headers.is_probe(state.request.headers):
            return
        metrics.REQUESTS.add(str(status) if str(status) in metrics.REQUESTS.columns else "other")
        if state.request:  # Otherwise this is how long a client left its request unfinished.
            metrics.REQUEST_SECONDS.observe(time.monotonic() - state.arrived)
        if status == 404:
            metrics.NOT_FOUND.add("nova" if state.identity else "agent")
        guest = self._guest_at(state.peer) if self._guest_at else self._by_lookup(state, status)
        if state.refused_by:
            metrics.DROPS.add(f"metadata_{state.refused_by}")
            if guest:
                activity.TABLE.record_drop("metadata", guest)
        elif guest:
            result = activity.AGENT_NOT_FOUND if status == 404 and not state.identity else status
            activity.TABLE.record("metadata", guest, result)

    def _by_lookup(self, state: RequestState, status: int) -> GuestKey | None:
        sender, last_guests = state.queue_key, self._last_guests
        if found := state.identity:
            guest = GuestKey(found.port_id, found.instance_id, found.network_id, found.address)
            last_guests[sender] = guest
            last_guests.move_to_end(sender)
            if len(last_guests) > MAX_SENDERS:
                last_guests.popitem(last=False)
            return guest
        if status == 404:
            last_guests.pop(sender, None)
        return last_guests.get(sender) if state.refused_by else None
