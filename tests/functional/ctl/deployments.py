"""The three ways to run the agent, each with one guest that can try what a real guest does."""

import contextlib
import json
import socket
import subprocess

import dns.exception
import dns.message
import dns.query

from tests.functional.compute import dns_peers
from tests.support import guest, wait
from tests.support.agent import COMMAND
from tests.support.compute_host import own_server
from tests.support.dhcp_clients import offered
from tests.support.host_deployment import HostDeployment
from tests.support.network_node import Node, qdhcp

ADDRESS, CIDR = "10.0.0.5", "10.0.0.0/24"
# How long a guest waits for each answer.
SECONDS = 2


class Scenario(contextlib.ExitStack):
    """One way to run the agent, with a guest.

    `site` holds the fake Neutron and Nova. The agent and its commands run in `namespace`.
    """

    services = ""

    def start(self, **options):
        usual = {"metadata_request_deadline": SECONDS, "rpc_response_timeout": 5}
        self.site.start(self.services, **usual | self.options | options)

    def ctl(self, command):
        """Run `metadata-proxy-ctl` and return its JSON output, or None if no agent answers."""
        path = f"PATH={self.site.folder}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        argv = [*self.namespace.prefix, "env", path, COMMAND.with_name("metadata-proxy-ctl")]
        argv += [command, "--json", "--config-file", self.site.config, "--services", self.services]
        found = json.loads(subprocess.run(argv, capture_output=True, timeout=90).stdout)
        return None if "error" in found else found

    def stub(self, program, script):
        """Put a shell script in the program's place, for the agent and its commands."""
        (self.site.folder / "bin").mkdir(exist_ok=True)
        (stub := self.site.folder / "bin" / program).write_text(f"#!/bin/bash\n{script}\n")
        stub.chmod(0o755)
        return stub

    def _is_own(self, answer):
        return answer.status == 200 and self.instance_id.encode() in answer.body


class MetadataService(Scenario):
    services = "metadata"

    def __init__(self):
        super().__init__()
        self.site = self.enter_context(Node())
        self.namespace, self.options = self.site.namespace, {}

    def boot(self):
        self.vm = self.site.boot()
        self.instance_id = self.vm.instance.id

    def metadata(self):
        return self._is_own(self.vm.fetch(timeout=2 * SECONDS))


class DnsmasqMode(Scenario):
    services = "metadata,dhcp"

    def __init__(self):
        super().__init__()
        self.site = self.enter_context(Node())
        self.namespace, self.options = self.site.namespace, {"force_metadata": True}
        self.vm = None

    def boot(self):
        instance, self.network = self.site.nova.add_instance("vm"), self.site.network(CIDR)
        whose = {"device_id": instance.id, "project_id": instance.project_id}
        self.port = self.site.neutron.create_port(self.network, ADDRESS, **whose)
        self.instance_id = instance.id

    def active(self):
        """Nova lets a guest boot only once its port has been reported."""
        return self.port["id"] in self.site.neutron.ready

    def lease(self):
        return offered(self.site.ask(self.port, seconds=SECONDS)) == ADDRESS

    def metadata(self):
        if not self.vm:
            self.vm = self.site.guest(self.port)
            self.vm.use(f"{ADDRESS}/24")
        self.site.plug()
        self.vm.ip("route replace 169.254.169.254 via 10.0.0.2", "neighbour flush all")
        with contextlib.suppress(OSError), self.vm.inside():
            return self._is_own(_fetch())
        return False


class DhcpAlone(DnsmasqMode):
    services = "dhcp"


def _fetch():
    with socket.create_connection(("169.254.169.254", 80), 2 * SECONDS) as connection:
        connection.sendall(guest.request(None))
        return guest.read(connection)


class HostMode(Scenario):
    services = "metadata,dhcp"

    def __init__(self):
        super().__init__()
        # An agent that is misconfigured into dnsmasq mode makes a namespace, which outlives it.
        self._leftovers = self.enter_context(contextlib.ExitStack())
        self.site = self.enter_context(HostDeployment())
        self.namespace = self.site.host
        self.forwarder = self.enter_context(dns_peers.Upstream(self.namespace))
        self.options = {
            "dnsmasq_dns_servers": f"127.0.0.1#{self.forwarder.port}",
            "prefix": ["env", f"PATH={self.site.folder}/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
        }

    def boot(self):
        port = self.site.port(self.site.network(CIDR), ADDRESS)
        self._leftovers.callback(qdhcp(port["network_id"]).remove)
        self.vm, self.instance_id = self.namespace.plug(port).configure(), port["device_id"]

    def lease(self):
        return self.vm.wire.offered(self.vm.mac, SECONDS) == ADDRESS

    def metadata(self):
        self.vm.ip("neighbour flush all")
        with contextlib.suppress(OSError), self.vm.inside():
            return self._is_own(_fetch())
        return False

    def dns(self):
        query = dns.message.make_query("www.example.org", "A")
        with contextlib.suppress(OSError, dns.exception.Timeout), self.vm.inside():
            return bool(dns.query.udp(query, own_server(self.vm.port), SECONDS).answer)
        return False


def wait_healthy(deployment):
    def is_healthy():
        return (found := deployment.ctl("status")) and found["ok"]

    deployment.site.wait_synced()
    wait.until(is_healthy, 60, "status to pass", interval=0.3)
