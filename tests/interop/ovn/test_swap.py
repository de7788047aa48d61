"""Swap and roll back as the manual says, while guests ask without pause and never try again."""

import contextlib
import functools
import re
import signal

import pytest

from tests.interop.ovn import asking
from tests.lab.ovn_node import OURS, OVN_AGENT, PATIENCE, STOCK
from tests.support import wait
from tests.support.guest import Load

# What `ss` shows for a connection whose SYN has been repeated.
_REPEATED = re.compile(r"timer:\(on,[^,]*,[1-9]")


class Site(contextlib.ExitStack):
    """A node with a guest that has a tap and one that has none, each on its own network."""

    def __init__(self, node, project, program):
        super().__init__()
        self.node, self._program, self._loads = node, program, []
        self._nova = asking.SlowNova(node)
        node.configure(node.parallel_requests(4) | {"agent.extensions": "metadata"})
        guests = []
        for name, cidr6 in ("tap", "fd00:1::/64"), ("tapless", "fd00:2::/64"), ("last", None):
            # Without port security, OVN drops nothing that the wrong agent gets or sends.
            fields = {"project": project, "port_security_enabled": False}
            network = node.cloud.network("10.1.0.0/24", cidr6, **fields)
            guests.append(node.cloud.port(network, name, host=node.name))
        *self._guests, self._last = guests
        node.cloud.boot(self._guests)
        self.vms = [node.boot(each, has_tap=each.hostname == "tap") for each in self._guests]

    def start_asking(self):
        for vm in self.vms:
            for server in asking.SERVERS:
                asking.wait_served(vm, server)
        for vm in self.vms:
            for server in asking.SERVERS:
                load = Load(functools.partial(asking.ask, vm, server), 1, pause=0.1, limit=300)
                self._loads.append((vm, server, self.enter_context(load).outcomes))

    def assert_nothing_lost(self):
        goals = [(outcomes, len(outcomes) + 3) for _, _, outcomes in self._loads]
        wait.until(lambda: all(len(each) >= goal for each, goal in goals), 120, "more requests")
        lost = [
            (vm.port["name"], server, each)
            for vm, server, outcomes in self._loads
            for each in outcomes
            if each != vm.port["device_id"]
        ]
        assert lost == []

    def _wait_until_held_back(self):
        def is_held_back(vm):
            return _REPEATED.search(vm.run("ss", "-Htno", "state", "syn-sent"))

        wait.until(lambda: all(map(is_held_back, self.vms)), what="new connections to be held back")

    def start_stock(self):
        """Start the stock agent, and wait until it has provisioned the guests' networks."""
        node, sandbox = self.node, self.node.sandbox
        node.start_stock(self._program)
        begun = len(sandbox.log(self._program))

        def has_begun_each():
            log = sandbox.log(self._program)[begun:]
            assert sandbox.is_running(self._program), log[-3000:]
            return all(f"metadata for network {each.network_id}" in log for each in self._guests)

        wait.until(has_begun_each, PATIENCE, "the stock agent to provision", interval=0.2)
        # It logs no end, but provisions one network at a time. So give it another, and await that.
        self._await_another_network()
        for each in self._guests:
            # The userspace datapath fills in no checksums, and the stock agent only those of IPv4.
            inside = "ip", "netns", "exec", f"ovnmeta-{each.network_id}"
            sandbox.call(*inside, "ethtool", "-K", f"tap{each.network_id[:10]}1", "tx", "off")

    def _await_another_network(self):
        node, namespace = self.node, f"ovnmeta-{self._last.network_id}"

        def has_namespace():
            return namespace in node.sandbox.call("ip", "netns", "list")

        vm = node.plug(node.port(self._last))
        wait.until(has_namespace, PATIENCE, "the last namespace", interval=0.2)
        node.unplug(vm)
        wait.until(lambda: not has_namespace(), PATIENCE, "its removal", interval=0.2)

    def swap(self):
        node = self.node
        with self._nova.holding_requests(self.vms):
            node.start_ours()
            self._wait_until_held_back()
        node.wait_ready()
        node.sandbox.stop(self._program, signal.SIGKILL)
        self.assert_nothing_lost()
        wait.until(lambda: asking.helms_probe(node) == 404, what="the probe to pass", interval=0.2)
        # The stock agent's leftover devices are no guests.
        assert sorted(each["port_id"] for each in node.ctl("guests")["guests"]) == sorted(
            each.port_id for each in self._guests
        )

    def roll_back(self):
        sandbox = self.node.sandbox
        self.start_stock()
        self.assert_nothing_lost()
        with self._nova.holding_requests(self.vms):
            sandbox.descendants(OURS)[0].terminate()
            self._wait_until_held_back()
        wait.until(lambda: not sandbox.is_running(OURS), what="our agent to end")
        self.assert_nothing_lost()
        assert asking.helms_probe(self.node) == 404
        assert "metadata_proxy" not in self.node.host.rules()
        assert not [each for each in self.node.host.devices() if each.startswith("mp-")]
        assert "mp-" not in self.node.vsctl("list-ifaces", "br-int")


@pytest.mark.parametrize("program", [STOCK, pytest.param(OVN_AGENT, marks=pytest.mark.long)])
def test_a_swap_and_a_roll_back_lose_no_request(node, project, program):
    with Site(node, project, program) as site:
        site.start_stock()
        site.start_asking()
        site.swap()
        site.roll_back()


@pytest.mark.parametrize("program", [pytest.param(STOCK, marks=pytest.mark.long), OVN_AGENT])
@pytest.mark.long
def test_a_node_that_never_ran_the_stock_agent_can_go_to_it_and_back(node, project, program):
    with Site(node, project, program) as site:
        node.start_ours()
        site.start_asking()
        site.roll_back()
        site.swap()
