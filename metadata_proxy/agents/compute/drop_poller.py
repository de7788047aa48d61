"""Copy the kernel's counts of rate-limited packets to the metrics and to the guests' activity."""

import logging
import threading

from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.monitoring import activity, metrics
from metadata_proxy.monitoring.activity import GuestKey, Service
from metadata_proxy.privileged import nft_rules, service_namespace

LOG = logging.getLogger(__name__)

_POLL_SECONDS = 10
_WAIT_SECONDS = 1


class DropPoller:
    """The thread that asks the privileged helper for drops, periodically and on `refresh`.

    It asks only while `is_owner` is set, so that two workers never count the same drops.
    """

    def __init__(self, guest_table: GuestTable, is_owner: threading.Event) -> None:
        self._is_owner = is_owner
        self._guest_table, self._earlier_entries = guest_table, guest_table.entries
        self._changed = threading.Condition()
        self._requested = self._completed = 0
        self._has_failed = False

    def refresh(self) -> None:
        """Wait for a reading that starts after this call, but not for a helper that is stuck."""
        with self._changed:
            self._requested = wanted = self._requested + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._completed >= wanted, _WAIT_SECONDS)

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._requested > self._completed, _POLL_SECONDS)
                requested = self._requested
            try:
                if self._is_owner.is_set():
                    self._poll()
                self._has_failed = False
            except OSError as error:
                if not self._has_failed:
                    LOG.warning("Cannot read the rate limits' drop counts: %s", error)
                self._has_failed = True
            with self._changed:
                self._completed = requested
                self._changed.notify_all()

    def _poll(self) -> None:
        drops = service_namespace.take_drops()
        # A tap may have lost its entry since its packets were dropped.
        earlier, current = self._earlier_entries, self._guest_table.entries
        self._earlier_entries = current
        guests = {
            entry.redirect.redirect_id: entry.handler.guest
            for entry in (*earlier.values(), *current.values())
        }
        for mark, count in drops:
            redirect_id, limit, is_metadata = nft_rules.parse_drop_mark(mark)
            metrics.DROPS.add(limit, count)
            if guest := guests.get(redirect_id):
                service: Service = "metadata" if is_metadata else "dns"
                service = "dhcp" if limit == "frame_rate" else service
                activity.TABLE.record_drop(service, GuestKey.of_guest(guest), count)
