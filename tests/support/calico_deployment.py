"""A routed compute host with a real agent in Calico mode, a real etcd, and guests."""

import contextlib

from tests.support import wait
from tests.support.agent import COMMAND, Agent
from tests.support.deployment import Deployment, ini
from tests.support.dhcp_clients import DEVICE
from tests.support.etcd import Etcd
from tests.support.fake_neutron.calico_driver import HOST, CalicoDriver
from tests.support.felix import RoutedHost
from tests.support.host_deployment import HostDeployment


def wait_offered(vm, address):
    """Wait until the guest is offered this IPv4 address, or with None, nothing."""
    seconds = 5 if address else 1
    wait.until(
        lambda: vm.wire.offered(vm.mac, seconds, 0.2) == address, 90, f"an offer of {address}"
    )


def ack(vm):
    with vm.wire.probe(vm.mac) as probe:
        return probe.lease4()[1] or {}


def set_up(vm):
    """Do what a client does with the lease of a port in a /24."""
    address = vm.port["fixed_ips"][0]["ip_address"]
    gateway = f"{address.rpartition('.')[0]}.1"
    vm.ip(f"address replace {address}/24 dev {DEVICE}", f"route replace default via {gateway}")
    return vm


class CalicoDeployment(HostDeployment):
    """The agent is given no broker. It reaches each member of etcd through one of `relays`."""

    def __init__(self, region="", **etcd):
        Deployment.__init__(self)
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.etcd = self.enter_context(Etcd(self.folder / "etcd", **etcd))
            self.host = self.enter_context(RoutedHost())
            self.host.relay(self.nova.server_port)
            self.relays = [self.host.relay(self.etcd.port, m.address) for m in self.etcd.members]
            undo.pop_all()
        self.neutron, self.agent = CalicoDriver(self.etcd, region), None
        self.saved = self.folder / "metadata-proxy.dhcp" / "calico" / "guests.json"

    def configure(self, **options):
        """Write the config. An option's name may start with its section. None leaves it out."""
        usual = {
            "host": HOST,
            "state_path": self.folder,
            "dhcp_mode": "calico",
            "calico.etcd_host": ", ".join(each.address for each in self.etcd.members),
            "calico.etcd_port": self.etcd.port,
        }
        self.config.write_text(ini({k: v for k, v in (usual | options).items() if v is not None}))

    def start(self, services="dhcp", *, command=COMMAND, prefix=(), pass_fds=(), **options):
        """Start an agent, without waiting."""
        if "metadata" in (services or ""):
            secret, port = self.nova.secret, self.nova.server_port
            options = {"metadata_proxy_shared_secret": secret, "nova_metadata_port": port} | options
        self.configure(**options)
        argv = ["--config-file", self.config, f"--health-bind=127.0.0.1:{self.health_port}"]
        argv += ["--services", services] if services else []
        prefix = [*self.host.prefix, *prefix]
        self.agent = Agent(*argv, prefix=prefix, command=command, pass_fds=pass_fds)
        return self.enter_context(self.agent)

    def wait_saved(self, *ports):
        wait.until(lambda: all(p["id"] in self.saved_text() for p in ports), what="the state file")

    @contextlib.contextmanager
    def cut_off(self):
        self.relays.pop().close()
        try:
            yield
        finally:
            self.relays.append(self.host.relay(self.etcd.port))
