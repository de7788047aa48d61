"""Guests' requests through reloads, restarts and the failures of the worker and its helper."""

import contextlib
import http.client
import json
import random
import re
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import dns.message
import dns.query
import psutil
import pytest

from metadata_proxy.model.constants import METADATA_V4, METADATA_V6
from tests.functional.builtin.life_cycle import (
    BUILTIN,
    V4,
    V6,
    WITH_METADATA,
    leaving_nothing,
    listening,
    neutron_away,
    reload_and_wait,
    tap_of,
    wait_offered,
    wait_saved,
    why_unready,
)
from tests.functional.compute.dns_peers import OUTSIDE, Upstream
from tests.functional.compute.test_handover import HANDED_OVER, patched, repeated_syns, set_option
from tests.functional.network.test_metadata import boot
from tests.support import guest as requests
from tests.support import ordinary_user, wait
from tests.support.agent import DHCP_WORKER, running
from tests.support.dhcp_clients import DEVICE, offered
from tests.support.dhcp_probe import Wire
from tests.support.network_node import qdhcp

PATIENCE = 90
# A new worker does what the file says, after it has read the previous worker's state.
SABOTAGE = """\
import os, pathlib, signal
from metadata_proxy.agents.network.builtin import driver
found = driver.BuiltinDriver.found
def doomed(self):
    order = pathlib.Path(__file__).with_name("order").read_text()
    if order == "fail":
        raise RuntimeError("sabotage")
    if order == "hang":
        os.kill(os.getpid(), signal.SIGSTOP)
    return found(self)
driver.BuiltinDriver.found = doomed
"""


def sabotaged(node):
    """Return a prefix for the agent, and a function that sets the order for new workers."""
    prefix, order = patched(node, SABOTAGE), node.folder / "patch" / "order"
    order.touch()
    return prefix, order.write_text


class BusyGuest:
    """A dual-stack guest that makes each kind of request with a single try.

    Create it before the agent starts with `options`, and then call `boot`.
    """

    def __init__(self, node):
        self.node, self.network = node, node.network(V4, V6)
        upstream = node.enter_context(Upstream(qdhcp(self.network).__enter__()))
        self.options = BUILTIN | WITH_METADATA | {"metadata_request_deadline": 60}
        self.options["dnsmasq_dns_servers"] = f"127.0.0.1#{upstream.port}"

    def boot(self):
        self.vm, self.instance = boot(self.node, self.network, "10.0.0.5", "fd00:1::5")
        self.vm.ip(f"address add fd00:1::5/64 dev {DEVICE}")
        self.servers = [self.node.server_address(self.network, version) for version in (4, 6)]
        return self

    def dhcp4(self):
        assert offered(self.vm.ask(DEVICE, self.vm.mac, seconds=PATIENCE)) == "10.0.0.5"

    def dhcp6(self):
        with Wire(self.vm.name, DEVICE).probe(self.vm.mac, PATIENCE, 2 * PATIENCE) as probe:
            assert [*probe.lease6()[1]["addresses"]] == ["fd00:1::5"]

    def resolve(self, send, server, *, is_local):
        # A new name each time, so that no cache answers.
        name = "host-10-0-0-5" if is_local else f"n{secrets.token_hex(6)}.example.org"
        with self.vm.inside():
            reply = send(dns.message.make_query(name, "A"), server, timeout=PATIENCE)
        found = [record.to_text() for records in reply.answer for record in records]
        assert found == ["10.0.0.5" if is_local else OUTSIDE], reply

    def metadata(self, server=METADATA_V4):
        connection = http.client.HTTPConnection(server, 80, timeout=PATIENCE)
        with contextlib.closing(connection):
            with self.vm.inside():
                connection.request("GET", requests.META_DATA, headers={"Host": "metadata"})
            body = (reply := connection.getresponse()).read()
        assert reply.status == 200, body
        assert json.loads(body)["uuid"] == self.instance

    @contextlib.contextmanager
    def asking(self):
        """Fail if any request in the block gets no right answer. Yields a wait for more of each."""

        def wait_answered():
            counts = [len(each.outcomes) + 2 for each in loads]
            wait.until(
                lambda: all(len(each.outcomes) >= n for each, n in zip(loads, counts, strict=True)),
                PATIENCE,
                "answers of every kind",
            )

        v4, v6 = self.servers
        others = [
            lambda: self.resolve(dns.query.udp, v4, is_local=True),
            lambda: self.resolve(dns.query.tcp, v6, is_local=True),
            lambda: self.resolve(dns.query.udp, v6, is_local=False),
            lambda: self.resolve(dns.query.tcp, v4, is_local=False),
            self.metadata,
            lambda: self.metadata(f"{METADATA_V6}%{DEVICE}"),
        ]
        # DHCP stays below the limit for one client.
        paced = [(self.dhcp4, 0.2), (self.dhcp6, 0.2), *((each, 0.04) for each in others)]
        with contextlib.ExitStack() as stack:
            loads = [stack.enter_context(requests.Load(ask, 1, pause, 600)) for ask, pause in paced]
            wait_answered()
            syns = repeated_syns(self.vm)
            yield wait_answered
            wait_answered()
        assert repeated_syns(self.vm) == syns


