"""`GET /guests` on a service's private socket: its guests, each with its last requests.

The reply is {"since": T, "guests": [...]}. It holds every request after T, a time.time().
"""

from collections.abc import Callable, Iterable

import webob

from metadata_proxy.http.routes import Handler, json_reply
from metadata_proxy.model.guest_status import GuestStatus
from metadata_proxy.monitoring import activity


def routes(guests: Callable[[], Iterable[GuestStatus]] | None = None) -> dict[str, Handler]:
    """Without `guests`, the route lists every guest that has asked any of the master's workers."""

    def list_guests(_: webob.Request) -> webob.Response:
        if guests:
            found, since = guests(), activity.TABLE.since()
        else:
            snapshot = activity.TABLE.read()
            found, since = snapshot.guests.values(), snapshot.since
        return json_reply({"since": since, "guests": list(map(_as_dict, found))})

    return {"GET /guests": list_guests}


def _as_dict(guest: GuestStatus) -> dict[str, object]:
    """The same as dataclasses.asdict, whose deep copies would take most of the request's time."""
    uses = {"dhcp": guest.dhcp, "dns": guest.dns, "metadata": guest.metadata}
    return vars(guest) | {service: vars(use) for service, use in uses.items()}
