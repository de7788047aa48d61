"""A restart under systemd, in which the kept sockets pass through the file descriptor store."""

import os
import sys
from collections.abc import Callable, Mapping

from metadata_proxy.master.kept_sockets import KeptSockets, store_name
from metadata_proxy.master.process_plan import ProcessPlan
from metadata_proxy.runtime.systemd import SystemdNotifier

# The exit status after which the systemd unit leaves the nftables rules in place.
HANDED_OVER = os.EX_TEMPFAIL
# How long the other children may take to end before the workers with kept sockets are stopped.
LEAD_SECONDS = 2
# A restart may take this much longer than a stop, and must still end within TimeoutStopSec.
EXTRA_SECONDS = 5


def can_hand_over(plan: ProcessPlan, reread: Callable[[], ProcessPlan]) -> bool:
    """Whether the next master will want the kept sockets, as far as the config files tell."""
    if not plan.handover_keys:
        return False
    try:
        return plan.handover_keys <= reread().handover_keys
    except Exception:
        return True  # The files may be meant for the next release.


def store(kept: Mapping[str, KeptSockets], notifier: SystemdNotifier) -> bool:
    """Give the sockets to systemd once the workers have exited. Returns whether there were any."""
    found = {key: each for key in kept if (each := kept[key].for_next_master())}
    try:
        for key, descriptors in found.items():
            notifier.store(store_name(key), descriptors)
    except OSError as error:
        print(f"Cannot store the sockets with systemd: {error}", file=sys.stderr)
        return False
    return bool(found)