@pytest.mark.parametrize("user", ["root", pytest.param("ordinary", marks=pytest.mark.long)])
def test_no_request_is_lost_in_a_reload_or_a_restart(node, manager, user):
    options = (guest := BusyGuest(node)).options
    if user == "ordinary":
        options |= ordinary_user.start_arguments(node)
    first = manager.start(**options)
    with guest.boot().asking() as wait_answered:
        sockets = listening(guest.network)
        reload_and_wait(node)
        wait_answered()
        node.assert_offered(node.port(guest.network, "10.0.0.6"))
        assert manager.stop("restart") == HANDED_OVER
        manager.start(**options)
        node.assert_offered(node.port(guest.network, "10.0.0.7"))
    assert (manager.store, listening(guest.network)) == ([], sockets)
    for agent in first, node.agent:
        assert not re.search("Traceback|Killed the|replacing it|Cannot take over", agent.output)
    assert manager.stop() == 0
    assert listening(guest.network) == []


def test_a_refused_or_stalled_reload_loses_no_request_and_reports_no_port_early(node, manager):
    guest, (prefix, order) = BusyGuest(node), sabotaged(node)
    agent = manager.start(prefix=prefix, child_timeout=120, **guest.options)
    other = node.network(V4)
    node.port(other, "10.0.0.5")
    old = agent.child(DHCP_WORKER)
    with guest.boot().asking():
        set_option(node, "dhcp_mode", "dnsmasq")
        manager.reload()
        wait.until(lambda: "dhcp_mode needs a restart" in agent.output, what="the refusal")
        set_option(node, "dhcp_mode", "builtin")
        order("fail")
        manager.reload()
        wait.until(lambda: agent.output.count("Reload refused") == 2, what="the second refusal")
        node.assert_offered(node.port(guest.network, "10.0.0.6"))
        assert agent.children(DHCP_WORKER) == [old]

        order("hang")
        agent.signal(signal.SIGHUP)
        successor = agent.child(DHCP_WORKER, other_than=[old])
        wait.until(lambda: successor.status() == psutil.STATUS_STOPPED, 60, "the successor")
        late, sockets = node.neutron.create_port(guest.network, "10.0.0.7"), listening(other)
        with leaving_nothing(node, other):
            node.neutron.delete_network(other)
            wait.until(lambda: "hand-over" in why_unready(node), 60, "/readyz", interval=0.5)
            assert late["id"] not in node.neutron.ready
            assert listening(other) == sockets, "the successor has been promised them"
            successor.resume()
        node.wait_ready(late)
        assert not running(old)
        node.assert_offered(late)
    node.wait_synced()


@pytest.mark.long
def test_no_request_is_lost_in_reloads_that_overtake_each_other(node, manager):
    guest, pauses, ports = BusyGuest(node), random.Random(1), []
    agent = manager.start(**guest.options)
    with guest.boot().asking() as wait_answered:
        # Each reload finds the last one's worker starting, taking over, or only just serving.
        for number in range(12):
            known = agent.children(DHCP_WORKER)
            agent.signal(signal.SIGHUP)
            agent.child(DHCP_WORKER, other_than=known, timeout=60)
            ports.append(node.neutron.create_port(guest.network, f"10.0.0.{10 + number}"))
            for _ in range(pauses.randrange(3)):
                wait_answered()
        reload_and_wait(node)
    node.wait_ready(*ports)
    node.assert_offered(*ports)


