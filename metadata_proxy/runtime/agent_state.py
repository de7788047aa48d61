"""What all processes know about each service's heartbeats to Neutron, kept in the scoreboard."""

import time
import zlib

from metadata_proxy.runtime.scoreboard import Gauge, Latest

SERVICES = ("metadata", "dhcp", "ovn-metadata")

# Times are by time.monotonic(), which all processes share, and are 0 before the first event.
LAST_HEARTBEAT = Latest(
    "last_heartbeat", "When Neutron last accepted a heartbeat.", "service", SERVICES
)
REPORTER_ASKED = Latest("reporter_asked", "When a reporter last asked.", "service", SERVICES)
# A reload may change the host name, and Neutron does not know the new name until its heartbeat.
_HEARTBEAT_HOST = Gauge("heartbeat_host", "A checksum of the accepted host.", "service", SERVICES)


def record_heartbeat(service: str, host: object) -> None:
    """Note that Neutron has accepted a heartbeat that was sent under this host name."""
    LAST_HEARTBEAT.set(time.monotonic(), service)
    _HEARTBEAT_HOST.set(_checksum(host), service)


def is_registered(service: str, host: object) -> bool:
    """Whether the last heartbeat that Neutron accepted was sent under this host name."""
    return _HEARTBEAT_HOST.read(service) == _checksum(host)


def heartbeat_age(service: str) -> float | None:
    """Seconds since Neutron last accepted a heartbeat; None if it has not since the start."""
    return _age(LAST_HEARTBEAT.read(service))


def reporter_age(service: str) -> float | None:
    """Seconds since a reporter last asked for the state; None if none has since the start."""
    return _age(REPORTER_ASKED.read(service))


def _age(when: float) -> float | None:
    return time.monotonic() - when if when else None


def _checksum(host: object) -> int:
    return 1 + zlib.crc32(str(host).encode())  # 0 means that there has been no heartbeat.
