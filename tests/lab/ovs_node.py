"""Network and compute nodes with real Open vSwitch, and Neutron's own L2 and L3 agents."""

import contextlib
import json
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.lab import config, services
from tests.lab.cloud import Cloud
from tests.lab.machine import Machine
from tests.support import wait
from tests.support.agent import COMMAND
from tests.support.dhcp_clients import Namespace

L2, L3, OURS = "neutron-openvswitch-agent", "neutron-l3-agent", "metadata-proxy"
# Agents that start together on a busy machine take this long at the worst.
PATIENCE = 180

_OUR_FLOWS = "cookie=0x6d70726f7879/-1"


class OvsNode(Machine):
    """A node with Open vSwitch. `host` is its name in Neutron, and `local_ip` its VXLAN address."""

    def __init__(self, lab, host, zone, local_ip):
        super().__init__(lab.log / host)
        self.lab, self.cloud = lab, Cloud(lab)
        self.host, self.zone, self.local_ip = host, zone, local_ip
        self.dir = Path(self._owned.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        self.dir.chmod(0o755)  # dnsmasq rereads its files as nobody.
        self._ours = None

    def boot(self, underlay):
        """Start Open vSwitch, with the node's wire on the bridge `underlay` of that namespace."""
        for listener in "rabbitmq", "caching-nova":
            self.relay(self.lab.port(listener))
        database = self.dir / "conf.db"
        self.call("mkdir", "/run/openvswitch")
        self.call("ovsdb-tool", "create", database)
        remotes = "punix:/run/openvswitch/db.sock", "ptcp:6640:127.0.0.1"
        self.start("ovsdb-server", "ovsdb-server", database, *(f"--remote={r}" for r in remotes))
        self.vsctl("--retry --no-wait init")
        self._start_vswitchd()
        peer = f"peer name {self.name} mtu 1600 netns {underlay.name}"
        self.ip(f"link add wire mtu 1600 up type veth {peer}")
        underlay.ip(f"link set {self.name} up master underlay")
        # The userspace datapath computes no checksums, and leaves the kernel a copy of each frame.
        self.run("ethtool", "-K", "wire", "tx", "off")
        self._set("ipv4/conf/wire/arp_ignore", 8)
        self._set("ipv4/conf/wire/rp_filter", 1)
        # It sends VXLAN only from an address that is on one of its own bridges.
        self.vsctl(
            "add-br br-phy -- set Bridge br-phy datapath_type=netdev -- add-port br-phy wire"
        )
        self.ip(f"address add {self.local_ip}/24 dev br-phy", "link set br-phy up")

    def _set(self, name, value):
        with self.inside():
            Path("/proc/sys/net", name).write_text(str(value))

    def vsctl(self, words):
        return self.call("ovs-vsctl", "--timeout=50", *words.split())

    def _start_vswitchd(self):
        self.start("ovs-vswitchd", "ovs-vswitchd", "--disable-system", "--pidfile")

    def restart_vswitchd(self):
        """Restart ovs-vswitchd as after a crash, which loses every flow."""
        self.stop("ovs-vswitchd", signal.SIGKILL)
        self._start_vswitchd()

    def our_flows(self, bridge="br-int"):
        """Host mode's flows; none while the switch is away."""
        dump = f"ovs-ofctl -O OpenFlow14 --no-stats dump-flows {bridge} {_OUR_FLOWS} || true"
        return self.call("sh", "-c", dump).splitlines()

    def _config_args(self, program, options):
        common = {
            "host": self.host,
            "state_path": self.dir,
            "metadata_proxy_socket": self.dir / "metadata_proxy",
            "nova_metadata_port": self.lab.port("caching-nova"),
            "interface_driver": "openvswitch",
            "dns_domain": "lab.test.",
            "agent.availability_zone": self.zone,
            "oslo_concurrency.lock_path": self.dir / "lock",
            "ovs.datapath_type": "netdev",
        }
        own = config.write_ini(self.dir / f"{program}.ini", common | options)
        files = self.lab.neutron_conf, self.lab.metadata_ini, own
        return [f"--config-file={file}" for file in files]

    def _start_stock(self, program, options):
        self.stop(program, signal.SIGKILL)  # The L2 agent can hang on TERM.
        # A call that a restart of the RPC server loses holds the agent up for this long.
        argv = self._config_args(program, {"rpc_response_timeout": 30} | options)
        self.start(program, self.lab.venv / "bin" / program, *argv, env=self.lab.environment())

    def start_l2(self):
        """Start or restart the Open vSwitch agent."""
        options = {
            "ovs.local_ip": self.local_ip,
            "ovs.of_inactivity_probe": 60,
            "agent.tunnel_types": "vxlan",
            "agent.l2_population": True,
            "agent.enable_distributed_routing": True,
            "agent.polling_interval": 1,
            "securitygroup.firewall_driver": "openvswitch",
        }
        self._start_stock(L2, options)

    @contextlib.contextmanager
    def until_l2_logs(self, text):
        """Wait, at the end of the block, until the L2 agent has logged this text again."""
        before = len(self.log(L2))
        yield
        wait.until(lambda: text in self.log(L2)[before:], PATIENCE, repr(text), interval=0.2)

    def start_l3(self, mode):
        self._start_stock(L3, {"agent_mode": mode})

    def start_ours(self, services="metadata,dhcp", **options):
        """Start or restart our agent, unless it already runs with just these options."""
        if self._ours == (services, options) and self.is_running(OURS):
            return
        self.stop(OURS)
        self._ours = services, options
        usual = {"metadata_workers": 1, "host_start_spread": 0}
        self._our_args = [f"--services={services}", *self._config_args(OURS, usual | options)]
        self.start(OURS, COMMAND, *self._our_args)

    def ctl(self, *words):
        """The JSON output of `metadata-proxy-ctl`."""
        argv = [COMMAND.with_name("metadata-proxy-ctl"), *words, "--json", *self._our_args]
        return json.loads(subprocess.run([*self.entry, *argv], capture_output=True).stdout)

    def wait_ready(self):
        def is_ready():
            assert self.is_running(OURS), self.log(OURS)[-3000:]
            return self.ctl("status")["ok"]

        wait.until(is_ready, PATIENCE, f"our agent on {self.host}", interval=1)

    def wait_for_row(self, agent_type):
        def rows():
            return self.cloud.agents(host=self.host, agent_type=agent_type)

        return wait.until(rows, PATIENCE, f"the {agent_type} on {self.host}", interval=0.5)[0]

    def attach(self, tap, port):
        """Put a tap on the switch, as os-vif does."""
        bridge = port["binding:vif_details"].get("bridge_name", "br-int")
        self.run("ethtool", "-K", tap, "tx", "off")
        self._set(f"ipv6/conf/{tap}/disable_ipv6", 1)
        self.ip(f"link set {tap} up")
        ids = {
            "iface-id": port["id"],
            "iface-status": "active",
            "attached-mac": port["mac_address"],
            "vm-uuid": port["device_id"],
        }
        self.vsctl(
            f"--may-exist add-br {bridge} -- set Bridge {bridge} datapath_type=netdev"
            f" -- add-port {bridge} {tap} -- set Interface {tap} "
            + " ".join(f"external_ids:{key}={value}" for key, value in ids.items())
        )


class OvsNodes(contextlib.ExitStack):
    """A network node and two compute nodes, in an availability zone of their own.

    Each runs the L2 agent, and the network node the L3 agent. The tests start ours.
    """

    def __init__(self, lab):
        super().__init__()
        self._lab, self._cloud = lab, Cloud(lab)
        self.zone = f"ovs-{uuid.uuid4().hex[:6]}"
        self.hints = {"availability_zone_hints": [self.zone]}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.callback(self._remove_rows)
            self.callback(services.stop, self._lab, "caching-nova")
            services.launch(self._lab, "caching-nova")
            underlay = self.enter_context(Namespace())
            underlay.ip("link add underlay mtu 1600 up type bridge")
            self.all = []
            for number, role in enumerate(("network", "compute1", "compute2"), 1):
                node = OvsNode(self._lab, f"{self.zone}-{role}", self.zone, f"192.0.2.{number}")
                self.all.append(self.enter_context(node))
                node.boot(underlay)
                node.start_l2()
            self.network, *self.computes = self.all
            self.network.start_l3("dvr_snat")
            for node in self.all:
                node.wait_for_row("Open vSwitch agent")
            self.network.wait_for_row("L3 agent")
            services.start(self._lab, "caching-nova")
            undo.pop_all()
        return self

    def _remove_rows(self):
        for row in self._cloud.agents():
            if row["host"].startswith(self.zone):
                self._cloud.call("DELETE", f"agents/{row['id']}")
