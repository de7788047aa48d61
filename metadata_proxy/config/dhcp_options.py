"""The DHCP service's options. Those shared with the stock agent keep their names and meanings."""

from oslo_config import cfg, types

_LONGEST = 2**31 - 1

MODE = [
    cfg.StrOpt(
        "dhcp_mode",
        default="dnsmasq",
        choices=[
            ("dnsmasq", "Serve the networks that Neutron schedules here, as the stock agent does."),
            ("host", "Answer the guests on this compute host, with no dnsmasq or DHCP port."),
        ],
        help="How the DHCP service works.",
    ),
    cfg.BoolOpt(
        "host_fanout_hints",
        default=True,
        help="In host mode, learn of changes from Neutron's cloud-wide fanouts. Without them, "
        "a guest's request causes a sync, at most every 5 s.",
    ),
    cfg.FloatOpt(
        "host_sync_interval",
        default=300,
        min=1,
        max=86400,
        help="In host mode, the mean seconds between syncs when nothing asks for one.",
    ),
    cfg.FloatOpt(
        "host_start_spread",
        default=30,
        min=0,
        max=3600,
        help="In host mode, the seconds over which hosts spread syncs that no guest waits for.",
    ),
    cfg.StrOpt(
        "host_dns_forwarding",
        default="all",
        choices=[
            ("all", "Forward for every guest."),
            ("routed", "Only for guests on a provider network or behind an external gateway."),
        ],
        help="In host mode, whose queries for outside names are forwarded.",
    ),
    cfg.IntOpt(
        "host_dns_queries_per_second",
        default=1024,
        min=1,
        max=100_000,
        help="In host mode, the DNS queries that one guest may send each second.",
    ),
    cfg.IntOpt(
        "host_dns_open_queries",
        default=256,
        min=1,
        max=4096,
        help="In host mode, the unanswered DNS queries and connections that one guest may have.",
    ),
    cfg.BoolOpt(
        "host_routes_via_own_address",
        default=False,
        help="In host mode, on subnets with no DHCP port, name the guest's own address as the "
        "next hop to DNS and metadata, for DHCP clients that ignore on-link routes.",
    ),
]

OFFER = [
    cfg.StrOpt("dns_domain", default="openstacklocal", help="The domain that guests are given."),
    cfg.IntOpt(
        "dhcp_lease_duration",
        default=86400,
        min=-1,
        max=_LONGEST,
        help="Seconds that a lease lasts; -1 means for ever.",
    ),
    cfg.IntOpt(
        "dhcp_renewal_time", default=0, min=0, max=_LONGEST, help="T1; 0 means half the lease."
    ),
    cfg.IntOpt(
        "dhcp_rebinding_time", default=0, min=0, max=_LONGEST, help="T2; 0 means seven eighths."
    ),
    cfg.BoolOpt("dhcp_broadcast_reply", default=False, help="Broadcast offers to all clients."),
    cfg.BoolOpt(
        "dnsmasq_enable_addr6_list",
        default=False,
        help="Reserve all of a port's stateful IPv6 addresses in a subnet, not only one.",
    ),
    cfg.ListOpt("dnsmasq_dns_servers", default=[], help="Where guests' DNS queries are forwarded."),
    cfg.BoolOpt(
        "dnsmasq_local_resolv",
        default=False,
        help="Without dnsmasq_dns_servers, forward to the servers in /etc/resolv.conf.",
    ),
]

SYNC = [
    cfg.IntOpt(
        "resync_interval", default=5, min=0, help="Seconds before a failed sync is tried again."
    ),
    cfg.IntOpt(
        "num_sync_threads", default=4, min=1, max=32, help="Calls about networks sent at once."
    ),
    cfg.IntOpt(
        "rpc_response_max_timeout",
        default=600,
        min=1,
        help="The limit to which a sync's timeout doubles as it keeps failing.",
    ),
]

