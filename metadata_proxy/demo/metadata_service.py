"""The demo's first part: the metadata service tells guests apart, and replaces a dead worker."""

import contextlib
import os
import shlex
import signal
import uuid
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.demo import deployment
from metadata_proxy.demo.agent import DemoAgent
from metadata_proxy.demo.neutron import DemoNeutron
from metadata_proxy.demo.nova import DemoInstance, DemoNova
from metadata_proxy.demo.steps import META_DATA, StepFailed, own_data, say

_ADDRESS = "10.0.0.5"
_WORKERS = 2


@dataclass(frozen=True)
class DemoGuest:
    instance: DemoInstance
    network_id: str

    def headers(self, address: str = _ADDRESS) -> dict[str, str]:
        """What haproxy adds to this guest's requests."""
        return {"X-Neutron-Network-ID": self.network_id, "X-Forwarded-For": address}


def _boot(neutron: DemoNeutron, nova: DemoNova, name: str) -> DemoGuest:
    instance = nova.add_instance(name, f"#cloud-config\nhostname: {name}\n".encode())
    network_id = str(uuid.uuid4())
    neutron.add_port(network_id, _ADDRESS, device_id=instance.id, project_id=instance.project_id)
    return DemoGuest(instance, network_id)


def _read_own_data(agent: DemoAgent, guest: DemoGuest) -> str:
    return own_data(guest.instance, *agent.get(META_DATA, guest.headers()))


def _show_start(agent: DemoAgent, neutron: DemoNeutron) -> None:
    agent.wait_until(lambda: neutron.reports, "the first heartbeat")
    agent.wait_until(lambda: len(agent.workers()) == _WORKERS, "the workers")
    state = neutron.reports[0].state
    say(f"Master {agent.process.pid} runs {_WORKERS} workers and a reporter.")
    say(f"Neutron has a heartbeat from {state['agent_type']!r} on host {state['host']!r}.")


def _show_guests(agent: DemoAgent, guests: list[DemoGuest]) -> None:
    say(f"Two guests on different networks both have the address {_ADDRESS}:")
    for guest in guests:
        say(f"  network {guest.network_id[:8]} reads {_read_own_data(agent, guest)}")
    status, _ = agent.get(META_DATA, guests[0].headers("10.0.0.99"))
    if status != 404:
        raise StepFailed(f"an address without a port got {status} instead of 404")
    say("An address without a port gets 404.")


def _show_recovery(agent: DemoAgent, neutron: DemoNeutron, guests: list[DemoGuest]) -> None:
    before = agent.workers()
    victim = min(before)
    os.kill(victim, signal.SIGKILL)
    agent.wait_until(lambda: agent.workers() - before, "a new worker")
    say(f"Killed worker {victim}; the master replaced it with {max(agent.workers() - before)}.")
    heartbeats = len(neutron.reports)
    for guest in guests:
        _read_own_data(agent, guest)
    agent.wait_until(lambda: len(neutron.reports) > heartbeats, "another heartbeat")
    say("Both guests still read their own data, and heartbeats continue.")


def _keep_running(agent: DemoAgent, guests: list[DemoGuest]) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        say(f"\nStill running; the log is {agent.log_path}. In another terminal, try:")
        for guest in guests:
            command = ["curl", "--unix-socket", str(agent.socket_path)]
            for name, value in guest.headers().items():
                command += ["-H", f"{name}: {value}"]
            say(f"  {shlex.join(command)} http://localhost{META_DATA}")
        say("Press Ctrl-C to stop.")
        raise StepFailed(f"the master exited with status {agent.process.wait()}")


def show(folder: Path, keep: bool) -> None:
    with deployment.cloud(folder, DemoNeutron) as (neutron, nova):
        guests = [_boot(neutron, nova, name) for name in ("alice-vm", "bob-vm")]
        say("Started a stand-in Neutron and Nova.")
        with deployment.agent(folder, nova, "metadata", metadata_workers=_WORKERS) as agent:
            _show_start(agent, neutron)
            _show_guests(agent, guests)
            _show_recovery(agent, neutron, guests)
            if keep:
                _keep_running(agent, guests)
