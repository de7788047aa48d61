"""A network node in a sealed namespace: a real DHCP agent, a minimal L2 agent, and guests."""

import contextlib
import os
import shutil
import socket
import subprocess
import threading
from unittest import mock

import psutil

from metadata_proxy.ctl import access
from metadata_proxy.monitoring.health import status
from tests.support import ctl, metrics, wait
from tests.support.agent import COMMAND, Agent, running
from tests.support.deployment import Deployment
from tests.support.dhcp_clients import Guest, Namespace, offered
from tests.support.dhcp_probe import Wire
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER, Neutron

DAEMONS = ["dnsmasq", "haproxy"]


def bridge(network_id):
    return f"brq{network_id[:11]}"


def qdhcp(network_id):
    return Namespace(f"qdhcp-{network_id}")


def address(port):
    return port["fixed_ips"][0]["ip_address"]


def option(name, value, version=4):
    return {"extra_dhcp_opts": [{"opt_name": name, "opt_value": value, "ip_version": version}]}


class Node(Deployment):
    def __init__(self):
        with contextlib.ExitStack() as stack:
            self.namespace = self.host = stack.enter_context(Namespace())
            # Nova must listen on the loopback that the agent sees.
            with self.namespace.inside(), mock.patch("tests.support.deployment.Neutron", Neutron):
                super().__init__()
            self.enter_context(stack.pop_all())
        self.bin = self.folder / "bin"
        self.bin.mkdir()
        self.made = []
        self.agent = None
        self.uses_bridges = True
        self.health_address = "127.0.0.1"
        self._plugging, self._closing = threading.Lock(), threading.Event()
        self._plugged = set()
        l2_agent = threading.Thread(target=self._keep_plugging)
        l2_agent.start()
        self.callback(self._remove_networks)
        self.callback(l2_agent.join)
        self.callback(self._closing.set)

    def _remove_networks(self):
        for network_id in self.made:
            qdhcp(network_id).remove()

    def _keep_plugging(self):
        while not self._closing.wait(0.1):
            self.plug()

    def plug(self):
        """Put each new tap on its network's bridge."""
        with self._plugging:
            with self.namespace.inside():
                taps = {each for each in socket.if_nameindex() if each[1].startswith("tap")}
            if not (self.uses_bridges and (new := {name for _, name in taps - self._plugged})):
                return
            commands = [
                f"link set {name} master {bridge(port['network_id'])}\n"
                for port in self.neutron.get_ports({"device_owner": [DHCP_OWNER]})
                if (name := f"tap{port['id'][:11]}") in new
            ]
            # A tap may be gone again already.
            command = [*self.namespace.prefix, "ip", "-force", "-batch", "-"]
            subprocess.run(command, input="".join(commands), text=True, capture_output=True)
            self._plugged = taps

    def start(
        self, services="dhcp", *, sections="", command=COMMAND, prefix=(), pass_fds=(), **options
    ):
        """Start an agent, without waiting. `sections` is appended after the [AGENT] section."""
        self.configure(**{"interface_driver": "linuxbridge", "resync_interval": 1} | options)
        with self.config.open("a") as file:
            file.write(f"kill_scripts_path = {self.bin}\n{sections}\n")
        path = f"PATH={self.bin}:/usr/sbin:/usr/bin:/sbin:/bin"
        argv = ["--config-file", self.config, "--services", services]
        argv.append(f"--health-bind={self.health_address}:{self.health_port}")
        prefix = [*self.namespace.prefix, "env", path, *prefix]
        self.agent = self.enter_context(
            Agent(*argv, prefix=prefix, command=command, pass_fds=pass_fds)
        )
        return self.agent

    def ask_health(self, path, method="GET"):
        with self.namespace.inside():
            return super().ask_health(path, method)

    def metric(self, *name):
        values = metrics.parse(self.health("/metrics?checks=false")[1])
        return values.get(name if name[1:] else name[0], 0)

    def ctl(self, *argv):
        return ctl.data(*argv, "--config-file", self.config)

    def states(self):
        """Return the networks' states as `ctl networks` would, without starting that command."""
        rows = access.ask_agent(
            self.folder / "metadata-proxy.dhcp" / status.SOCKET, "/networks", 30
        )
        return {each["id"]: each["state"] for each in rows}

    def sync(self):
        done = self.metric("dhcp_syncs_total", "done")
        self.neutron.cast("agent_updated", admin_state_up=True)
        wait.until(lambda: self.metric("dhcp_syncs_total", "done") > done, what="a sync")

    def wrap(self, program, script):
        """Run this shell text before each start of the program, but not before its self-tests."""
        real, draft = f'exec {shutil.which(program)} "$@"', self.bin / "draft"
        tests = f"case $1 in --version|--test|-c) {real};; esac"
        draft.write_text(f"#!/bin/bash\n{tests}\n{script}\n{real}\n")
        draft.chmod(0o755)
        draft.replace(self.bin / program)

    def network(self, *cidrs, **fields):
        self.made.append(network_id := self.neutron.add_network(**fields))
        if self.uses_bridges:
            self.namespace.ip(f"link add {bridge(network_id)} up type bridge mcast_snooping 0")
        for cidr in cidrs:
            self.neutron.add_subnet(network_id, cidr)
        return network_id

    def port(self, network_id, *addresses, **fields):
        """A new port, once it has been reported ready."""
        port = self.neutron.create_port(network_id, *addresses, **fields)
        self.wait_ready(port)
        return port

    def change(self, port, **fields):
        earlier = self.neutron.ready.count(port["id"])
        changed = self.neutron.change_port(port, **fields)
        wait.until(lambda: self.neutron.ready.count(port["id"]) > earlier, what="a new report")
        return changed

    def wait_ready(self, *ports, timeout=40):
        ids = {port["id"] for port in ports}
        wait.until(lambda: ids <= set(self.neutron.ready), timeout, "ports to be reported")
        self.plug()

    def guest(self, port):
        on = bridge(port["network_id"]) if self.uses_bridges else None
        return self.enter_context(Guest(port["mac_address"], self.namespace, on))

    def ask(self, port, **details):
        self.plug()
        return self.namespace.ask(bridge(port["network_id"]), port["mac_address"], **details)

    def wire(self, device):
        return Wire(self.namespace.name, device)

    def assert_offered(self, *ports):
        for port in ports:
            assert offered(self.ask(port, seconds=10)) == address(port)

    def server_address(self, network_id, version=4):
        [port] = self.neutron.ports(network_id, DHCP_OWNER)
        held = (ip["ip_address"] for ip in port["fixed_ips"])
        return next(each for each in held if (":" in each) == (version == 6))

    def file(self, network_id, name):
        return self.folder / "dhcp" / network_id / name

    def leases(self, network_id):
        lines = map(str.split, self.file(network_id, "leases").read_text().splitlines())
        return {words[2]: words for words in lines if len(words) == 5}

    def pid_file(self, network_id, program):
        if program == "haproxy":
            return self.folder / "external" / "pids" / f"{network_id}.pid.haproxy"
        return self.file(network_id, "pid")

    def daemon(self, network_id, program="dnsmasq", other_than=None):
        """Wait for the process that the pid file names."""
        pid_file = self.pid_file(network_id, program)

        def find():
            with contextlib.suppress(OSError, ValueError, psutil.NoSuchProcess):
                process = psutil.Process(int(pid_file.read_text()))
                return running(process) and process != other_than and process

        return wait.until(find, what=program)

    def freeze(self, network_id):
        """Suspend the network's dnsmasq at a moment when the agent is not probing it."""
        wait.until(lambda: self.states()[network_id] == "served")
        (dnsmasq := self.daemon(network_id)).suspend()
        return dnsmasq

    def daemons(self, network_id):
        """Return the namespace's processes, except the helper's short commands at each sync."""
        return {each for name in DAEMONS for each in qdhcp(network_id).processes(name)}

    def wait_gone(self, network_id):
        def has_folder():
            return any(network_id in names for _, names, _ in os.walk(self.folder / "dhcp"))

        wait.until(lambda: not has_folder(), what="the folders to go")
        assert not qdhcp(network_id).path.exists()
        everyone = psutil.process_iter(["cmdline"])
        assert [p.info for p in everyone if network_id in str(p.info["cmdline"])] == []
