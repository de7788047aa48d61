"""A compute node of the ML2/OVN lab, on which the stock agents and ours run on the same files."""

import contextlib
import json
import os
import random
import subprocess
import uuid

from tests.lab import config, services
from tests.lab.cloud import Cloud
from tests.lab.layout import LOOPBACK, NEUTRON_RELEASE
from tests.lab.machine import Sandbox
from tests.support import wait
from tests.support.agent import COMMAND
from tests.support.dhcp_clients import DEVICE
from tests.support.ovn import Chassis

STOCK, OVN_AGENT, OURS = "neutron-ovn-metadata-agent", "neutron-ovn-agent", "metadata-proxy"
OVSDB_PORT = 6640
# A stock agent on a busy machine takes this long to start, at the worst.
PATIENCE = 180


def _free_number(lab):
    """OVN refuses a chassis whose tunnel address is in use. Several runs may share a kept lab."""
    used = services.ovn_ctl(lab, "sb", "--bare", "--columns=ip", "list", "Encap").split()
    return random.choice([n for n in range(1, 255) if f"192.0.2.{n}" not in used])


class OvnNode(Chassis):
    """A context manager. Agents run in `sandbox`; their logs and Open vSwitch's are in `folder`.

    The sandbox has a /run/netns of its own, since the stock agent deletes every `ovnmeta-*`
    namespace that it does not need. Nothing listens on Nova's port until a relay is made.
    """

    def __init__(self, lab):
        name = f"ovn-{uuid.uuid4().hex[:6]}"
        super().__init__(lab.log / name, name, f"unix:{lab.southbound}", _free_number(lab))
        self.lab, self.cloud = lab, Cloud(lab)
        self.state, self.link = self.folder / "state", self.folder / STOCK
        self.socket = self.state / "metadata_proxy"
        self._agents = contextlib.ExitStack()

    def __enter__(self):
        super().__enter__()
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.callback(self._leave_ovn)
            self.push(self._agents)
            remote = "ovsdb-server/add-remote", f"ptcp:{OVSDB_PORT}:{LOOPBACK}"
            self.run("ovs-appctl", "-t", self.folder / "db.ctl", *remote)
            provider = "add-br br-ex -- set Bridge br-ex datapath_type=netdev"
            mapping = "set Open_vSwitch . external_ids:ovn-bridge-mappings=physnet:br-ex"
            self.vsctl(*provider.split(), "--", *mapping.split())
            self.link.symlink_to(COMMAND)
            self.new_sandbox()
            self.configure()
            # Neutron binds no port to a host that it does not know.
            wait.until(lambda: self.cloud.agents(host=self.name), 60, "the chassis", interval=0.2)
            undo.pop_all()
        return self

    def _leave_ovn(self):
        self.kill("ovn-controller")
        services.ovn_ctl(self.lab, "sb", "--if-exists", "chassis-del", self.name)

    def new_sandbox(self):
        """End every agent, with its helpers, haproxies and namespaces."""
        self._agents.close()
        self.sandbox = self._agents.enter_context(Sandbox(self.host, self.folder))
        self.sandbox.call("ln", "-s", self.folder, "/run/openvswitch")

    def configure(self, options=None):
        """Write the stock agent's two files. None leaves an option out. There is no broker."""
        common = {
            "host": self.name,
            "state_path": self.state,
            "oslo_concurrency.lock_path": self.state / "lock",
            "agent.root_helper": "env",
        }
        own = {
            "nova_metadata_host": LOOPBACK,
            "nova_metadata_port": self.lab.port("nova"),
            "metadata_proxy_shared_secret": self.lab.secret,
            "ovs.ovsdb_connection": f"tcp:{LOOPBACK}:{OVSDB_PORT}",
            "ovn.ovn_sb_connection": f"unix:{self.lab.southbound}",
        } | (options or {})
        self.state.mkdir(exist_ok=True)
        self.files = [
            config.write_ini(self.folder / "neutron.conf", common),
            config.write_ini(
                self.folder / "neutron_ovn_metadata_agent.ini",
                {key: value for key, value in own.items() if value is not None},
            ),
        ]
        self.arguments = [f"--config-file={file}" for file in self.files]

    def parallel_requests(self, count):
        """The options with which the stock agent serves this many requests at once."""
        # Neutron 24's workers are processes, and it serves in parallel without any.
        return {"metadata_workers": count if self.lab.neutron_release == NEUTRON_RELEASE else 0}

    def start_stock(self, program=STOCK):
        command = self.lab.venv / "bin" / program
        self.sandbox.start(program, command, *self.arguments, env=self.lab.environment())

    def start_ours(self, arguments=None, **variables):
        """Start our agent under the stock agent's name, by default with the same arguments."""
        arguments = self.arguments if arguments is None else arguments
        self.sandbox.start(OURS, self.link, *arguments, env=os.environ | variables)

    def ctl(self, *words):
        """The JSON output of `metadata-proxy-ctl`."""
        argv = [COMMAND.with_name("metadata-proxy-ctl"), *words, "--json", *self.arguments]
        argv = [*self.sandbox.entry, *argv, "--services=ovn-metadata"]
        return json.loads(subprocess.run(argv, capture_output=True, timeout=90).stdout)

    def wait_ready(self):
        seen = []

        def is_ready():
            assert self.sandbox.is_running(OURS), self.sandbox.log(OURS)[-3000:]
            seen[:] = [self.ctl("status")]
            return seen[0]["ok"]

        try:
            wait.until(is_ready, 60, "our agent", interval=0.5)
        except AssertionError as error:
            raise AssertionError(f"{error}; its status was {seen}") from None

    def port(self, guest):
        return self.cloud.call("GET", f"ports/{guest.port_id}")["port"]

    def boot(self, guest, *, has_tap=True):
        """Plug a guest in, and return its Vm once that has OVN's lease.

        A guest without a tap has a device that is named as a vhost-user port is.
        """
        vm = self.plug(self.port(guest), None if has_tap else f"vhu{guest.port_id[:11]}")
        return take_lease(vm)


def take_lease(vm):
    """Apply a lease's address and routes, except the default route: the guest stays sealed."""
    vm.last_lease = vm.lease("udhcpc", 4, "-O", "staticroutes", seconds=60)
    return use_lease(vm, vm.last_lease)


def use_lease(vm, lease):
    vm.use(f"{lease.address}/{lease['mask']}")
    words = lease["staticroutes"].split()
    routes = dict(zip(words[::2], words[1::2], strict=True))
    routes.pop("0.0.0.0/0", None)
    vm.ip(*(f"route replace {to} via {hop} dev {DEVICE}" for to, hop in routes.items()))
    return vm
