"""What each guest last asked for, in memory that all of the master's workers share.

Each process writes only its own region, so no lock crosses processes, and the records outlive a
worker that is replaced. A region is a ring: a new guest overwrites the oldest record. Readers merge
the regions. A guest is a port together with its instance, so a port's next instance starts afresh.
"""

import mmap
import os
import struct
import threading
import time
from typing import Literal, NamedTuple

from metadata_proxy.model.guest import Guest
from metadata_proxy.model.guest_status import GuestStatus, LeaseAttempts, printable
from metadata_proxy.model.port import Port
from metadata_proxy.runtime import kernel, scoreboard

Service = Literal["dhcp", "dns", "metadata"]

MAX_GUESTS = 16_384
# What a DHCP request got. The first three are DHCPv4's replies, and the next two DHCPv6's.
DHCP_RESULTS = ("offer", "ack", "nak", "advertise", "reply", "no reply")
# The result of a metadata request that got 404 from the agent's own lookup, and not from Nova.
AGENT_NOT_FOUND = -404

# A record is a text of ids and an address, followed by these numbers.
_TEXT_BYTES, _RECORD_BYTES = 192, 384
_FIRST_NUMBER, _NUMBERS = _TEXT_BYTES // 8, _RECORD_BYTES // 8
_RECORD = struct.Struct(f"{_TEXT_BYTES}s24d")
_LAST_AT, _MINUTE, _THIS_MINUTE, _LAST_MINUTE = range(4)
# Each service has the time and result of its last request, and its counts of requests and drops.
_AT, _RESULT, _REQUESTS, _DROPS = range(4)
_OFFSETS: dict[Service, int] = {"dhcp": 4, "dns": 8, "metadata": 12}
# Each IP version has the time and result of its last request for a lease, and a count of failures.
_FAILURES = 2
_LEASE_OFFSETS = {4: 16, 6: 20}
# For each region: the records written so far, and the last activity that has been overwritten.
_HEADER = struct.Struct("2d")
_HEADERS_BYTES = 2**16
_REGION_BYTES = MAX_GUESTS * _RECORD_BYTES


class GuestKey(NamedTuple):
    """Names a guest. The network and address are only for listing it where no port is at hand."""

    port_id: str
    instance_id: str
    network_id: str
    address: str

    @classmethod
    def of(cls, port: Port) -> "GuestKey":
        address = port.fixed_ips[0].address if port.fixed_ips else ""
        return cls(port.id, port.device_id, port.network_id, address)

    @classmethod
    def of_guest(cls, guest: Guest) -> "GuestKey":
        """A withheld guest's requests are not recorded as those of its port's instance."""
        key = cls.of(guest.port)
        return key._replace(instance_id="") if guest.is_withheld else key


class ActivityTable:
    """Make it before forking, and `attach` it in each process that records. Thread-safe."""

    def __init__(self) -> None:
        self._file = kernel.memory_file("activity")
        self._created_at = time.time()
        self.attach(0)

    def attach(self, row: int) -> None:
        """Give this process the region of its scoreboard row. Call it before starting threads."""
        self._row, self._lock = row, threading.Lock()
        # Unlike ftruncate, this never shrinks the file, which another process may have grown. The
        # file stays sparse, and is no longer than needed because RLIMIT_FSIZE applies to it.
        os.posix_fallocate(self._file, _region_start(row + 1) - 1, 1)
        self._memory = mmap.mmap(self._file, _REGION_BYTES, offset=_region_start(row))
        self._numbers = memoryview(self._memory).cast("d")
        self._starts: dict[GuestKey, int] = {}
        self._keys: dict[int, GuestKey] = {}

    def record(self, service: Service, guest: GuestKey, result: int, count: int = 1) -> None:
        """Count requests. `result` is an HTTP status, a DNS code or an index of DHCP_RESULTS."""
        numbers, now = self._numbers, time.time()
        with self._lock:
            at = self._count(guest, now, count) + _OFFSETS[service]
            numbers[at + _AT], numbers[at + _RESULT] = now, result
            numbers[at + _REQUESTS] += count

    def record_lease_attempt(
        self, guest: GuestKey, version: int, result: int, failures: int
    ) -> None:
        """Note how requests for a lease ended. `failures` is 0 if the guest got its lease."""
        numbers, now = self._numbers, time.time()
        with self._lock:
            at = (self._starts.get(guest) or self._add(guest)) + _LEASE_OFFSETS[version]
            numbers[at + _AT], numbers[at + _RESULT] = now, result
            numbers[at + _FAILURES] = numbers[at + _FAILURES] + failures if failures else 0

    def record_drop(self, service: Service, guest: GuestKey, count: int = 1) -> None:
        """Count requests that one of the guest's limits has refused."""
        with self._lock:
            start = self._count(guest, time.time(), count)
            self._numbers[start + _OFFSETS[service] + _DROPS] += count

    def _count(self, guest: GuestKey, now: float, count: int = 1) -> int:
        """Add to the guest's load, and return the index of its first number."""
        start = self._starts.get(guest) or self._add(guest)
        numbers, minute = self._numbers, now // 60
        if (gap := minute - numbers[start + _MINUTE]) != 0:
            numbers[start + _LAST_MINUTE] = numbers[start + _THIS_MINUTE] if gap == 1 else 0
            numbers[start + _MINUTE], numbers[start + _THIS_MINUTE] = minute, 0
        numbers[start + _THIS_MINUTE] += count
        numbers[start + _LAST_AT] = now
        return start

    def _add(self, guest: GuestKey) -> int:
        written, lost_until = self._header(self._row)
        place = int(written) % MAX_GUESTS
        start = place * _NUMBERS + _FIRST_NUMBER
        if written >= MAX_GUESTS:
            lost_until = max(lost_until, self._numbers[start + _LAST_AT])
        self._starts.pop(self._keys.get(place, guest), None)
        self._starts[guest], self._keys[place] = start, guest
        text = "\n".join(map(printable, guest)).encode()
        _RECORD.pack_into(self._memory, place * _RECORD_BYTES, text, *[0] * 24)
        os.pwrite(self._file, _HEADER.pack(written + 1, lost_until), self._row * _HEADER.size)
        return start

    def _header(self, row: int) -> tuple[float, float]:
        return _HEADER.unpack(os.pread(self._file, _HEADER.size, row * _HEADER.size))

    def _headers(self) -> list[tuple[float, float]]:
        return list(_HEADER.iter_unpack(os.pread(self._file, scoreboard.ROWS * _HEADER.size, 0)))

    def since(self) -> float:
        """The time.time() after which no request is missing."""
        return max(self._created_at, *(lost_until for _, lost_until in self._headers()))

    def read(self) -> "ActivitySnapshot":
        snapshot, now = ActivitySnapshot(self.since()), time.time()
        for row, (written, _) in enumerate(self._headers()):
            if written:
                size = min(int(written), MAX_GUESTS) * _RECORD_BYTES
                data = os.pread(self._file, size, _region_start(row))
                for text, *numbers in _RECORD.iter_unpack(data):
                    snapshot.add(text, numbers, now)
        return snapshot


