"""A compute host's memory and broker connections, with 200 guests, on the real broker and Neutron.

Each guest has taken a lease, resolved its name and read its metadata, and the health routes have
been probed, before anything is measured.
"""

import contextlib
import ipaddress
import shutil
import subprocess
import sys
import tempfile
import urllib.request

from tests.benchmarks import report
from tests.lab import config, install, processes, seed, services
from tests.lab.cloud import Cloud
from tests.lab.layout import LOOPBACK
from tests.support import compute_host, earlier_release, wait
from tests.support.agent import Agent
from tests.support.deployment import past_503

COLUMNS = ("Measure", earlier_release.COMMIT, "With routers", "Lean", "Target", "Verdict")
NETWORKS, GUESTS_EACH = 20, 10
HOST, HEALTH = "lean-host", f"{LOOPBACK}:9180"
# As under the unit, the agent is not root, and a root_helper starts its helper as a new
# interpreter. The capabilities take the place of sudo, and let the user read this installation.
_CAPABILITIES = "+setuid,+dac_read_search"
_AS_USER = ["setpriv", "--reuid=nobody", "--clear-groups"]
_AS_USER += [f"--inh-caps={_CAPABILITIES}", f"--ambient-caps={_CAPABILITIES}"]
_ROOT_HELPER = {"agent.root_helper": "setpriv --reuid=0"}


def _guests(lab, host):
    cloud, rows = Cloud(lab), []
    for index in range(NETWORKS):
        network = cloud.network(f"10.200.{index}.0/24")
        for number in range(GUESTS_EACH):
            address = str(ipaddress.ip_network(network.cidr)[10 + number])
            rows.append((network, HOST, f"fa:16:3e:c8:{index:02x}:{number:02x}", address))
    return [
        host.plug(
            {
                "id": port_id,
                "network_id": network.network_id,
                "mac_address": mac,
                "fixed_ips": [{"ip_address": address}],
            }
        ).configure()
        for port_id, (network, _, mac, address) in zip(
            seed.insert_ports(lab, rows), rows, strict=True
        )
    ]


def _boot(vm):
    address = vm.port["fixed_ips"][0]["ip_address"]
    assert vm.wire.offered(vm.mac, seconds=120) == address
    assert vm.resolve(compute_host.SERVER_V4, f"host-{address.replace('.', '-')}") == [address]
    assert past_503(vm.fetch).status == 200


def _probe(host, route):
    with host.inside(), contextlib.suppress(OSError):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://{HEALTH}{route}", timeout=20).read()
    return b""


def _run(lab, host, broker, vms, prefix, options):
    """Return the agent's PSS in MiB, and its number of connections to the broker."""
    with tempfile.TemporaryDirectory(prefix="mp-") as folder:
        shutil.chown(folder, "nobody")
        own = {"host": HOST, "dhcp_mode": "host", "host_start_spread": 0, "state_path": folder}
        own |= {"metadata_proxy_socket": f"{folder}/socket", "metadata_workers": 2}
        own |= {"nova_metadata_port": lab.port("fake-nova")}
        ini = config.write_ini(lab.etc / "lean.ini", own | options)
        argv = services.config_args(lab, "neutron.conf", "metadata_agent.ini", ini.name)
        argv += [f"--log-file={folder}/log", f"--health-bind={HEALTH}", "--services=metadata,dhcp"]
        with Agent(*argv, prefix=[*host.prefix, *prefix]) as agent:
            for vm in vms:
                _boot(vm)

            def has_reported():
                metrics = _probe(host, "/metrics").decode().splitlines()
                ages = [line for line in metrics if line.startswith("metadata_proxy_heartbeat_age")]
                return ages and not any("Inf" in line for line in ages)

            wait.until(has_reported, 90, "the first heartbeats", interval=0.5)
            _probe(host, "/readyz")
            # The lowest of three readings leaves out an `nft` that happens to be running.
            memory = min(processes.pss_mib(agent.pid) for _ in range(3))
            connections = len(broker.open_connections())
            agent.stop()
    return memory, connections


def measure(lab):
    install.apt(*compute_host.PACKAGES)
    # An installation has its bytecode, and compiling would add to the agent's memory.
    source = [earlier_release.CHECKOUT / name for name in ("metadata_proxy", "reporter")]
    subprocess.run([sys.executable, "-m", "compileall", "-q", *source], check=True)
    with compute_host.ComputeHost() as host, earlier_release.unpacked() as earlier:
        broker = host.relay(lab.port("rabbitmq"))
        host.relay(lab.port("fake-nova"))
        vms = _guests(lab, host)
        contenders = (earlier, {}), ((), {}), ((), {"serve_routers": False})

        def run_all(what, user=(), more=None):
            report.progress(f"lean: {what}")
            runs = [
                _run(lab, host, broker, vms, [*prefix, *user], options | (more or {}))
                for prefix, options in contenders
            ]
            return zip(*runs, strict=True)

        memory, with_hints = run_all("with hints")
        unprivileged_memory, _ = run_all("with a root_helper", _AS_USER, _ROOT_HELPER)
        _, without_hints = run_all("without hints", more={"host_fanout_hints": False})

    def row(name, figures, most):
        verdict = report.verdict(figures[-1] <= most)
        return (name, *(f"{each:.0f}" for each in figures), f"at most {most}", verdict)

    return [
        row("Memory, started as root (PSS MiB)", memory, 80),
        row("Memory, with a `root_helper` (PSS MiB)", unprivileged_memory, 80),
        row("Broker connections, with hints", with_hints, 5),
        row("Broker connections, without hints", without_hints, 4),
    ]
