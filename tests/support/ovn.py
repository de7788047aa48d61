"""Real OVN in sealed network namespaces: its databases and northd, and chassis. Needs root."""

import contextlib
import json
import os
import signal

import psutil

from tests.support import agent, compute_host, wait
from tests.support.compute_host import ComputeHost, tap_name
from tests.support.dhcp_clients import Namespace

PACKAGES = ("ovn-central", "ovn-host", "openvswitch-switch", *compute_host.PACKAGES)
SHARE = "/usr/share"
SOUTHBOUND = "OVN_Southbound"
# As under ovn-ctl, `ovn-sbctl set-connection` and `set-ssl` take effect at once.
_FROM_ITS_ROWS = (
    f"--remote=db:{SOUTHBOUND},SB_Global,connections",
    f"--private-key=db:{SOUTHBOUND},SSL,private_key",
    f"--certificate=db:{SOUTHBOUND},SSL,certificate",
    f"--ca-cert=db:{SOUTHBOUND},SSL,ca_cert",
)


class Daemons:
    """Daemons in one namespace, which end with it. Each has its files in `folder`, by its name."""

    def __init__(self, namespace, folder):
        self.namespace, self.folder, self._commands = namespace, folder, {}
        folder.mkdir()
        places = ("RUNDIR", "LOGDIR", "DBDIR", "SYSCONFDIR")
        self.variables = [f"{p}_{name}={folder}" for p in ("OVS", "OVN") for name in places]

    def run(self, *argv):
        return self.namespace.run("env", *self.variables, *argv)

    def start(self, name, *argv):
        """Start a daemon. Without `argv`, start it as it was last started."""
        argv = self._commands[name] = argv or self._commands[name]
        files = f"--pidfile={self.folder}/{name}.pid", f"--log-file={self.folder}/{name}.log"
        self.run(*argv, "-vconsole:off", "--detach", "--no-chdir", *files)

    def database(self, name, schema, *options):
        """Serve NAME.db on NAME.sock. The file is made from `schema`, unless it exists."""
        stem = self.folder / name
        if not os.path.exists(f"{stem}.db"):
            self.run("ovsdb-tool", "create", f"{stem}.db", f"{SHARE}/{schema}.ovsschema")
        served = f"--remote=punix:{stem}.sock", f"--unixctl={stem}.ctl"
        self.start(name, "ovsdb-server", f"{stem}.db", *served, *options)

    def process(self, name):
        return psutil.Process(int((self.folder / f"{name}.pid").read_text()))

    def kill(self, name, number=signal.SIGKILL):
        (process := self.process(name)).send_signal(number)
        wait.until(lambda: not agent.running(process), what=f"{name} to end")

    @contextlib.contextmanager
    def frozen(self, name):
        (process := self.process(name)).suspend()
        try:
            yield
        finally:
            process.resume()

    @contextlib.contextmanager
    def stopped(self, name):
        self.kill(name)
        yield
        self.start(name)


class Central(Daemons, contextlib.ExitStack):
    """The daemons `nb`, `sb` and `northd`, on unix sockets.

    With `clustered`, the three `members` take the place of `sb`.
    """

    def __init__(self, folder, clustered=False):
        contextlib.ExitStack.__init__(self)
        super().__init__(self.enter_context(Namespace()), folder)
        self.members = ["sb1", "sb2", "sb3"] if clustered else []
        self.northbound = f"unix:{folder}/nb.sock"
        self.southbound = ",".join(f"unix:{folder}/{n}.sock" for n in self.members or ["sb"])

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.database("nb", "ovn/ovn-nb")
            for name in self.members:
                self._add_member(name)
            if not self.members:
                self.database("sb", "ovn/ovn-sb", *_FROM_ITS_ROWS)
            both = f"--ovnnb-db={self.northbound}", f"--ovnsb-db={self.southbound}"
            self.start("northd", "ovn-northd", *both)
            undo.pop_all()
        return self

    def _add_member(self, name):
        file = self.folder / f"{name}.db"
        own, first = (f"unix:{self.folder}/{each}.raft" for each in (name, self.members[0]))
        if own == first:
            self.run("ovsdb-tool", "create-cluster", file, f"{SHARE}/ovn/ovn-sb.ovsschema", own)
        else:
            self.run("ovsdb-tool", "join-cluster", file, SOUTHBOUND, own, first)
        self.database(name, "ovn/ovn-sb")
        self.wait_connected(name)

    def wait_connected(self, name):
        self.run("ovsdb-client", "wait", f"unix:{self.folder}/{name}.sock", SOUTHBOUND, "connected")

    def leader(self):
        def leads(name):
            status = "-t", self.folder / f"{name}.ctl", "cluster/status", SOUTHBOUND
            return "Role: leader" in self.run("ovs-appctl", *status)

        return wait.until(lambda: next(filter(leads, self.members), None), what="a leader")

    def add_relay(self):
        """Start the daemon `relay`, and return its address."""
        stem = self.folder / "relay"
        served = f"--remote=punix:{stem}.sock", f"--unixctl={stem}.ctl"
        self.start("relay", "ovsdb-server", f"relay:{SOUTHBOUND}:{self.southbound}", *served)
        return f"unix:{stem}.sock"

    def raise_nb_cfg(self):
        """Ask who is alive, as Neutron does. Returns the new number, once northd has copied it."""
        self.nbctl("--wait=sb", "sync")
        return self.nbctl("get", "NB_Global", ".", "nb_cfg")

    def chassis_of(self, port):
        """The name of the chassis that has claimed the port, or None."""
        query = "--bare", "--columns=chassis", "find", "Port_Binding", f"logical_port={port['id']}"
        row = self.sbctl(*query)
        return self.sbctl("get", "Chassis", row, "name").strip('"') if row else None

    def nbctl(self, *argv):
        return self.run("ovn-nbctl", f"--db={self.northbound}", "--timeout=30", *argv).strip()

    def sbctl(self, *argv):
        return self.run("ovn-sbctl", f"--db={self.southbound}", "--timeout=30", *argv).strip()

    def chassis_keys(self, name):
        """Return `Chassis_Private.external_ids`, or None if the chassis has no row."""
        query = "--format=json", "--columns=external_ids", "find", "Chassis_Private", f"name={name}"
        rows = json.loads(self.sbctl(*query))["data"]
        return dict(rows[0][0][1]) if rows else None


