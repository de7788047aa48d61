"""The files and command lines with which five deployers start the metadata agent.

Each function writes its deployer's files to a ConfigFolder, and returns the command's arguments
and where the agent logs.
"""

from dataclasses import dataclass
from pathlib import Path

from tests.lab.layout import LOOPBACK, QUORUM_VHOST, Lab

SERVER_OPTIONS = """
core_plugin = ml2
service_plugins = router
auth_strategy = keystone
bind_host = 127.0.0.1
bind_port = 9696
api_paste_config = api-paste.ini
api_workers = 4
rpc_workers = 3
rpc_state_report_workers = 3
rpc_response_timeout = 60
rpc_response_max_timeout = 600
executor_thread_pool_size = 64
agent_down_time = 75
dhcp_agents_per_network = 2
dhcp_lease_duration = 86400
dns_domain = openstacklocal.
interface_driver = openvswitch
l3_ha = true
max_l3_agents_per_router = 3
allow_overlapping_ips = true
allow_automatic_l3agent_failover = true
default_availability_zones = nova
notify_nova_on_port_status_changes = true
notify_nova_on_port_data_changes = true
"""
FOREIGN_SECTIONS = """
[database]
connection = mysql+pymysql://neutron:pa$$word#1@127.0.0.1:1/neutron
max_retries = -1
[keystone_authtoken]
www_authenticate_uri = http://127.0.0.1:1
password = a $secret ; with # marks
cafile =
memcached_servers = 127.0.0.1:1,127.0.0.1:2
[nova]
auth_type = password
endpoint_type = internal
[placement]
region_name = RegionOne
[designate]
url = http://127.0.0.1:1/v2
[privsep]
helper_command = sudo neutron-rootwrap /etc/neutron/rootwrap.conf privsep-helper
[oslo_policy]
policy_file = /etc/neutron/policy.yaml
[oslo_middleware]
enable_proxy_headers_parsing = true
[oslo_messaging_notifications]
driver = noop
[agent]
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf
"""
QUORUM = """
rabbit_quorum_queue = true
rabbit_transient_quorum_queue = true
rabbit_stream_fanout = true
rabbit_qos_prefetch_count = 1
use_queue_manager = true
heartbeat_in_pthread = false
"""
DHCP_AGENT = """
[DEFAULT]
interface_driver = openvswitch
dhcp_driver = neutron.agent.linux.dhcp.Dnsmasq
dnsmasq_config_file = /etc/neutron/dnsmasq.conf
dnsmasq_dns_servers = 192.0.2.1,192.0.2.2
dnsmasq_lease_max = 16777216
num_sync_threads = 4
force_metadata = true
enable_isolated_metadata = true
enable_metadata_network = false
[AGENT]
availability_zone = nova
[ovs]
ovsdb_connection = tcp:127.0.0.1:1
ovsdb_timeout = 10
"""


@dataclass(frozen=True)
class ConfigFolder:
    lab: Lab
    dir: Path
    host: str

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def folder(self, name):
        (self.dir / name).mkdir(parents=True, exist_ok=True)
        return self.dir / name

    def files(self, url, neutron="", metadata=""):
        """Write the two files that all deployers pass. The extra text starts in [DEFAULT]."""
        neutron_conf = (
            f"[DEFAULT]\nhost = {self.host}\nstate_path = {self.dir}\ntransport_url = {url}\n"
            f"{SERVER_OPTIONS}{neutron}\n{FOREIGN_SECTIONS}"
            "[oslo_concurrency]\nlock_path = $state_path/lock\n"
        )
        metadata_ini = (
            f"[DEFAULT]\nnova_metadata_host = {LOOPBACK}\n"
            f"nova_metadata_port = {self.lab.port('nova')}\nnova_metadata_protocol = http\n"
            f"metadata_proxy_shared_secret = {self.lab.secret}\n{metadata}\n"
        )
        return [
            *("--config-file", self.write("neutron.conf", neutron_conf)),
            *("--config-file", self.write("metadata_agent.ini", metadata_ini)),
        ]

    def trust(self):
        return self.write("ca.pem", self.lab.broker_ca.read_text())


