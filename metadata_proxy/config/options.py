"""Every option we define. Those shared with the stock agents keep their names and meanings."""

import socket

from oslo_config import cfg

from metadata_proxy.config import dhcp_options as dhcp
from metadata_proxy.model.constants import STOCK_NAMES

MAX_WORKERS = 256

SERVICES = cfg.ListOpt(
    "services",
    default=["metadata"],
    help=f"The agents to replace: {', '.join(STOCK_NAMES)}.",
)

MASTER = [
    cfg.StrOpt(
        "health-bind",
        metavar="HOST:PORT",
        help="Serve the health routes on HOST:PORT, or on unix:PATH. Off by default.",
    ),
    cfg.StrOpt(
        "reporter",
        default="child",
        choices=[
            ("child", "The master runs the reporter."),
            ("external", "Something else runs metadata-proxy-reporter."),
        ],
        help="Who runs the process that sends heartbeats to Neutron.",
    ),
]

COMMON = [
    cfg.HostAddressOpt(
        "host",
        default=socket.gethostname(),
        sample_default="<this machine's host name>",
        help="The name under which Neutron lists this node's agents.",
    ),
    cfg.StrOpt("state_path", default="/var/lib/neutron", help="The folder for sockets and state."),
    cfg.FloatOpt(
        "child_timeout",
        default=10,
        min=2,
        max=3600,
        help="Seconds without progress after which a process is replaced.",
    ),
]

AGENT = [
    cfg.FloatOpt(
        "report_interval",
        default=30,
        min=0,
        max=86400,
        help="Seconds between heartbeats; 0 sends none. Keep it under half of agent_down_time.",
    ),
    cfg.BoolOpt("log_agent_heartbeats", default=False, help="Ask Neutron to log each heartbeat."),
]

METADATA = [
    cfg.StrOpt(
        "metadata_proxy_socket",
        default="$state_path/metadata_proxy",
        help="The unix socket to which haproxy forwards guests' requests.",
    ),
    cfg.StrOpt(
        "metadata_proxy_user",
        default="",
        help="The user, by name or id, of haproxy and, if started as root, of the workers.",
    ),
    cfg.StrOpt(
        "metadata_proxy_group",
        default="",
        help="The group, by name or id, of haproxy and, if started as root, of the workers.",
    ),
    cfg.StrOpt(
        "metadata_proxy_socket_mode",
        default="deduce",
        choices=[
            ("deduce", "The narrowest mode that admits metadata_proxy_user and its group."),
            ("user", "0644"),
            ("group", "0664"),
            ("all", "0666"),
        ],
        help="Who may connect to the socket. Whoever can connect can ask as any guest.",
    ),
    cfg.IntOpt(
        "metadata_backlog",
        default=4096,
        min=1,
        max=2**31 - 1,
        help="Connections that may wait on the socket to be accepted.",
    ),
    cfg.IntOpt(
        "metadata_workers",
        default=2,
        min=0,
        max=MAX_WORKERS,
        help="Worker processes; 0 means 1. Fewer workers share more of their lookups.",
    ),
    cfg.IntOpt(
        "metadata_threads",
        default=128,
        min=2,
        max=1024,
        help="Requests that one worker handles at once.",
    ),
    cfg.FloatOpt(
        "metadata_request_deadline",
        default=8,
        min=1,
        max=600,
        help="Seconds within which every request is answered, if only with 503.",
    ),
    cfg.FloatOpt(
        "identity_cache_seconds",
        default=0,
        min=0,
        max=30,
        help="Reuse a guest's identity for this long. If an address passes to another instance "
        "and Neutron's notice is late or lost, the new one can read the old one's data meanwhile.",
    ),
    cfg.HostAddressOpt("nova_metadata_host", default="127.0.0.1", help="Nova's metadata API."),
    cfg.PortOpt("nova_metadata_port", default=8775, min=1, help="The port of that API."),
    cfg.StrOpt(
        "nova_metadata_protocol",
        default="http",
        choices=["http", "https"],
        help="The protocol of that API.",
    ),
    cfg.StrOpt(
        "metadata_proxy_shared_secret",
        default="",
        secret=True,
        help="Signs instance ids. It must equal the option of the same name in nova.conf.",
    ),
    cfg.BoolOpt("nova_metadata_insecure", default=False, help="Do not verify Nova's certificate."),
    cfg.StrOpt("auth_ca_cert", help="A CA file or folder for Nova. Empty means the system's."),
    cfg.StrOpt("nova_client_cert", default="", help="A client certificate to show to Nova."),
    cfg.StrOpt("nova_client_priv_key", default="", help="The key of that certificate."),
]

IN_FILES: list[tuple[str | None, list[cfg.Opt]]] = [
    (None, [*COMMON, *METADATA, *dhcp.MODE, *dhcp.OFFER, *dhcp.SYNC, *dhcp.DNSMASQ]),
    ("agent", [*AGENT, *dhcp.AGENT]),
    ("ovs", dhcp.OVS),
    ("metadata_rate_limiting", dhcp.RATE_LIMITING),
    ("metadata_haproxy", dhcp.HAPROXY),
]


def list_opts() -> list[tuple[str | None, list[cfg.Opt]]]:
    """The entry point of oslo-config-generator."""
    return [(None, [SERVICES, *MASTER]), *IN_FILES]