class Chassis(Daemons, contextlib.ExitStack):
    """A compute host with the daemons `db`, `vswitchd` and `ovn-controller`."""

    def __init__(self, folder, name, southbound, number=1):
        contextlib.ExitStack.__init__(self)
        self.host = self.enter_context(ComputeHost())
        super().__init__(self.host, folder)
        self.name, self.ovsdb, self._mappings = name, f"unix:{folder}/db.sock", []
        self._ids = {
            "system-id": name,
            "hostname": name,
            "ovn-remote": southbound,
            "ovn-encap-type": "geneve",
            "ovn-encap-ip": f"192.0.2.{number}",
            "ovn-bridge-datapath-type": "netdev",
        }

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.database("db", "openvswitch/vswitch")
            ids = (f'external_ids:{key}="{value}"' for key, value in self._ids.items())
            self.vsctl("--no-wait", "init", "--", "set", "Open_vSwitch", ".", *ids)
            self.start("vswitchd", "ovs-vswitchd", "--disable-system")
            self.start("ovn-controller", "ovn-controller", self.ovsdb)
            self.vsctl("wait-until", "Bridge", "br-int")
            self._disable_zero_snat()
            undo.pop_all()
        return self

    def _disable_zero_snat(self):
        """Stop OVN from using all-zero SNAT, which can crash ovs-vswitchd before 3.1.3."""
        self.vsctl("wait-until", "Open_vSwitch", ".", "datapaths!={}")
        datapath = "Datapath", self.vsctl("get", "Open_vSwitch", ".", "datapaths:netdev")
        self.vsctl("wait-until", *datapath, "capabilities:ct_zero_snat=true")
        self.vsctl("set", *datapath, "capabilities:ct_zero_snat=false")

    def vsctl(self, *argv):
        return self.run("ovs-vsctl", "--timeout=30", *argv).strip()

    def attach(self, device, port, **ids):
        """Add a device to the bridge as os-vif does. `ids` change its keys; None leaves one out."""
        usual = {"iface-id": port["id"], "attached-mac": port["mac_address"]}
        named = usual | {"vm-uuid": port["device_id"]} | ids
        pairs = (f"external_ids:{k}={json.dumps(value)}" for k, value in named.items() if value)
        replace = "--if-exists", "del-port", device, "--", "add-port", "br-int", device
        self.vsctl(*replace, "--", "set", "Interface", device, *pairs)

    def plug(self, port, device=None, **ids):
        """Return a new guest behind the port. With a `device` name, it has no tap."""
        vm = self._wire(port, device)
        self.attach(device or tap_name(port), port, **ids)
        return vm

    def plug_external(self, port, physnet):
        """Return a machine on a provider network, which this chassis reaches through a bridge."""
        if (mapping := f"{physnet}:br-{physnet}") not in self._mappings:
            self._mappings.append(mapping)
            self.vsctl(
                *("add-br", f"br-{physnet}", "--", "set", "Bridge", f"br-{physnet}"),
                *("datapath_type=netdev", "--", "set", "Open_vSwitch", "."),
                f'external_ids:ovn-bridge-mappings="{",".join(self._mappings)}"',
            )
        vm = self._wire(port, f"wire{port['id'][:11]}")
        self.vsctl("add-port", f"br-{physnet}", vm.outer)
        return vm

    def _wire(self, port, device):
        vm = self.host.plug(port, bridged=False)
        if device:
            self.host.ip(f"link set {vm.outer} down", f"link set {vm.outer} name {device} up")
            vm.outer = device
        return vm

    def unplug(self, vm):
        vm.unplug()
        self.vsctl("--if-exists", "del-port", vm.outer)