DNSMASQ = [
    cfg.StrOpt(
        "dhcp_driver", default="neutron.agent.linux.dhcp.Dnsmasq", help="No other is supported."
    ),
    cfg.StrOpt(
        "interface_driver",
        default="openvswitch",
        help="openvswitch, linuxbridge or null, or the stock class path of one.",
    ),
    cfg.BoolOpt("ovs_use_veth", default=False, help="Plug a veth, not an internal port."),
    cfg.StrOpt("dhcp_confs", default="$state_path/dhcp", help="The folder for dnsmasq's files."),
    cfg.StrOpt(
        "external_pids", default="$state_path/external/pids", help="The folder for haproxy's pids."
    ),
    cfg.StrOpt("dnsmasq_config_file", default="", help="More settings for every dnsmasq."),
    cfg.StrOpt("dnsmasq_base_log_dir", help="Log each network's DHCP and DNS below this folder."),
    cfg.StrOpt("dnsmasq_txt_record", default="", help="A TXT record to serve, as NAME,TEXT."),
    cfg.IntOpt("dnsmasq_lease_max", default=2**24, min=1, help="Leases that one dnsmasq holds."),
    cfg.BoolOpt(
        "enable_isolated_metadata", default=False, help="Serve metadata on subnets with no router."
    ),
    cfg.BoolOpt("force_metadata", default=False, help="Serve metadata on every subnet."),
    cfg.BoolOpt(
        "enable_metadata_network",
        default=False,
        help="Let a subnet of 169.254.0.0/16 serve metadata to all networks of its router.",
    ),
]

AGENT = [
    cfg.StrOpt("availability_zone", default="nova", help="The DHCP agent's zone."),
    cfg.StrOpt(
        "root_helper", default="sudo", help="Starts the privileged helper, unless we are root."
    ),
    cfg.StrOpt(
        "kill_scripts_path",
        default="/etc/neutron/kill_scripts/",
        help="Where dnsmasq-kill and haproxy-kill are, if those run in containers.",
    ),
    cfg.IntOpt(
        "check_child_processes_interval",
        default=60,
        min=0,
        help="Seconds between checks that each dnsmasq answers; 0 makes none. "
        "One that ends is noticed at once.",
    ),
]

OVS = [
    cfg.StrOpt("integration_bridge", default="br-int", help="The bridge for DHCP ports."),
    cfg.StrOpt(
        "datapath_type",
        default="system",
        choices=["system", "netdev"],
        help="With netdev, host mode adds flows that drop what it captures.",
    ),
    cfg.StrOpt("ovsdb_connection", default="tcp:127.0.0.1:6640", help="Open vSwitch's database."),
    cfg.IntOpt("ovsdb_timeout", default=10, min=1, help="Seconds to wait for it."),
    cfg.StrOpt("ssl_key_file", help="The key for an ssl: connection."),
    cfg.StrOpt("ssl_cert_file", help="Its certificate."),
    cfg.StrOpt("ssl_ca_cert_file", help="The database's CA."),
]

RATE_LIMITING = [
    cfg.BoolOpt("rate_limit_enabled", default=False, help="Limit each guest's metadata requests."),
    cfg.ListOpt(
        "ip_versions",
        default=[4],
        item_type=types.Integer(choices=[4, 6]),
        help="The one IP version that is limited.",
    ),
    cfg.IntOpt("base_window_duration", default=10, min=1, help="Seconds in the long window."),
    cfg.IntOpt("base_query_rate_limit", default=10, min=0, help="Requests that it allows."),
    cfg.IntOpt("burst_window_duration", default=10, min=1, help="Seconds in the short window."),
    cfg.IntOpt("burst_query_rate_limit", default=10, min=0, help="Requests that it allows."),
]

HAPROXY: list[cfg.Opt] = [
    cfg.IntOpt(f"timeout_{name}", default=seconds, min=1, help="haproxy's timeout, in seconds.")
    for name, seconds in (
        ("connect", 30),
        ("client", 32),
        ("server", 32),
        ("http_request", 30),
        ("http_keep_alive", 30),
    )
]
