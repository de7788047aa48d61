"""Writes the config files of the lab's servers and of the agents that run against them."""

import shutil

import trustme

from tests.lab.layout import AGENT_HOST, DATA_DIRS, LOOPBACK, QUORUM_VHOST

# Short, so that a test soon sees a silent agent as dead.
OVN_AGENT_DOWN_SECONDS = 10
DATABASES = ("neutron", "nova", "nova_api", "nova_cell0")
QUORUM_QUEUES = {
    "oslo_messaging_rabbit.rabbit_quorum_queue": True,
    "oslo_messaging_rabbit.rabbit_transient_quorum_queue": True,
    "oslo_messaging_rabbit.rabbit_stream_fanout": True,
    "oslo_messaging_rabbit.rabbit_qos_prefetch_count": 1,
}


def write_ini(path, options):
    """Write `{"section.option": value}`. A name without a section goes to DEFAULT."""
    sections = {"DEFAULT": []}
    for key, value in options.items():
        section, _, option = key.rpartition(".")
        sections.setdefault(section or "DEFAULT", []).append(f"{option} = {value}\n")
    path.write_text("\n".join(f"[{name}]\n{''.join(lines)}" for name, lines in sections.items()))
    return path


def write_all(lab):
    for name in DATA_DIRS:
        (lab.dir / name).mkdir(parents=True, exist_ok=True, mode=0o700 if name == "etc" else 0o755)
    for write in (_agents, _neutron, _nova, _rabbitmq, _mariadb, _fake_nova):
        write(lab)


def _agents(lab):
    common = {
        "host": AGENT_HOST,
        "transport_url": lab.transport_url,
        "state_path": lab.state,
        "oslo_concurrency.lock_path": lab.state / "lock",
        "agent.root_helper": "env",
    }
    metadata = {
        "nova_metadata_host": LOOPBACK,
        "nova_metadata_port": lab.port("nova"),
        "metadata_proxy_shared_secret": lab.secret,
        "metadata_proxy_socket": lab.metadata_socket,
    }
    dhcp = {
        "interface_driver": "lab_interface.VethBridgeDriver",
        "metadata_proxy_socket": lab.metadata_socket,
        "enable_isolated_metadata": False,
        "force_metadata": False,
    }
    write_ini(lab.neutron_conf, common)
    write_ini(lab.metadata_ini, metadata)
    write_ini(lab.dhcp_ini, dhcp)
    for overrides in ("stock-metadata.ini", "stock-dhcp.ini"):
        (lab.etc / overrides).touch()


def write_server(lab, overrides=None):
    """Write the config file that only the Neutron servers read, at their start."""
    options = {
        "host": "lab-controller",
        "auth_strategy": "noauth",
        "core_plugin": "ml2",
        "service_plugins": "router,segments,trunk",
        "api_paste_config": lab.venv / "etc/neutron/api-paste.ini",
        "rpc_workers": 1,
        "rpc_state_report_workers": 1,
        "dns_domain": "lab.test.",
        "notify_nova_on_port_status_changes": False,
        "notify_nova_on_port_data_changes": False,
        "database.connection": lab.database_url("neutron"),
        "quotas.quota_driver": "neutron.db.quota.driver_null.DbQuotaDriverNull",
        "ml2.type_drivers": "vxlan,flat,local",
        "ml2.project_network_types": "vxlan",
        "ml2.tenant_network_types": "vxlan",
        "ml2.mechanism_drivers": "openvswitch,l2population,lab",
        "ml2.extension_drivers": "port_security,dns",
        "ml2_type_vxlan.vni_ranges": "1:2000",
    }
    options |= _ml2_ovn(lab) if lab.has_ovn else {}
    write_ini(lab.etc / "server.ini", options | (overrides or {}))


def _ml2_ovn(lab):
    return {
        "service_plugins": "ovn-router,segments,trunk",
        "agent_down_time": OVN_AGENT_DOWN_SECONDS,
        "dhcp_agent_notification": False,
        "rpc_workers": 0,
        "rpc_state_report_workers": 0,
        # These three are for neutron-server, in the releases that have it.
        "api_workers": 1,
        "bind_host": LOOPBACK,
        "bind_port": lab.port("neutron-api"),
        "ml2.type_drivers": "geneve,flat,local",
        "ml2.project_network_types": "geneve",
        "ml2.tenant_network_types": "geneve",
        "ml2.mechanism_drivers": "ovn",
        "ml2_type_geneve.vni_ranges": "1:2000",
        "ml2_type_geneve.max_header_size": 38,
        "ovn.ovn_nb_connection": f"unix:{lab.northbound}",
        "ovn.ovn_sb_connection": f"unix:{lab.southbound}",
        "ovn.ovn_metadata_enabled": True,
        # Otherwise Neutron hands guests the resolvers of the machine that it runs on.
        "ovn.dns_servers": "192.0.2.53",
    }


