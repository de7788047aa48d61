"""One dnsmasq. It counts as started or reloaded only once it answers from the new files."""

import ipaddress
import logging
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy import metrics
from metadata_proxy.dhcp import disk
from metadata_proxy.dhcp.dnsmasq import leases, render, talk
from metadata_proxy.dhcp.dnsmasq.leases import Owner
from metadata_proxy.dhcp.dnsmasq.process import Process
from metadata_proxy.dhcp.model import Cidr

LOG = logging.getLogger(__name__)

# Reloading takes dnsmasq a time that grows with the square of its hosts.
_ANSWER_SECONDS = 10
_ANSWER_SECONDS_PER_HOST = 0.003
_RELEASE_ATTEMPTS = 3
_RELEASE_SECONDS = 0.3
# Each release makes dnsmasq rewrite its lease file, so past this many a restart is quicker.
_MOST_RELEASES = 100
_MOST_RELEASES_V6 = 4


@dataclass(frozen=True)
class Wanted:
    """A running process is kept if it has either list of arguments; a new one gets the first."""

    arguments: Sequence[list[str]]
    files: render.Files
    owners: Mapping[str, Owner]
    contact: talk.Contact
    blocks: Sequence[Cidr]

    def hands_out(self, address: str) -> bool:
        """A lease of another segment could not be released here, and would count to the limit."""
        parsed = ipaddress.ip_address(address)
        return any(parsed in block for block in self.blocks)


class Server:
    def __init__(self, folder: Path, process: Process) -> None:
        self.folder, self.process = folder, process
        self._proved: bytes | None = None
        self._owners: Mapping[str, Owner] | None = None

    def ensure(self, wanted: Wanted, *, verify: bool) -> None:
        """Returns only when `wanted` is being served. Raises OSError."""
        process = self.process
        if verify or not process.runs():
            self._proved = None
            process.find()
        fits = process.runs() and process.arguments in wanted.arguments
        if fits and self._proved == wanted.files.generation:
            return
        self._proved = None
        # An IPv6 lease names no MAC, so its holder must be known even after a crash from here on.
        hosts, earlier = self.folder / "host", self.folder / "host.earlier"
        if (ran_before := hosts.exists()) and not earlier.exists():
            disk.write(earlier, disk.read(hosts))
        if self._owners is None:
            self._owners = leases.owners_in(disk.read(earlier))
        changed = self._write(wanted.files)
        if not (fits and self._reload(wanted, changed=changed) and self._release(wanted)):
            self._restart(wanted, ran_before=ran_before)
        earlier.unlink(missing_ok=True)
        self._proved, self._owners = wanted.files.generation, wanted.owners

    def answers(self, contact: talk.Contact) -> bool:
        """Whether it still serves what it last proved."""
        try:
            return bool(self._proved and talk.has_loaded(contact, self._proved, 2))
        except OSError:
            return False

    def _write(self, files: render.Files) -> bool:
        differing = {n: t for n, t in files.texts.items() if disk.read(self.folder / n) != t}
        for name, text in files.texts.items():
            if name in differing or not (self.folder / name).exists():
                disk.write(self.folder / name, text)
        return bool(differing)

    def _reload(self, wanted: Wanted, *, changed: bool) -> bool:
        # A signal that comes before dnsmasq has its handlers kills it; then it is started afresh.
        if not changed and talk.has_loaded(wanted.contact, wanted.files.generation, 1):
            return True
        self.process.signal(signal.SIGHUP)
        metrics.DNSMASQ.add("reload")
        if self._await_proof(wanted):
            return True
        fate = "does not answer" if self.process.runs() else "ended"
        LOG.warning("The dnsmasq of %s %s after a reload; starting it again", self.folder, fate)
        return False

    def _restart(self, wanted: Wanted, *, ran_before: bool) -> None:
        if ran_before or self.process.runs():
            self.process.stop()
        owners = {key: owner for key, owner in wanted.owners.items() if wanted.hands_out(key)}
        seeds = leases.seeded(self._leases(), owners, self._owners or {})
        disk.write(self.folder / "leases", seeds)
        self.process.start(wanted.arguments[0])
        metrics.DNSMASQ.add("start")
        if not self._await_proof(wanted):
            raise OSError(
                "dnsmasq was started but does not answer; see its log in syslog, and that "
                "dnsmasq_config_file does not have both port=0 and dhcp-ignore"
            )

    def _await_proof(self, wanted: Wanted) -> bool:
        allowed = _ANSWER_SECONDS + _ANSWER_SECONDS_PER_HOST * len(wanted.owners)
        deadline, pause = time.monotonic() + allowed, 0.002
        while self.process.runs() and time.monotonic() < deadline:
            if talk.has_loaded(wanted.contact, wanted.files.generation, 0.25):
                return self.process.runs()
            time.sleep(pause := min(0.1, 2 * pause))
        return False

    def _leases(self) -> leases.LeaseFile:
        return leases.parse(disk.read(self.folder / "leases"))

    def _release(self, wanted: Wanted) -> bool:
        """A stale lease keeps its address from the next owner. Returns whether none is left."""
        before = self._owners or {}
        for attempt in range(_RELEASE_ATTEMPTS + 1):
            held = self._settled_leases(wanted)
            stale = [
                each
                for each in held.leases
                if leases.is_stale(each, wanted.owners, before) and wanted.hands_out(each.address)
            ]
            in_v6 = sum(lease.is_v6 for lease in stale)
            if not stale or len(stale) > _MOST_RELEASES or in_v6 > _MOST_RELEASES_V6:
                break
            if attempt == _RELEASE_ATTEMPTS:
                break
            time.sleep(_RELEASE_SECONDS * bool(attempt))
            for lease in stale:
                talk.release(wanted.contact, lease, held.server_id)
            # It takes one packet from each socket in turn, so this waits for as many releases.
            for _ in stale:
                talk.has_loaded(wanted.contact, wanted.files.generation, 2)
        return not stale

    def _settled_leases(self, wanted: Wanted) -> leases.LeaseFile:
        """dnsmasq empties the file before it writes, and answers nothing until it has finished."""
        text, again = None, disk.read(self.folder / "leases")
        for _ in range(5):
            if text == again:
                break
            talk.has_loaded(wanted.contact, wanted.files.generation, 2)
            text, again = again, disk.read(self.folder / "leases")
        return leases.parse(again)
