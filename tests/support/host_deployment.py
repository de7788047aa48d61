"""A compute host with a real agent in host mode, a stand-in cloud, and guests."""

import json
from unittest import mock

from tests.support import ctl, metrics, wait
from tests.support.agent import COMMAND, Agent
from tests.support.compute_host import ComputeHost
from tests.support.deployment import Deployment
from tests.support.fake_neutron.compute_ports import Neutron


class HostDeployment(Deployment):
    def __init__(self):
        with mock.patch("tests.support.deployment.Neutron", Neutron):
            super().__init__()
        self.host = self.enter_context(ComputeHost())
        self.host.relay(self.nova.server_port)
        self.saved = self.folder / "metadata-proxy.dhcp" / "host" / "guests.json"
        self.agent = None

    def start(
        self,
        services="metadata,dhcp",
        *,
        sections="",
        command=COMMAND,
        prefix=(),
        pass_fds=(),
        **options,
    ):
        """Start an agent, without waiting. `sections` is appended after the [AGENT] section."""
        usual = {"dhcp_mode": "host", "resync_interval": 1, "host_start_spread": 0}
        self.configure(**usual | options)
        with self.config.open("a") as file:
            file.write(sections + "\n")
        argv = ["--config-file", self.config, "--services", services]
        argv.append(f"--health-bind=127.0.0.1:{self.health_port}")
        prefix = [*self.host.prefix, *prefix]
        self.agent = self.enter_context(
            Agent(*argv, prefix=prefix, command=command, pass_fds=pass_fds)
        )
        return self.agent

    def ask_health(self, path, method="GET"):
        with self.host.inside():
            return super().ask_health(path, method)

    def failing(self):
        """Return the parts that `/readyz` finds failing."""
        return json.loads(self.health("/readyz")[1] or '{"failing": {"health": ""}}')["failing"]

    def saved_text(self):
        """Return the state file's text. It is written in the background, so it may not exist."""
        return self.saved.read_text() if self.saved.exists() else ""

    def wait_for_saved_claims(self, count):
        wait.until(
            lambda: len(json.loads(self.saved_text() or "{}").get("claims", ())) == count,
            what=f"{count} claims in the state file",
        )

    def topics(self):
        return {path.name.split(",")[1] for path in self.broker.glob("binding,neutron-vo-*")}

    def wait_for_fanouts(self):
        """Wait until the agent listens for fanouts, which it does only once it has a port."""
        wait.until(lambda: len(self.topics()) == 3, what="the three fanouts")

    def metric(self, *name):
        values = metrics.parse(self.health("/metrics?checks=false")[1])
        return values.get(name if name[1:] else name[0], 0)

    def ctl(self, *argv):
        return ctl.data(*argv, "--config-file", self.config)

    def network(self, *cidrs, **fields):
        network_id = self.neutron.add_network(**fields)
        for cidr in cidrs:
            self.neutron.add_subnet(network_id, cidr)
        return network_id

    def port(self, network_id, *addresses, **fields):
        """A port of a new instance, whose id is its device_id."""
        instance = self.nova.add_instance("vm")
        whose = {"device_id": instance.id, "project_id": instance.project_id}
        return self.neutron.create_port(network_id, *addresses, **whose | fields)

    def plug(self, port):
        """Return a guest behind the port's tap, once the agent redirects that tap."""
        vm = self.host.plug(port)
        self.host.wait_captured(vm)
        return vm

    def boot(self, network_id, *addresses, **fields):
        return self.plug(self.port(network_id, *addresses, **fields))
