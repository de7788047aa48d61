"""The `metadata-proxy-demo` command: the real agent against a stand-in cloud.

It needs no root, broker or OpenStack, and leaves no process or file behind. The exit status is 0
only if every step had the expected result.
"""

import argparse
import contextlib
import http.client
import json
import logging
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.demo import transport
from metadata_proxy.demo.agent import WORKERS, DemoAgent
from metadata_proxy.demo.neutron import DemoNeutron
from metadata_proxy.demo.nova import DemoInstance, DemoNova

_ADDRESS = "10.0.0.5"
_META_DATA = "/openstack/latest/meta_data.json"
_STEP_SECONDS = 60
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StepFailed(Exception):
    pass


@dataclass(frozen=True)
class DemoGuest:
    instance: DemoInstance
    network_id: str

    def headers(self, address: str = _ADDRESS) -> dict[str, str]:
        """What haproxy adds to this guest's requests."""
        return {"X-Neutron-Network-ID": self.network_id, "X-Forwarded-For": address}


def _say(line: str) -> None:
    print(line, flush=True)


def _boot(neutron: DemoNeutron, nova: DemoNova, name: str) -> DemoGuest:
    instance = nova.add_instance(name, f"#cloud-config\nhostname: {name}\n".encode())
    network_id = str(uuid.uuid4())
    neutron.add_port(network_id, _ADDRESS, device_id=instance.id, project_id=instance.project_id)
    return DemoGuest(instance, network_id)


def _wait(agent: DemoAgent, condition: Callable[[], object], what: str) -> None:
    end = time.monotonic() + _STEP_SECONDS
    while not condition():
        if agent.process.poll() is not None:
            raise StepFailed(f"the master exited with status {agent.process.returncode}")
        if time.monotonic() > end:
            raise StepFailed(f"waited {_STEP_SECONDS} s for {what}")
        time.sleep(0.05)


def _read_own_data(agent: DemoAgent, guest: DemoGuest) -> str:
    status, body = agent.get(_META_DATA, guest.headers())
    if status != 200 or json.loads(body)["uuid"] != guest.instance.id:
        raise StepFailed(f"{guest.instance.name} asked for its data and got {status} {body!r}")
    return f"name={json.loads(body)['name']} uuid={guest.instance.id}"


def _show_start(agent: DemoAgent, neutron: DemoNeutron) -> None:
    _wait(agent, lambda: neutron.reports, "the first heartbeat")
    _wait(agent, lambda: len(agent.workers()) == WORKERS, "the workers")
    state = neutron.reports[0].state
    _say(f"Master {agent.process.pid} runs {WORKERS} workers and a reporter.")
    _say(f"Neutron has a heartbeat from {state['agent_type']!r} on host {state['host']!r}.")


def _show_guests(agent: DemoAgent, guests: list[DemoGuest]) -> None:
    _say(f"Two guests on different networks both have the address {_ADDRESS}:")
    for guest in guests:
        _say(f"  network {guest.network_id[:8]} reads {_read_own_data(agent, guest)}")
    status, _ = agent.get(_META_DATA, guests[0].headers("10.0.0.99"))
    if status != 404:
        raise StepFailed(f"an address without a port got {status} instead of 404")
    _say("An address without a port gets 404.")


def _show_recovery(agent: DemoAgent, neutron: DemoNeutron, guests: list[DemoGuest]) -> None:
    before = agent.workers()
    victim = min(before)
    os.kill(victim, signal.SIGKILL)
    _wait(agent, lambda: agent.workers() - before, "a new worker")
    _say(f"Killed worker {victim}; the master replaced it with {max(agent.workers() - before)}.")
    heartbeats = len(neutron.reports)
    for guest in guests:
        _read_own_data(agent, guest)
    _wait(agent, lambda: len(neutron.reports) > heartbeats, "another heartbeat")
    _say("Both guests still read their own data, and heartbeats continue.")


def _keep_running(agent: DemoAgent, guests: list[DemoGuest]) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        _say(f"\nStill running; the log is {agent.log_path}. In another terminal, try:")
        for guest in guests:
            command = ["curl", "--unix-socket", str(agent.socket_path)]
            for name, value in guest.headers().items():
                command += ["-H", f"{name}: {value}"]
            _say(f"  {shlex.join(command)} http://localhost{_META_DATA}")
        _say("Press Ctrl-C to stop.")
        raise StepFailed(f"the master exited with status {agent.process.wait()}")


def _run(keep: bool) -> int:
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mp-demo-")))
        (folder / "broker").mkdir()
        transport_url = transport.url(folder / "broker")
        neutron = DemoNeutron(transport_url)
        neutron.start()
        cleanup.callback(neutron.stop)
        nova = DemoNova(secrets.token_hex())
        nova.start()
        cleanup.callback(nova.stop)
        guests = [_boot(neutron, nova, name) for name in ("alice-vm", "bob-vm")]
        _say("Started a stand-in Neutron and Nova.")
        agent = DemoAgent(folder, transport_url, nova.server_port, nova.secret)
        cleanup.callback(agent.close)
        try:
            _show_start(agent, neutron)
            _show_guests(agent, guests)
            _show_recovery(agent, neutron, guests)
            if keep:
                _keep_running(agent, guests)
            if status := agent.stop():
                raise StepFailed(f"the master exited with status {status} on SIGTERM")
        except (StepFailed, OSError, http.client.HTTPException, subprocess.TimeoutExpired) as error:
            log = agent.log_path.read_text(errors="replace")
            print(f"The agent's log:\n{log}\nThe demo failed: {error}", file=sys.stderr)
            return 1
    _say("Stopped the agent and cleaned up. Every step passed.")
    return 0


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="metadata-proxy-demo",
        description="Run the metadata agent against a stand-in cloud, without root or OpenStack.",
    )
    parser.add_argument(
        "--keep",
        action="store_true",
        help="leave the agent running, and print curl commands to try",
    )
    keep = parser.parse_args().keep
    # oslo.messaging warns about RabbitMQ features that the folder transport lacks.
    logging.basicConfig(level=logging.ERROR)
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)
    try:
        return _run(keep)
    except KeyboardInterrupt:
        print("Interrupted; cleaned up.", file=sys.stderr)
        return 130
