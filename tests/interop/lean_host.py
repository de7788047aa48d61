"""A compute node without routers, as a sealed namespace, against the lab."""

import contextlib
from dataclasses import dataclass

from tests.interop.node import Node
from tests.lab import config, install
from tests.lab.cloud import Guest
from tests.support import compute_host, dhcp_probe
from tests.support.agent import Agent
from tests.support.compute_host import ComputeHost, Relay, Vm


@dataclass
class LeanHost:
    name: str
    agent: Agent
    to_broker: Relay
    guest: Guest
    vm: Vm

    def offered(self, code):
        with self.vm.wire.probe(self.vm.mac) as probe:
            return probe.ask4(dhcp_probe.DISCOVER, {55: bytes([code])}).get(code)


@contextlib.contextmanager
def lean_host(lab, cloud, *, hints, prefix=()):
    """Yield a LeanHost with one guest. `prefix` can make it run an earlier release."""
    install.apt(*compute_host.PACKAGES)
    with Node(lab) as node, ComputeHost() as host:
        to_broker = host.relay(lab.port("rabbitmq"))
        host.relay(lab.port("nova"))
        options = {
            "host": node.host,
            "state_path": node.dir,
            "metadata_proxy_socket": node.socket,
            "dhcp_mode": "host",
            "serve_routers": False,
            "metadata_workers": 1,  # For releases without serve_routers.
            "host_fanout_hints": hints,
            "host_start_spread": 0,
            "agent.report_interval": 1,
        }
        guest = cloud.port(cloud.network("192.168.9.0/24"), "lean", host=node.host)
        vm = host.plug(cloud.call("GET", f"ports/{guest.port_id}")["port"])
        files = lab.neutron_conf, lab.metadata_ini, config.write_ini(node.dir / "ini", options)
        argv = ["--services=metadata,dhcp", *(f"--config-file={file}" for file in files)]
        with Agent(*argv, prefix=[*host.prefix, *prefix]) as agent:
            host.wait_captured(vm, timeout=60)
            yield LeanHost(node.host, agent, to_broker, guest, vm)