@pytest.mark.long
def test_a_restart_keeps_the_sockets_while_a_replaced_worker_still_drains(node, manager):
    agent = manager.start(**(guest := BusyGuest(node)).options)
    instance, old = node.nova.instances[guest.boot().instance], agent.child(DHCP_WORKER)
    with ThreadPoolExecutor(2) as pool:
        with node.nova.holding(instance) as held:
            pool.submit(guest.metadata)
            wait.until(lambda: held.waiting, what="the request to reach Nova")
            manager.reload()
            assert running(old)
            assert manager.stop("restart") == HANDED_OVER
        offer = pool.submit(guest.dhcp4)
        with neutron_away(node):
            node.file(guest.network, "network.json").unlink(missing_ok=True)
            manager.start(**guest.options)
            offer.result()
            wait_saved(node, *node.neutron.ports(guest.network))


def test_killed_processes_and_lost_devices_are_replaced_while_neutron_is_away(node):
    def replace_worker(victim):
        old = node.agent.child(DHCP_WORKER)
        (old if victim == "worker" else old.children()[0]).kill()
        wait.until(lambda: not running(old), what="the worker to end")
        wait_offered(node, port)
        assert vm.resolve(node.server_address(network), "host-10-0-0-5") == ["10.0.0.5"]
        wait.until(lambda: listening(network) == sockets, what="one socket of each kind")
        assert why_unready(node)

    node.start(**BUILTIN)
    port = node.port(network := node.network(V4, V6), "10.0.0.5")
    (vm := node.guest(port)).use("10.0.0.5/24")
    sockets = listening(network)
    wait_saved(node, port)
    with neutron_away(node):
        replace_worker("worker")
        replace_worker("helper")
        node.namespace.ip(f"link set {tap_of(node, network)} down")
        wait_offered(node, port)
    node.assert_offered(node.port(network, "10.0.0.6"))
    with leaving_nothing(node, network):
        node.neutron.delete_network(network)


@pytest.mark.parametrize("victim", ["helper", pytest.param("worker", marks=pytest.mark.long)])
def test_a_frozen_process_makes_the_node_unready_and_is_replaced(node, victim):
    node.start(**BUILTIN, child_timeout=3 if victim == "helper" else 6)
    port = node.port(network := node.network(V4), "10.0.0.5")
    wait_saved(node, port)
    node.wait_synced()
    worker = node.agent.child(DHCP_WORKER)
    frozen = worker if victim == "worker" else worker.children()[0]
    with neutron_away(node):
        frozen.suspend()
        reason = "no worker answers" if victim == "worker" else "helper does not respond"
        wait.until(lambda: reason in why_unready(node), what="/readyz", interval=0.2)
        wait.until(lambda: not (running(frozen) or running(worker)), 60, "their end")
        wait_offered(node, port)
    node.assert_offered(node.port(network, "10.0.0.6"))
    node.wait_synced()


@pytest.mark.long
def test_many_networks_survive_crashes_and_reloads_at_any_step(node):
    chance, ports = random.Random(4), {}
    node.start(**BUILTIN)
    anchor = node.port(node.network(V4), "10.0.0.5")
    for _ in range(16):
        node.wait_synced()
        [worker] = node.agent.children(DHCP_WORKER)
        for network in chance.sample(list(ports), len(ports) // 8):
            del ports[network]
            node.neutron.delete_network(network)
        earlier = len(node.neutron.calls)
        for _ in range(4):
            network = node.network(V4, V6)
            ports[network] = node.neutron.create_port(network, "10.0.0.5")
        steps = earlier + chance.randrange(9)  # This decides how far the worker gets.
        wait.until(lambda n=steps: len(node.neutron.calls) >= n, interval=0.002)
        chance.choice([worker.kill, lambda: node.agent.signal(signal.SIGHUP)])()
        wait.until(lambda old=worker: not running(old), what="the worker to end")
    node.wait_ready(*ports.values())
    node.wait_synced()
    kept = [anchor["network_id"], *ports]
    wait.until(lambda: node.states() == dict.fromkeys(kept, "served"))
    node.assert_offered(*ports.values())
    assert {(len(found := listening(each)), len({*found})) for each in ports} == {(7, 7)}
    for network in set(node.made) - set(kept):
        node.wait_gone(network)
    assert {name for name in node.namespace.devices() if name.startswith("tap")} == {
        tap_of(node, network) for network in kept
    }
    assert "Traceback" not in node.agent.output
