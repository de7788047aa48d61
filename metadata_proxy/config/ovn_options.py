"""The options of the service `ovn-metadata`. They keep the stock agent's names and meanings."""

from oslo_config import cfg

# Under OVN, `[ovs] ovsdb_connection` has this default instead.
LOCAL_SWITCH = "unix:/var/run/openvswitch/db.sock"


def _timeout(database: str) -> cfg.Opt:
    return cfg.IntOpt(
        "ovsdb_connection_timeout",
        default=180,
        min=1,
        help=f"Seconds without an answer from {database}, after which the OVN service starts its "
        "connection afresh.",
    )


OVN = [
    cfg.StrOpt(
        "ovn_sb_connection",
        default="tcp:127.0.0.1:6642",
        help="The servers of OVN's southbound database, separated by commas. Each is "
        "tcp:HOST:PORT, ssl:HOST:PORT or unix:PATH, and may be a cluster's member or a relay.",
    ),
    cfg.StrOpt("ovn_sb_private_key", default="", help="The private key for an ssl: connection."),
    cfg.StrOpt("ovn_sb_certificate", default="", help="The certificate for an ssl: connection."),
    cfg.StrOpt(
        "ovn_sb_ca_cert", default="", help="The CA that has signed the server's certificate."
    ),
    cfg.IntOpt(
        "ovsdb_probe_interval",
        default=60_000,
        min=0,
        help="Milliseconds of silence after which a database is probed; 0 disables the probes. A "
        "server that ignores a probe for as long again is disconnected.",
    ),
    _timeout("the southbound database"),
]

OVS = [_timeout("Open vSwitch's database")]
