"""The general and metadata options. Those of the stock agents keep their names and meanings."""

import socket

from oslo_config import cfg

from metadata_proxy.config import calico_options as calico
from metadata_proxy.config import dhcp_options as dhcp
from metadata_proxy.config import ovn_options as ovn
from metadata_proxy.config.option_types import HostList
from metadata_proxy.model.constants import OVN_SERVICE, STOCK_NAMES

MAX_WORKERS = 256


SERVICES = cfg.ListOpt(
    "services",
    default=["metadata"],
    help=f"The services to run, separated by commas: {', '.join(STOCK_NAMES)}. "
    f"{OVN_SERVICE} must run alone.",
)

MASTER = [
    cfg.StrOpt(
        "health-bind",
        metavar="HOST:PORT",
        help="Serve the health checks and metrics on HOST:PORT or unix:PATH. Off by default.",
    ),
    cfg.StrOpt(
        "reporter",
        default="child",
        choices=[
            ("child", "The agent starts the reporter as a child process."),
            ("external", "You run metadata-proxy-reporter as a separate service."),
        ],
        help="How to run the reporter, the process that sends heartbeats to Neutron.",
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
        help="Seconds that a child process may be unresponsive before it is replaced.",
    ),
]

AGENT = [
    cfg.FloatOpt(
        "report_interval",
        default=30,
        min=0,
        max=86400,
        help="Seconds between heartbeats to Neutron; 0 disables them. Keep it under half of the "
        "Neutron server's agent_down_time.",
    ),
    cfg.BoolOpt("log_agent_heartbeats", default=False, help="Ask Neutron to log each heartbeat."),
]

METADATA = [
    cfg.StrOpt(
        "metadata_proxy_socket",
        default="$state_path/metadata_proxy",
        help="The unix socket to which haproxy, or the built-in mode, passes guests' requests.",
    ),
    cfg.StrOpt(
        "metadata_proxy_user",
        default="",
        help="The user (name or ID) that haproxy runs as. If the agent is started as root, its "
        "workers run as this user too.",
    ),
    cfg.StrOpt(
        "metadata_proxy_group",
        default="",
        help="The group (name or ID) that haproxy runs as. If the agent is started as root, its "
        "workers run in this group too.",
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
        help="The permissions of metadata_proxy_socket. Any process that can connect to it can "
        "request any guest's metadata.",
    ),
    cfg.IntOpt(
        "metadata_backlog",
        default=4096,
        min=1,
        max=2**31 - 1,
        help="The listen backlog of the metadata socket.",
    ),
    cfg.IntOpt(
        "metadata_workers",
        default=2,
        min=0,
        max=MAX_WORKERS,
        help="The number of metadata worker processes; 0 means 1. Each worker batches its port "
        "lookups, so fewer workers make fewer calls to Neutron.",
    ),
    cfg.IntOpt(
        "metadata_threads",
        default=128,
        min=2,
        max=1024,
        help="The number of requests that one worker handles at once.",
    ),
    cfg.FloatOpt(
        "metadata_request_deadline",
        default=8,
        min=1,
        max=600,
        help="Seconds after which an unfinished metadata request is answered with 503.",
    ),
    cfg.FloatOpt(
        "identity_cache_seconds",
        default=0,
        min=0,
        max=30,
        help="Seconds to cache which instance has an address; 0 disables the cache. If the "
        "address moves to another instance and Neutron's notification is late or lost, the "
        "new instance can read the old one's metadata for this long.",
    ),
    cfg.Opt(
        "nova_metadata_host",
        type=HostList(type_name="list of host addresses"),
        default="127.0.0.1",
        help="The host of Nova's metadata API, or several separated by commas. Requests go to the "
        "first host that works. The stock agent accepts only one host.",
    ),
    cfg.PortOpt("nova_metadata_port", default=8775, min=1, help="The port of Nova's metadata API."),
    cfg.StrOpt(
        "nova_metadata_protocol",
        default="http",
        choices=["http", "https"],
        help="The protocol of Nova's metadata API.",
    ),
    cfg.StrOpt(
        "metadata_proxy_shared_secret",
        default="",
        secret=True,
        help="The secret that signs requests to Nova. It must equal the same option in nova.conf.",
    ),
    cfg.StrOpt(
        "metadata_proxy_shared_secret_file",
        help="The absolute path of a file that holds only the shared secret. A reload reads it "
        "again. Set it instead of metadata_proxy_shared_secret.",
    ),
    cfg.StrOpt(
        "metadata_proxy_shared_secret_credential",
        help="The ID of the systemd credential that holds the shared secret, as in the unit's "
        "LoadCredential=ID:PATH. Set it instead of metadata_proxy_shared_secret.",
    ),
    cfg.BoolOpt("nova_metadata_insecure", default=False, help="Do not verify Nova's certificate."),
    cfg.StrOpt(
        "auth_ca_cert", help="The CA file or folder for verifying Nova. Default: system CAs."
    ),
    cfg.StrOpt("nova_client_cert", default="", help="The TLS client certificate for Nova."),
    cfg.StrOpt("nova_client_priv_key", default="", help="The private key of nova_client_cert."),
]

IN_FILES: list[tuple[str | None, list[cfg.Opt]]] = [
    (None, [*COMMON, *METADATA, *dhcp.MODE, *dhcp.OFFER, *dhcp.SYNC, *dhcp.DNSMASQ]),
    ("agent", [*AGENT, *dhcp.AGENT]),
    ("ovs", [*dhcp.OVS, *ovn.OVS]),
    ("ovn", ovn.OVN),
    ("calico", calico.CALICO),
    ("metadata_rate_limiting", dhcp.RATE_LIMITING),
    ("metadata_haproxy", dhcp.HAPROXY),
]


def list_opts() -> list[tuple[str | None, list[cfg.Opt]]]:
    """The entry point of oslo-config-generator."""
    return [(None, [SERVICES, *MASTER]), *IN_FILES]
