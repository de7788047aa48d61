"""A cloud's guests in Neutron's database, and the processes that simulate their hosts."""

import collections
import contextlib
import ipaddress
import json
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path
from typing import NamedTuple

from tests.lab import config, seed, services
from tests.lab.cloud import Cloud
from tests.lab.layout import LabError
from tests.support import wait

GUESTS_PER_HOST = 5
NETWORKS = 50
DHCP_PORTS_PER_NETWORK = 2
_HOSTS_PER_PROCESS = 250
_CIDR = ipaddress.ip_network("10.128.0.0/16")


class SeededPort(NamedTuple):
    id: str
    network_id: str
    mac: str
    address: str


@contextlib.contextmanager
def populated(lab, count):
    """Yield the networks, and each host's ports. A host's guests are all on different networks."""
    cloud, run = Cloud(lab), uuid.uuid4().hex[:6]
    networks = [cloud.network(str(_CIDR)) for _ in range(NETWORKS)]
    names = ["network-node"] * (NETWORKS * DHCP_PORTS_PER_NETWORK)
    names += [f"fleet-{run}-{n // GUESTS_PER_HOST}" for n in range(count * GUESTS_PER_HOST)]
    rows = [
        (networks[n % NETWORKS], host, f"fa:16:3d:00:{n.to_bytes(2).hex(':')}", str(_CIDR[10 + n]))
        for n, host in enumerate(names)
    ]
    hosts = collections.defaultdict(list)
    for key, (network, host, mac, address) in zip(seed.insert_ports(lab, rows), rows, strict=True):
        hosts[host].append(SeededPort(key, network.network_id, mac, address))
    dhcp_ports = _quoted(port.id for port in hosts.pop("network-node"))
    services.sql(
        lab,
        f"""UPDATE ports SET device_owner = 'network:dhcp' WHERE id IN ({dhcp_ports});
        ANALYZE TABLE ports, ml2_port_bindings, ipallocations, standardattributes;""",
    )
    try:
        yield networks, dict(hosts)
    finally:
        services.sql(
            lab,
            f"""DELETE standardattributes FROM standardattributes
            JOIN ports ON standard_attr_id = standardattributes.id
            WHERE network_id IN ({_quoted(each.network_id for each in networks)});
            DELETE FROM agents WHERE host LIKE 'fleet-%';""",
        )


def _quoted(ids):
    return ", ".join(f"'{each}'" for each in ids)


class Fleet(contextlib.ExitStack):
    """Runs `fleet_member` for the hosts. Those in `hinted` have hints on."""

    def __init__(self, lab, hosts, hinted, options):
        super().__init__()
        self.hosts, self.hinted = hosts, hinted
        self._lab, self._options = lab, options
        self._members, self._member_of, self._latest = [], {}, {}
        self._lock = threading.Lock()

    def prepare(self):
        """Start the processes. Their hosts do nothing until they are told to `start`."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fleet-")))
        files = self._lab.neutron_conf, config.write_ini(folder / "fleet.ini", self._options)
        self.callback(self._stop)
        names = list(self.hosts)
        for first in range(0, len(names), _HOSTS_PER_PROCESS):
            share = {name: self.hosts[name] for name in names[first : first + _HOSTS_PER_PROCESS]}
            plan = folder / f"{first}.json"
            plan.write_text(json.dumps({"hosts": share, "hinted": self.hinted}))
            command = [sys.executable, "-m", "tests.benchmarks.fleet_member", plan]
            command += [f"--config-file={file}" for file in files]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            # Linux shares the CPU between sessions, and each of the lab's servers has its own.
            member = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
            self._members.append(member)
            self._member_of |= dict.fromkeys(share, member)
            threading.Thread(target=self._follow, args=[member], daemon=True).start()
        wait.until(lambda: self.counts()["behind"] == len(names), 600, "the hosts", interval=0.2)
        # Neutron knows the agents from before the power cut.
        columns = "id, agent_type, `binary`, topic, host, configurations"
        times = "created_at, started_at, heartbeat_timestamp"
        same = "UUID(), 'Host DHCP agent', 'neutron-dhcp-agent', 'N/A'"
        rows = (f"({same}, '{name}', '{{}}'{', UTC_TIMESTAMP()' * 3})" for name in names)
        services.sql(self._lab, f"INSERT INTO agents ({columns}, {times}) VALUES {','.join(rows)};")

    def _follow(self, member):
        with member.stdout:
            for line in member.stdout:
                self._latest[member.pid] = collections.Counter(json.loads(line))

    def _stop(self):
        for member in self._members:
            with contextlib.suppress(OSError):
                member.stdin.close()
        for member in self._members:
            with contextlib.suppress(subprocess.TimeoutExpired):
                member.wait(15)
            member.kill()
            member.wait()

    def pids(self):
        return [member.pid for member in self._members]

    def tell(self, method, host=None, *arguments):
        """Call a method of one SimulatedHost, or of all."""
        with self._lock:
            for member in [self._member_of[host]] if host else self._members:
                print(json.dumps([method, host, *arguments]), file=member.stdin, flush=True)

    def counts(self):
        if any(member.poll() is not None for member in self._members):
            raise LabError("a process of the fleet has ended")
        return sum(list(self._latest.values()), collections.Counter())