class ActivitySnapshot:
    """All regions, merged. It holds every request that was made after `since`, a time.time()."""

    def __init__(self, since: float) -> None:
        self.since = since
        self.guests: dict[tuple[str, str], GuestStatus] = {}  # By port and instance.
        self._attempts: dict[tuple[str, str, int], LeaseAttempts] = {}
        self._last_statuses: dict[tuple[str, str], int] = {}

    def lease_attempts(self, port: Port, version: int) -> LeaseAttempts | None:
        return self._attempts.get((port.id, printable(port.device_id), version))

    def is_unidentified(self, port: Port) -> bool:
        """Whether the guest's last metadata request got 404 from the agent itself."""
        return self._last_statuses.get((port.id, printable(port.device_id))) == AGENT_NOT_FOUND

    def served_sibling(self, port: Port) -> str:
        """Return the id of another port through which the port's instance got metadata, if any."""
        instance = printable(port.device_id)
        for (port_id, instance_id), status in self._last_statuses.items():
            if instance and instance_id == instance and port_id != port.id and status in (200, 404):
                return port_id
        return ""

    def fill(self, status: GuestStatus) -> GuestStatus:
        """Copy the guest's activity into its status, and return that."""
        if found := self.guests.get((status.port_id, printable(status.instance_id))):
            status.load = found.load
            status.dhcp, status.dns, status.metadata = found.dhcp, found.dns, found.metadata
        return status

    def add(self, text: bytes, numbers: list[float], now: float) -> None:
        fields = text.rstrip(b"\0").decode(errors="replace").split("\n")
        if len(fields) != 4:
            return  # Its writer is filling it in right now.
        port_id, instance_id, network_id, address = fields
        new = GuestStatus("served", port_id, instance_id, network_id, addresses=[address])
        guest = self.guests.setdefault((port_id, instance_id), new)
        guest.load += _last_60_seconds(numbers, now)
        for service, at in _OFFSETS.items():
            use = getattr(guest, service)
            use.requests += int(numbers[at + _REQUESTS])
            use.dropped += int(numbers[at + _DROPS])
            if numbers[at + _AT] > (use.last_at or 0):
                use.last_at, result = numbers[at + _AT], int(numbers[at + _RESULT])
                use.last_result = DHCP_RESULTS[result] if service == "dhcp" else abs(result)
                if service == "metadata":
                    self._last_statuses[port_id, instance_id] = result
        for version, at in _LEASE_OFFSETS.items():
            earlier = self._attempts.get(key := (port_id, instance_id, version))
            if numbers[at + _AT] > (earlier.last_at if earlier else 0):
                name, failures = DHCP_RESULTS[int(numbers[at + _RESULT])], numbers[at + _FAILURES]
                self._attempts[key] = LeaseAttempts(numbers[at + _AT], name, int(failures))


def _last_60_seconds(numbers: list[float], now: float) -> int:
    """Estimate a guest's recent requests from its counts for two minutes of the clock."""
    minute, count, count_before = numbers[_MINUTE : _LAST_MINUTE + 1]
    overlap = 1 - now % 60 / 60
    if now // 60 == minute:
        return round(count + overlap * count_before)
    return round(overlap * count) if now // 60 == minute + 1 else 0


def _region_start(row: int) -> int:
    return _HEADERS_BYTES + row * _REGION_BYTES


# The master imports this module before it forks, so all its children share this table.
TABLE = ActivityTable()