def _neutron(lab):
    write_server(lab)
    # Only Nova's service role may do these, and without Keystone nobody has that.
    rules = "create_port_binding", "activate", "delete_port_binding", "update_port:binding:profile"
    (lab.etc / "policy.yaml").write_text("".join(f'"{rule}": "@"\n' for rule in rules))
    # This keeps a DHCP agent in its own zone from getting other tests' networks when it syncs. The
    # API must not have the setting: it would refuse routers, since no L3 agent is in that zone.
    write_ini(lab.etc / "rpc-only.ini", {"default_availability_zones": "nova"})
    quorum = {"transport_url": lab.broker_url(vhost=QUORUM_VHOST), **QUORUM_QUEUES}
    # Neutron logs nothing of its own about a lookup, and `debug` leaves the library at INFO.
    verbose = {"debug": True, "default_log_levels": "amqp=WARN,oslo_messaging=DEBUG"}
    write_ini(lab.etc / "quorum.ini", quorum | verbose)
    # ML2 finds mechanism drivers by entry point only.
    info = lab.site / "lab_drivers-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-drivers\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[neutron.ml2.mechanism_drivers]\nlab = lab_mechanism:BindAnywhere\n"
    )


def _nova(lab):
    options = {
        "host": "lab-controller",
        "my_ip": LOOPBACK,
        "transport_url": lab.transport_url,
        "state_path": lab.state,
        # Nova notices a stored password only when its cache expires, by default after 15 s.
        "api.metadata_cache_expiration": 4,
        "wsgi.api_paste_config": lab.etc / "nova-paste.ini",
        "database.connection": lab.database_url("nova"),
        "api_database.connection": lab.database_url("nova_api"),
        "oslo_concurrency.lock_path": lab.state / "lock",
        "neutron.service_metadata_proxy": True,
        "neutron.metadata_proxy_shared_secret": lab.secret,
        "neutron.auth_type": "none",
        "neutron.endpoint_override": lab.url("neutron-api"),
    }
    write_ini(lab.etc / "nova.conf", options)
    write_ini(lab.etc / "debug.ini", {"debug": True})
    # Nova asks Neutron's API for what it has not cached. A cloud restarts its API servers one at a
    # time, but the lab has only one.
    write_ini(lab.etc / "caching.ini", {"api.metadata_cache_expiration": 3600})
    shutil.copy(lab.nova_venv / "etc/nova/api-paste.ini", lab.etc / "nova-paste.ini")


def _rabbitmq(lab):
    (lab.etc / "enabled_plugins").write_text("[].\n")
    (lab.etc / "rabbitmq-env.conf").write_text("")
    if not lab.broker_ca.exists():
        authority = trustme.CA()
        certificate = authority.issue_cert(LOOPBACK)
        certificate.private_key_and_cert_chain_pem.write_to_path(lab.etc / "broker.pem")
        authority.cert_pem.write_to_path(lab.broker_ca)
    (lab.etc / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = {lab.address('rabbitmq')}\n"
        f"listeners.ssl.1 = {lab.address('amqps')}\n"
        f"ssl_options.certfile = {lab.etc / 'broker.pem'}\n"
        f"ssl_options.keyfile = {lab.etc / 'broker.pem'}\n"
        f"default_user = lab\ndefault_pass = {lab.secret}\n"
    )


def _mariadb(lab):
    user = f"lab@'{LOOPBACK}'"
    statements = [f"CREATE USER IF NOT EXISTS {user} IDENTIFIED BY '{lab.secret}';\n"]
    for name in DATABASES:
        statements.append(f"CREATE DATABASE IF NOT EXISTS {name} CHARACTER SET utf8;\n")
        statements.append(f"GRANT ALL ON {name}.* TO {user};\n")
    (lab.etc / "init.sql").write_text("".join(statements))


def _fake_nova(lab):
    (lab.etc / "haproxy.cfg").write_text(f"""\
global
    nbthread 1
    maxconn 2000
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
frontend fake_nova
    bind {lab.address("fake-nova")}
    http-request return status 200 content-type text/plain string "{"x" * 512}"
listen passthrough
    bind {lab.passthrough_socket}
    http-reuse always
    server fake_nova {lab.address("fake-nova")}
""")
