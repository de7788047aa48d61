"""Read a running dnsmasq's lease file for the operator. Nothing here raises OSError."""

import contextlib
import os
import time
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import last_lease, leases
from metadata_proxy.agents.network.dnsmasq.launch import LaunchRecord
from metadata_proxy.runtime import disk

_REREADS, _REREAD_SECONDS = 3, 0.002


class LeaseReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "leases"
        self._read_at_mtime = 0
        # None until the first read, if an earlier worker's leases are in the file.
        self._known: set[tuple[str, int]] | None = None if os.path.exists(self._path) else set()

    def record(self, launch: LaunchRecord) -> last_lease.LeaseRecord | None:
        """Any thread may call this."""
        try:
            return last_lease.LeaseRecord(
                {lease.address: lease for lease in self._read()},
                launch.cidrs(),
                last_lease.lease_seconds(launch.arguments),
                started_at=(self._folder / "pid").stat().st_mtime,
            )
        except OSError:
            return None

    def newly_leased(self) -> list[str]:
        """Return the addresses leased or renewed since the last call. Only one thread calls it."""
        with contextlib.suppress(OSError):
            stat = self._path.stat()
            # Two writes in quick succession can leave the same modification time.
            if stat.st_mtime_ns != self._read_at_mtime:
                held = {(each.address, each.expiry) for each in self._read() if each.is_given}
                if time.time() - stat.st_mtime > 1:
                    self._read_at_mtime = stat.st_mtime_ns
                known, self._known = self._known, held
                return [] if known is None else sorted(address for address, _ in held - known)
        return []

    def _read(self) -> list[leases.Lease]:
        text = disk.read(self._path)
        # dnsmasq empties the file and then writes it again, so a new file may be incomplete.
        for _ in range(_REREADS if time.time() - self._path.stat().st_mtime < 1 else 0):
            time.sleep(_REREAD_SECONDS)
            text, before = disk.read(self._path), text
            if text and text == before:
                break
        return leases.parse(text).leases
