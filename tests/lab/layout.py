"""Where one lab keeps things and how to reach it. Labs share no state, so several can run."""

import hashlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

NEUTRON_RELEASE = "29.0.0"
LOOPBACK = "127.0.0.1"
AGENT_HOST = "lab-host-0"
LISTENERS = (
    "rabbitmq",
    "erlang",
    "epmd",
    "mariadb",
    "neutron-api",
    "nova",
    "fake-nova",
    "amqps",
    "debug-nova",
    "caching-nova",
)
# The virtual host on which `quorum-rpc` serves: one virtual host cannot mix the kinds of queue.
QUORUM_VHOST = "quorum"
# What a wipe deletes. Everything else in the lab's directory is a cache of installs.
DATA_DIRS = ("etc", "log", "run", "state", "site", "home", "mysql", "rabbitmq")
# Modules that import Neutron or Nova, and so run only in the lab's venv.
INSIDE = Path(__file__).resolve().with_name("inside")


class LabError(Exception):
    """The lab could not do what was asked; the message says why."""


def _path(relative):
    return property(lambda lab: lab.dir / relative)


@dataclass(frozen=True)
class Lab:
    dir: Path
    nova_venv: Path
    port_base: int
    neutron_release: str = NEUTRON_RELEASE
    # The ML2/OVN lab is in the other's folder, has the ports after its, and shares its installs.
    has_ovn: bool = False

    etc = _path("etc")
    log = _path("log")
    run = _path("run")
    state = _path("state")
    site = _path("site")
    mysql = _path("mysql")
    broker_ca = _path("etc/broker-ca.pem")
    inventory = _path("etc/inventory.json")
    neutron_conf = _path("etc/neutron.conf")
    metadata_ini = _path("etc/metadata_agent.ini")
    dhcp_ini = _path("etc/dhcp_agent.ini")
    metadata_socket = _path("state/metadata_proxy")
    passthrough_socket = _path("run/passthrough.sock")
    mysql_socket = _path("run/mysql.sock")
    northbound = _path("run/ovn-nb.sock")
    southbound = _path("run/ovn-sb.sock")

    @classmethod
    def from_environment(cls, *, has_ovn=False):
        setting = os.environ.get
        directory = Path(setting("LAB_DIR") or Path.home() / ".cache/openstack-lab").resolve()
        release = setting("LAB_NEUTRON") or NEUTRON_RELEASE
        venv = Path(setting("LAB_VENV") or directory / f"venv-{NEUTRON_RELEASE}").absolute()
        port_base = int(setting("LAB_PORT_BASE") or 27100)
        return cls(directory / "ovn" if has_ovn else directory, venv, port_base, release, has_ovn)

    @property
    def root(self):
        """LAB_DIR, which holds the caches of both labs."""
        return self.dir.parent if self.has_ovn else self.dir

    @property
    def python(self):
        return self.venv / "bin/python"

    @property
    def venv(self):
        """Neutron's venv. Only the default release can share Nova's libraries."""
        if self.neutron_release == NEUTRON_RELEASE:
            return self.nova_venv
        return self.nova_venv.with_name(f"venv-{self.neutron_release}")

    @property
    def fabric(self):
        """The namespace that holds the DHCP agent's bridges."""
        return "lab-fabric-" + hashlib.sha256(bytes(self.dir)).hexdigest()[:6]

    @property
    def secret(self):
        """One random value per lab: broker and database password, and metadata secret."""
        path = self.etc / "secret"
        if not path.exists():
            self.etc.mkdir(parents=True, exist_ok=True, mode=0o700)
            path.write_text(secrets.token_hex(16))
        return path.read_text()

    @property
    def transport_url(self):
        """Neutron needs no broker under OVN, so that lab has none."""
        return "fake:/" if self.has_ovn else self.broker_url()

    def broker_url(self, listener="rabbitmq", vhost="", hosts=1):
        """Deployers list each member of a cluster; `hosts` repeats the lab's one broker."""
        members = [f"lab:{self.secret}@{self.address(listener)}"] * hosts
        return f"rabbit://{','.join(members)}/{vhost}"

    def database_url(self, name):
        return f"mysql+pymysql://lab:{self.secret}@{self.address('mariadb')}/{name}?charset=utf8"

    def port(self, listener):
        return self.port_base + len(LISTENERS) * self.has_ovn + LISTENERS.index(listener)

    def address(self, listener):
        return f"{LOOPBACK}:{self.port(listener)}"

    def url(self, listener):
        return f"http://{self.address(listener)}"

    def environment(self):
        """The whole environment of every process the lab starts."""
        values = {
            "PATH": f"{self.venv}/bin:{self.nova_venv}/bin:{os.environ['PATH']}:/usr/sbin:/sbin",
            "HOME": self.dir / "home",
            "TMPDIR": self.run,
            "LANG": "C.UTF-8",
            "PYTHONPATH": f"{INSIDE}:{self.site}",
            "PYTHONPYCACHEPREFIX": self.root / "bytecode",
            "LAB_FABRIC": self.fabric,
            # Outside uWSGI, only this tells ML2/OVN how many API workers share OVN's events.
            "ASGI_WORKERS": 1,
            "OS_NEUTRON_CONFIG_DIR": self.etc,
            "OS_NEUTRON_CONFIG_FILES": "neutron.conf;server.ini",
            "OS_NOVA_CONFIG_DIR": self.etc,
            "OS_NOVA_CONFIG_FILES": "nova-paste.ini;nova.conf",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": self.port("epmd"),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": "lab@localhost",
            "RABBITMQ_DIST_PORT": self.port("erlang"),
            "RABBITMQ_CONF_ENV_FILE": self.etc / "rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": self.etc / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.etc / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.etc / "enabled_plugins",
            "RABBITMQ_MNESIA_BASE": self.dir / "rabbitmq",
            "RABBITMQ_LOG_BASE": self.log,
            # Erlang's busy waiting would take CPU from whatever is being measured.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }
        return {name: str(value) for name, value in values.items()}

    def summary(self):
        """What a shell needs in order to run another agent against this lab."""
        values = {
            "LAB_DIR": self.root,
            "LAB_VENV": self.nova_venv,
            "LAB_PORT_BASE": self.port_base,
            "LAB_NEUTRON": self.neutron_release,
            "LAB_TRANSPORT_URL": self.transport_url,
            "LAB_NEUTRON_URL": self.url("neutron-api"),
            "LAB_NOVA_URL": self.url("nova"),
            "LAB_FAKE_NOVA_URL": self.url("fake-nova"),
            "LAB_METADATA_SECRET": self.secret,
            "LAB_METADATA_SOCKET": self.metadata_socket,
            "LAB_PASSTHROUGH_SOCKET": self.passthrough_socket,
            "LAB_NEUTRON_CONF": self.neutron_conf,
            "LAB_METADATA_INI": self.metadata_ini,
            "LAB_DHCP_INI": self.dhcp_ini,
            "LAB_INVENTORY": self.inventory,
            "LAB_AGENT_HOST": AGENT_HOST,
            "LAB_FABRIC": self.fabric,
        }
        return {name: str(value) for name, value in values.items()}
