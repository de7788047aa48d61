"""Everything that is counted. One module declares it all, so every process has the same layout."""

# Columns are given out in the order of declaration. This import puts those of agent_state first in
# every process, whichever of the two modules a process imports first.
from metadata_proxy.runtime.agent_state import SERVICES
from metadata_proxy.runtime.scoreboard import Counter, Gauge, Histogram, Latest

_PEERS = ("neutron", "nova")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_STATUSES = ("200", "400", "403", "404", "408", "409", "413", "431", "502", "503", "other")

REQUESTS = Counter("requests", "Guests' requests, by the status sent.", "status", _STATUSES)
LOOKUP_SECONDS = Histogram("lookup_seconds", "A request's wait for its identity.", _SECONDS)
NOVA_SECONDS = Histogram("nova_seconds", "A request's wait for Nova, retries included.", _SECONDS)
LOOKUP_GUESTS = Histogram(
    "lookup_guests", "Requests that shared one call to Neutron.", (1, 2, 4, 8, 16, 32, 64)
)
CACHE_HITS = Counter("identity_cache_hits", "Requests that needed no lookup.")
RESPAWNS = Counter(
    "respawns",
    "Children that ended without the master's order.",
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
    "dhcp_served_seconds", "From a port's cast until it is served.", _SECONDS
)
DNSMASQ = Counter("dhcp_dnsmasq", "Orders to dnsmasq.", "action", ("start", "reload"))
SYNCS = Counter("dhcp_syncs", "Fetches of all that we serve.", "result", ("done", "failed"))
GUESTS = Gauge("host_guests", "Taps that host mode has matched to a port.")
UNMATCHED = Gauge("host_unmatched_taps", "Taps for which Neutron lists no usable port.")
UNUSABLE = Gauge("host_unusable_records", "Records of Neutron's that host mode had to leave out.")
UNSAVED = Gauge("host_state_unsaved", "1 while host mode's latest state is not on the disk.")
FRAMES = Counter(
    "host_frames",
    "Frames from guests in host mode.",
    "kind",
    ("dhcp4", "dhcp6", "neighbour", "malformed", "unknown"),
)
QUERIES = Counter(
    "host_dns_queries",
    "DNS queries from guests in host mode.",
    "result",
    ("local", "forwarded", "refused", "failed", "dropped"),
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
    GUESTS,
    UNMATCHED,
    UNUSABLE,
    UNSAVED,
    FRAMES,
    QUERIES,
)

READINESS_ASKED = Latest("readiness_asked", "The last probe of readiness.")
OUT_OF_DESCRIPTORS = Latest("out_of_descriptors", "The last shortage.", "service", SERVICES)
SECRET_ACCEPTED = Latest("secret_accepted", "The last time that a probe proved the secret.")
GUEST_SERVED = Latest("guest_served", "A peer's last success for a guest.", "peer", _PEERS)
FAILING_TENANT = Gauge("failing_tenant", "A checksum of the last that failed.", "peer", _PEERS)
DROPS_ANNOUNCED = Latest("drops_announced", "The dropped lines that the log has mentioned.")
