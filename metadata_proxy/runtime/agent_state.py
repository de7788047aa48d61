"""When Neutron last accepted a heartbeat, in memory that all processes share."""

from metadata_proxy.runtime.scoreboard import Gauge, Latest

SERVICES = ("metadata", "dhcp")

# By time.monotonic(), which all processes share; 0 before the first.
LAST_HEARTBEAT = Latest("last_heartbeat", "Neutron's last acceptance.", "service", SERVICES)
# A checksum of the host name that it was for, since a reload may change that name.
HEARTBEAT_HOST = Gauge("heartbeat_host", "Whose heartbeat Neutron last took.", "service", SERVICES)
REPORTER_ASKED = Latest("reporter_asked", "A reporter's last question.", "service", SERVICES)
