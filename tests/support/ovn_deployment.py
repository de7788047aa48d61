"""A chassis with a real agent under real OVN, a stand-in Neutron and Nova, and guests."""

import contextlib
import ipaddress
import json
import signal

from metadata_proxy.http import unix
from tests.support import ctl, guest, wait
from tests.support.agent import COMMAND, Agent, running
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.deployment import Deployment, ini, owner
from tests.support.dhcp_clients import DEVICE
from tests.support.fake_neutron.northbound import Northbound
from tests.support.host_deployment import HostDeployment
from tests.support.ovn import Central, Chassis

SERVICE, WORKER, CHASSIS = "ovn-metadata", "metadata-proxy: ovn-metadata worker", "node-1"
BOTH = SERVER_V4, METADATA_V6


def try_fetch(vm, server=SERVER_V4):
    """Return the answer, or None if the guest gets no connection within a second."""
    try:
        connection = vm.connect(server, 80, timeout=1)
    except OSError:
        return None
    with connection:
        connection.settimeout(30)
        connection.sendall(guest.request(None))
        return guest.read(connection)


def assert_served(*vms, servers=BOTH):
    for vm in vms:
        for server in servers:
            assert owner(vm.fetch(server=server)) == vm.port["device_id"]


def wait_served(*vms, servers=BOTH):
    """Retry as cloud-init does. The first answer other than 503 must be the guest's own."""
    for vm in vms:
        for server in servers:

            def answer(vm=vm, server=server):
                return (found := try_fetch(vm, server)) and found.status != 503 and found

            assert owner(wait.until(answer, 60, f"{vm.outer}'s answer")) == vm.port["device_id"]


