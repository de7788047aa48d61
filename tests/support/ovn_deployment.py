"""A chassis with a real agent under real OVN, a stand-in Neutron and Nova, and guests."""

import contextlib
import ipaddress
import json

from tests.support import ctl, wait
from tests.support.agent import COMMAND, Agent
from tests.support.deployment import Deployment
from tests.support.dhcp_clients import DEVICE
from tests.support.fake_neutron.northbound import Northbound
from tests.support.host_deployment import HostDeployment
from tests.support.ovn import Central, Chassis

SERVICE, WORKER, CHASSIS = "ovn-metadata", "metadata-proxy: ovn-metadata worker", "node-1"


class OvnDeployment(HostDeployment):
    def __init__(self):
        Deployment.__init__(self)
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.central = self.enter_context(Central(self.folder / "ovn"))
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
        lines = []
        for key, value in (usual | options).items():
            section, _, name = key.rpartition(".")
            lines += [f"[{section or 'DEFAULT'}]", f"{name} = {value}"]
        self.config.write_text("\n".join([*lines, ""]))

    def start(self, *, command=COMMAND, prefix=(), pass_fds=(), **options):
        """Start an agent, without waiting."""
        self.configure(**options)
        argv = ["--config-file", self.config, f"--health-bind=127.0.0.1:{self.health_port}"]
        argv += ["--services", SERVICE] * (command == COMMAND)
        prefix = [*self.host.prefix, "env", *self.chassis.variables, *prefix]
        self.agent = Agent(*argv, prefix=prefix, command=command, pass_fds=pass_fds)
        return self.enter_context(self.agent)

    def ctl(self, *argv):
        return ctl.data(*argv, "--config-file", self.config, "--services", SERVICE)

    def failing(self):
        """Return the parts that `/readyz` finds failing."""
        return json.loads(self.health("/readyz")[1] or '{"failing": {"health": ""}}')["failing"]

    def keys(self):
        return self.central.chassis_keys(CHASSIS)

    def network(self, *cidrs):
        return self.northbound.add_network(*cidrs)

    def port(self, network_id, *addresses, **fields):
        """A port of a new instance, whose id is its device_id."""
        instance = self.nova.add_instance("vm")
        whose = {"device_id": instance.id, "project_id": instance.project_id}
        bound = {"binding:host_id": CHASSIS}
        return self.northbound.create_port(network_id, *addresses, **whose | bound | fields)

    def plug(self, port, device=None, **ids):
        """Return a guest that is set up as by OVN's lease. It may not be served yet."""
        return self.set_up(self.chassis.plug(port, device, **ids))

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
