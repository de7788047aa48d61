"""The scoreboard's metrics, declared in one module so that every process has the same layout."""

# Columns are given out in the order of declaration. This import puts those of agent_state first in
# every process, whichever of the two modules a process imports first.
from metadata_proxy.runtime.agent_state import SERVICES
from metadata_proxy.runtime.scoreboard import Counter, Gauge, Histogram, Latest, PerProcess

_PEERS = ("neutron", "nova")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_STATUSES = ("200", "400", "403", "404", "408", "409", "413", "431", "502", "503", "other")

REQUESTS = Counter("requests", "Metadata requests, by HTTP status.", "status", _STATUSES)
LOOKUP_SECONDS = Histogram("lookup_seconds", "Time to find a request's instance.", _SECONDS)
NOVA_SECONDS = Histogram("nova_seconds", "Time waiting for Nova, including retries.", _SECONDS)
LOOKUP_GUESTS = Histogram(
    "lookup_guests", "Requests that shared one call to Neutron.", (1, 2, 4, 8, 16, 32, 64)
)
CACHE_HITS = Counter("identity_cache_hits", "Requests identified from the cache.")
RESPAWNS = Counter(
    "respawns",
    "Child processes that exited unexpectedly.",
    "role",
    (*SERVICES, "health", "log-writer", "reporter"),
)
RELOADS = Counter("config_reloads", "Reloads of the config.", "result", ("applied", "refused"))
DROPPED_LINES = Counter("log_lines_dropped", "Log lines that could not be written.")
QUEUE_DEPTH = Gauge(
    "dhcp_queue_depth",
    "Networks that wait for the host or for Neutron, and ports that wait to be reported.",
    "queue",
    ("host", "neutron", "ready"),
)
SERVED_SECONDS = Histogram(
    "dhcp_served_seconds", "Time from a port's RPC notification until it is served.", _SECONDS
)
DNSMASQ = Counter("dhcp_dnsmasq", "Starts and reloads of dnsmasq.", "action", ("start", "reload"))
SYNCS = Counter("dhcp_syncs", "Full syncs of the ports.", "result", ("done", "failed"))
GUEST_CHECKS = Counter(
    "host_guest_checks",
    "Checks of guests' records that DHCP requests caused, with hints off.",
    "result",
    ("unchanged", "changed", "failed"),
)
GUESTS = Gauge("host_guests", "Guests' ports that are matched to a device.")
UNMATCHED = Gauge("host_unmatched_taps", "Taps for which no usable port is known.")
UNUSABLE = Gauge("host_unusable_records", "Ports and other records that could not be used.")
UNSAVED = Gauge("host_state_unsaved", "1 while the guests' latest state is not on the disk.")
FRAMES = Counter(
    "host_frames",
    "Frames from guests' taps, or DHCP requests in the built-in mode.",
    "kind",
    ("dhcp4", "dhcp6", "neighbour", "malformed", "unknown"),
)
QUERIES = Counter(
    "host_dns_queries",
    "DNS queries from guests, in every mode but dnsmasq's.",
    "result",
    ("local", "forwarded", "refused", "failed", "dropped", "cached"),
)
DNS_CACHE_BYTES = Gauge("host_dns_cache_bytes", "Memory that cached DNS answers take.")
REQUEST_SECONDS = Histogram(
    "request_seconds", "Time from a metadata request's arrival until its answer.", _SECONDS
)
NOT_FOUND = Counter(
    "not_found", "Metadata requests that got 404, by who gave it.", "by", ("agent", "nova")
)
NETWORKS = Gauge(
    "networks",
    "The DHCP worker's networks, by the state that `networks` shows.",
    "state",
    ("served", "pending", "failing", "unneeded", "held", "leaving"),
)
DHCP_REPLIES = Counter(
    "dhcp_replies",
    "DHCP replies sent, in every mode but dnsmasq's.",
    "type",
    ("offer", "ack", "nak", "advertise", "reply"),
)
DNS_SECONDS = Histogram(
    "dns_seconds",
    "Time from a DNS query's arrival until its answer, in every mode but dnsmasq's.",
    (0.001, 0.0025, *_SECONDS),
)
DROPS = Counter(
    "drops",
    "Guests' packets and requests that a limit has refused.",
    "limit",
    (
        *("frame_rate", "packet_rate", "dns_rate", "connection_rate"),
        *("dns_buffer", "dns_open_queries", "dns_connections"),
        *("metadata_connections", "metadata_queue", "metadata_reply_memory", "metadata_rate"),
    ),
)

EXPORTED: tuple[Counter | Gauge | Histogram, ...] = (
    REQUESTS,
    LOOKUP_SECONDS,
    NOVA_SECONDS,
    LOOKUP_GUESTS,
    CACHE_HITS,
    RESPAWNS,
    RELOADS,
    DROPPED_LINES,
    QUEUE_DEPTH,
    SERVED_SECONDS,
    DNSMASQ,
    SYNCS,
    GUEST_CHECKS,
    GUESTS,
    UNMATCHED,
    UNUSABLE,
    UNSAVED,
    FRAMES,
    QUERIES,
    REQUEST_SECONDS,
    NOT_FOUND,
    NETWORKS,
    DHCP_REPLIES,
    DNS_SECONDS,
    DNS_CACHE_BYTES,
    DROPS,
)

# These are exported only for the roles that have run.
_ROLES = ("master", *SERVICES, "helper", "health", "log-writer", "reporter")
CPU_SECONDS = Counter("cpu_seconds", "CPU time used by each role's processes.", "role", _ROLES)
MEMORY_BYTES = PerProcess(
    "memory_bytes", "Resident memory of each role's processes.", "role", _ROLES
)

# These are not exported. Processes use them to share state.
LAST_SYNC = Latest("last_sync", "When the last sync succeeded, by time.monotonic().")
READINESS_ASKED = Latest("readiness_asked", "When readiness was last checked.")
OUT_OF_DESCRIPTORS = Latest("out_of_descriptors", "When descriptors ran out.", "service", SERVICES)
SECRET_ACCEPTED = Latest("secret_accepted", "When Nova last accepted a probe's signature.")
GUEST_SERVED = Latest("guest_served", "When a peer last served a guest.", "peer", _PEERS)
FAILING_TENANT = Gauge("failing_tenant", "The last failing tenant's checksum.", "peer", _PEERS)
DROPS_ANNOUNCED = Latest("drops_announced", "How many dropped lines the log has reported.")