class OvnDeployment(HostDeployment):
    def __init__(self, clustered=False):
        Deployment.__init__(self)
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.central = self.enter_context(Central(self.folder / "ovn", clustered))
            self.chassis = self.add_chassis(CHASSIS)
            undo.pop_all()
        self.host, self.northbound, self.agent = self.chassis.host, Northbound(self.central), None
        self.saved = self.folder / f"metadata-proxy.{SERVICE}" / "host" / "guests.json"

    def add_chassis(self, name, number=1):
        chassis = Chassis(self.folder / name, name, self.central.southbound, number)
        self.enter_context(chassis).host.relay(self.nova.server_port)
        return chassis

    def configure(self, report_interval=0.5, **options):
        """Write the config. An option's name may start with its section, as in `ovn.NAME`."""
        usual = {
            "host": CHASSIS,
            "state_path": self.folder,
            "metadata_proxy_shared_secret": self.nova.secret,
            "nova_metadata_port": self.nova.server_port,
            "agent.report_interval": report_interval,
            "ovs.ovsdb_connection": self.chassis.ovsdb,
            "ovn.ovn_sb_connection": self.central.southbound,
        }
        self.config.write_text(ini(usual | options))

    def start(self, *, command=COMMAND, prefix=(), pass_fds=(), **options):
        """Start an agent, without waiting."""
        self.configure(**options)
        argv = ["--config-file", self.config, f"--health-bind=127.0.0.1:{self.health_port}"]
        argv += ["--services", SERVICE] * (command == COMMAND)
        prefix = [*self.host.prefix, "env", *self.chassis.variables, *prefix]
        self.agent = Agent(*argv, prefix=prefix, command=command, pass_fds=pass_fds)
        return self.enter_context(self.agent)

    def restart(self, **options):
        """Stop the agent for good, so that the next one has only the saved state."""
        assert self.agent.stop() == 0
        assert "Traceback" not in self.agent.output
        return self.start(**options)

    def reload(self):
        old = self.agent.child(WORKER)
        self.agent.signal(signal.SIGHUP)
        wait.until(lambda: self.agent.children() and not running(old), 60, "the old worker to end")

    def wait_saved(self, *vms):
        """Wait until the state file has these guests' ports, and a claim for each one's tap."""

        def is_saved():
            saved = json.loads(self.saved_text() or '{"ports": [], "claims": []}')
            ports = {each["id"]: each["interface"] for each in saved["ports"]}
            claimed = {each["port"] for each in saved["claims"]}
            ids = [vm.port["id"] for vm in vms]
            return all(key in ports and (ports[key]["localport"] or key in claimed) for key in ids)

        wait.until(is_saved, what="the state file")

    def ctl(self, *argv):
        return ctl.data(*argv, "--config-file", self.config, "--services", SERVICE)

    def keys(self):
        return self.central.chassis_keys(CHASSIS)

    def assert_reports(self):
        """Check that the reporter answers a new nb_cfg."""
        asked = self.central.raise_nb_cfg()
        wait.until(
            lambda: (self.keys() or {}).get("neutron:ovn-metadata-sb-cfg") == asked,
            60,
            "the reporter's answer",
            interval=0.1,
        )

    def guests(self):
        """The worker's own list, which is quicker to get than that of `ctl`."""
        return unix.ask(self.saved.parents[1] / "status.sock", "/guests", 30)["guests"]

    def network(self, *cidrs, **fields):
        return self.northbound.add_network(*cidrs, **fields)

    def port(self, network_id, *addresses, **fields):
        """A port of a new instance, whose id is its device_id."""
        instance = self.nova.add_instance("vm")
        whose = {"device_id": instance.id, "project_id": instance.project_id}
        bound = {"binding:host_id": CHASSIS}
        return self.northbound.create_port(network_id, *addresses, **whose | bound | fields)

    def plug(self, port, device=None, **ids):
        """Return a guest that is set up as by OVN's lease. It may not be served yet."""
        return self.set_up(self.chassis.plug(port, device, **ids))

    def attach(self, kind, port, **ids):
        """Plug the port as a `tap`, or with an interface that is no tap, as for `vhost-user`."""
        return self.plug(port, {"tap": None, "vhost-user": f"vhu{port['id'][:11]}"}[kind], **ids)

    def dual_stack(self, **fields):
        """Port security lets no IPv6 reach a localport from a port that has only IPv4."""
        return self.network("10.0.0.0/24", "fd00:1::/64", **fields)

    def port_at(self, network_id=None, number=5, **fields):
        """A port with this address in each subnet, by default of a new dual-stack network."""
        network_id = network_id or self.dual_stack()
        addresses = (str(each[number]) for each in self.northbound.cidrs[network_id])
        return self.port(network_id, *addresses, **fields)

    def guest(self, kind, network_id=None, number=5, **fields):
        """Like `attach`, with a new port, which may also be `external`."""
        if kind != "external":
            return self.attach(kind, self.port_at(network_id, number, **fields))
        port = self.port_at(network_id, number, kind=kind, **{"binding:host_id": ""} | fields)
        physnet = self.northbound.bind_external(port, CHASSIS)
        return self.set_up(self.chassis.plug_external(port, physnet))

    def set_up(self, vm):
        for each in vm.port["fixed_ips"]:
            address = ipaddress.ip_address(each["ip_address"])
            subnet = next(s for s in self.northbound.cidrs[vm.port["network_id"]] if address in s)
            vm.ip(f"address replace {address}/{subnet.prefixlen} dev {DEVICE}")
            if address.version == 4:
                vm.ip(f"route replace 169.254.169.254 via {subnet[2]}")
        return vm

    def boot(self, network_id, *addresses, **fields):
        """Return a new guest, once the agent redirects its tap."""
        vm = self.plug(self.port(network_id, *addresses, **fields))
        self.wait_redirected(vm)
        return vm

    def wait_redirected(self, vm):
        """Wait for the guest's rules and, as the datapath is in userspace, its drop flows."""
        self.host.wait_captured(vm)
        flows = "ovs-ofctl", "-O", "OpenFlow14", "dump-flows", "br-int", "table=0"
        wait.until(lambda: f"dl_src={vm.mac}" in self.chassis.run(*flows), what="the drop flows")
