"""The DHCP service's options. Those shared with the stock agent keep their names and meanings."""

from oslo_config import cfg, types

_LONGEST = 2**31 - 1

MODE = [
    cfg.StrOpt(
        "dhcp_mode",
        default="dnsmasq",
        choices=[
            ("dnsmasq", "Serve the networks that Neutron schedules here, as the stock agent does."),
            (
                "builtin",
                "Serve the same networks from the agent itself, without dnsmasq or haproxy.",
            ),
            ("host", "Answer the guests on this compute host, with no dnsmasq or DHCP port."),
            ("calico", "Answer this host's guests in a Calico cloud, with ports read from etcd."),
        ],
        help="How the DHCP service works.",
    ),
    cfg.IntOpt(
        "builtin_dhcp_requests_per_second",
        default=1000,
        min=1,
        max=10**6,
        help="In the built-in mode, the DHCP requests that one network may send each second.",
    ),
    cfg.IntOpt(
        "builtin_dns_queries_per_second",
        default=4000,
        min=1,
        max=10**6,
        help="In the built-in mode, the UDP DNS queries that one network may send each second.",
    ),
    cfg.BoolOpt(
        "serve_routers",
        default=True,
        help="In host mode, whether to answer the metadata requests of routers on this node too. "
        "Set it to false on a compute node without routers, which then needs no metadata workers "
        "and sends no Metadata agent heartbeat.",
    ),
    cfg.BoolOpt(
        "host_fanout_hints",
        default=True,
        help="In host mode, sync when one of Neutron's fanout notifications reports a change. If "
        "false, a guest's DHCP request triggers a check of that guest's records instead.",
    ),
    cfg.FloatOpt(
        "host_sync_interval",
        default=300,
        min=1,
        max=86400,
        help="In host mode, the average number of seconds between periodic syncs with Neutron.",
    ),
    cfg.FloatOpt(
        "host_start_spread",
        default=30,
        min=0,
        max=3600,
        help="In host mode, the longest random delay, in seconds, of a sync that no guest is "
        "waiting for. It keeps hosts from all calling Neutron at once.",
    ),
    cfg.StrOpt(
        "host_dns_forwarding",
        default="all",
        choices=[
            ("all", "Forward for every guest."),
            ("routed", "Only for guests on a provider network or behind an external gateway."),
        ],
        help="In host mode, which guests may resolve external names through the DNS forwarders.",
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
    cfg.IntOpt(
        "host_dns_cache_kib",
        default=256,
        min=0,
        max=65536,
        help="In host mode, the memory in KiB for each network's cache of forwarded DNS answers. "
        "0 turns the cache off.",
    ),
    cfg.BoolOpt(
        "host_routes_via_own_address",
        default=False,
        help="In host mode, on subnets with no DHCP port, offer routes to DNS and metadata with "
        "the guest's own address as next hop. For DHCP clients that ignore on-link routes.",
    ),
]

OFFER = [
    cfg.StrOpt("dns_domain", default="openstacklocal", help="The DNS domain offered to guests."),
    cfg.IntOpt(
        "dhcp_lease_duration",
        default=86400,
        min=-1,
        max=_LONGEST,
        help="Seconds that a lease lasts; -1 means for ever.",
    ),
    cfg.IntOpt(
        "dhcp_renewal_time",
        default=0,
        min=0,
        max=_LONGEST,
        help="Seconds until a client renews its lease (T1); 0 means half of the lease.",
    ),
    cfg.IntOpt(
        "dhcp_rebinding_time",
        default=0,
        min=0,
        max=_LONGEST,
        help="Seconds until a client rebinds (T2); 0 means seven eighths of the lease.",
    ),
    cfg.BoolOpt("dhcp_broadcast_reply", default=False, help="Always broadcast DHCP replies."),
    cfg.BoolOpt(
        "dnsmasq_enable_addr6_list",
        default=False,
        help="Reserve all of a port's stateful IPv6 addresses in a subnet, not only one.",
    ),
    cfg.ListOpt("dnsmasq_dns_servers", default=[], help="Where guests' DNS queries are forwarded."),
    cfg.BoolOpt(
        "dnsmasq_local_resolv",
        default=False,
        help="If dnsmasq_dns_servers is empty, forward DNS to the servers in /etc/resolv.conf.",
    ),
]

SYNC = [
    cfg.IntOpt(
        "resync_interval", default=5, min=0, help="Seconds before a failed sync is tried again."
    ),
    cfg.IntOpt(
        "num_sync_threads",
        default=4,
        min=1,
        max=32,
        help="The number of RPC calls about networks that are sent to Neutron at once.",
    ),
    cfg.IntOpt(
        "rpc_response_max_timeout",
        default=600,
        min=1,
        help="The longest timeout of a sync, in seconds. The timeout doubles while syncs fail.",
    ),
]

DNSMASQ = [
    cfg.StrOpt(
        "dhcp_driver",
        default="neutron.agent.linux.dhcp.Dnsmasq",
        help="The DHCP driver. Only the default is supported.",
    ),
    cfg.StrOpt(
        "interface_driver",
        default="openvswitch",
        help="How DHCP ports are plugged: openvswitch, linuxbridge, null, or Neutron's class path "
        "for one of these.",
    ),
    cfg.BoolOpt(
        "ovs_use_veth", default=False, help="Plug DHCP ports as veth pairs, not OVS internal ports."
    ),
    cfg.StrOpt(
        "dhcp_confs", default="$state_path/dhcp", help="The folder for each network's files."
    ),
    cfg.StrOpt(
        "external_pids",
        default="$state_path/external/pids",
        help="The folder for haproxy's pid files.",
    ),
    cfg.StrOpt(
        "dnsmasq_config_file",
        default="",
        help="An extra config file for every dnsmasq. The built-in mode honours none of its lines.",
    ),
    cfg.StrOpt("dnsmasq_base_log_dir", help="The folder for each network's dnsmasq log."),
    cfg.StrOpt("dnsmasq_txt_record", default="", help="A TXT record to serve, as NAME,TEXT."),
    cfg.IntOpt("dnsmasq_lease_max", default=2**24, min=1, help="The maximum leases per dnsmasq."),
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
    cfg.StrOpt("availability_zone", default="nova", help="The DHCP agent's availability zone."),
    cfg.StrOpt(
        "root_helper",
        default="sudo",
        help="The command that starts the privileged helper as root. Unused if the agent is root.",
    ),
    cfg.StrOpt(
        "kill_scripts_path",
        default="/etc/neutron/kill_scripts/",
        help="The folder with the dnsmasq-kill and haproxy-kill scripts, for deployments that run "
        "those daemons in containers.",
    ),
    cfg.IntOpt(
        "check_child_processes_interval",
        default=60,
        min=0,
        help="Seconds between checks that each network is still served; 0 disables them. A "
        "dnsmasq that exits is always noticed at once.",
    ),
]

OVS = [
    cfg.StrOpt("integration_bridge", default="br-int", help="The OVS integration bridge."),
    cfg.StrOpt(
        "datapath_type",
        default="system",
        choices=["system", "netdev"],
        help="The integration bridge's datapath. With netdev, host mode adds OpenFlow rules that "
        "drop the requests it answers, so that no second server answers them.",
    ),
    cfg.StrOpt(
        "ovsdb_connection",
        default="tcp:127.0.0.1:6640",
        help="The address of OVSDB, as tcp:HOST:PORT, ssl:HOST:PORT or unix:PATH. The OVN "
        "service's default is unix:/var/run/openvswitch/db.sock.",
    ),
    cfg.IntOpt("ovsdb_timeout", default=10, min=1, help="Seconds to wait for OVSDB."),
    cfg.StrOpt("ssl_key_file", help="The private key for an ssl: ovsdb_connection."),
    cfg.StrOpt("ssl_cert_file", help="The client certificate for an ssl: ovsdb_connection."),
    cfg.StrOpt("ssl_ca_cert_file", help="The CA certificate for an ssl: ovsdb_connection."),
]

RATE_LIMITING = [
    cfg.BoolOpt("rate_limit_enabled", default=False, help="Limit each guest's metadata requests."),
    cfg.ListOpt(
        "ip_versions",
        default=[4],
        item_type=types.Integer(choices=[4, 6]),
        help="The IP version whose requests are rate-limited: 4 or 6, but not both.",
    ),
    cfg.IntOpt("base_window_duration", default=10, min=1, help="Seconds in the base window."),
    cfg.IntOpt(
        "base_query_rate_limit", default=10, min=0, help="Requests per guest per base window."
    ),
    cfg.IntOpt("burst_window_duration", default=10, min=1, help="Seconds in the burst window."),
    cfg.IntOpt(
        "burst_query_rate_limit", default=10, min=0, help="Requests per guest per burst window."
    ),
]

HAPROXY: list[cfg.Opt] = [
    cfg.IntOpt(
        f"timeout_{name}",
        default=seconds,
        min=1,
        help=f"haproxy's `timeout {name.replace('_', '-')}`, in seconds."
        + " The built-in mode applies it too." * (name in ("server", "http_request")),
    )
    for name, seconds in (
        ("connect", 30),
        ("client", 32),
        ("server", 32),
        ("http_request", 30),
        ("http_keep_alive", 30),
    )
]