def kolla(site):
    neutron = f"""
debug = False
log_dir = {site.folder("log")}
use_stderr = False
[oslo_messaging_rabbit]
ssl = true
ssl_ca_file = {site.trust()}
hostname = {site.host}
{QUORUM}"""
    url = site.lab.broker_url("amqps", QUORUM_VHOST, hosts=3)
    arguments = site.files(url, neutron, "auth_ca_cert =\nmetadata_workers = 2")
    return arguments, site.dir / "log/neutron-metadata-agent.log"


def helm(site):
    logging_conf = """
[loggers]
keys = root,neutron,neutron_taas
[handlers]
keys = stdout,stderr,null
[formatters]
keys = context,default
[logger_root]
level = WARNING
handlers = null
[logger_neutron]
level = INFO
handlers = stdout
qualname = neutron
[logger_neutron_taas]
level = INFO
handlers = stdout
qualname = neutron_taas
[logger_amqp]
level = WARNING
handlers = stderr
qualname = amqp
[handler_null]
class = logging.NullHandler
formatter = default
args = ()
[handler_stdout]
class = StreamHandler
args = (sys.stdout,)
formatter = context
[handler_stderr]
class = StreamHandler
args = (sys.stderr,)
formatter = context
[formatter_context]
class = oslo_log.formatters.ContextFormatter
datefmt = %Y-%m-%d %H:%M:%S
[formatter_default]
format = %(message)s
"""
    neutron = f"""
log_config_append = {site.write("logging.conf", logging_conf)}
metadata_proxy_socket = {site.dir}/metadata_proxy
[agent]
root_helper_daemon = sudo neutron-rootwrap-daemon /etc/neutron/rootwrap.conf
[oslo_messaging_rabbit]
hostname = {site.host}
amqp_durable_queues = false
rabbit_quorum_queues = true
{QUORUM}"""
    cache = "[cache]\nenabled = true\nbackend = dogpile.cache.memcached\n"
    arguments = site.files(site.lab.broker_url(vhost=QUORUM_VHOST, hosts=2), neutron, cache)
    return [*arguments, "--config-dir", site.folder("neutron.conf.d")], "stdout"


def rdo(site):
    """The secret comes from the last folder, which must win over the file."""
    packaged = site.write("neutron-dist.conf", "[DEFAULT]\nuse_stderr = False\nverbose = True\n")
    secret = "[DEFAULT]\nmetadata_proxy_shared_secret = "
    site.write("conf.d/neutron-metadata-agent/secret.conf", secret + site.lab.secret)
    log = site.folder("log") / "metadata-agent.log"
    return [
        *("--config-file", packaged),
        *site.files(site.lab.transport_url, metadata=f"{secret}outdated"),
        *("--config-dir", site.folder("conf.d/common")),
        *("--config-dir", site.dir / "conf.d/neutron-metadata-agent"),
        *("--log-file", log),
    ], log


def debian(site):
    log = site.folder("log") / "neutron-metadata-agent.log"
    _, neutron_conf, _, metadata_ini = site.files(site.lab.transport_url)
    files = [f"--config-file={path}" for path in (neutron_conf, metadata_ini)]
    return [*files, f"--log-file={log}"], log


def openstack_ansible(site):
    neutron = f"""
use_journal = True
[agent]
report_interval = 60
[oslo_messaging_rabbit]
hostname = {site.host}
ssl_ca_file = {site.trust()}
{QUORUM}
[AGENT]
availability_zone = nova
"""
    metadata = "metadata_workers = 2\nmetadata_backlog = 4096\nnova_metadata_insecure = False"
    url = site.lab.broker_url("amqps", QUORUM_VHOST, hosts=3) + "?ssl=1&ssl_version=TLSv1_2"
    return site.files(url, neutron, metadata), "journal"
