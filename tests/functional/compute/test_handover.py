"""Guests' requests through reloads and restarts, and whose they are after waiting in a socket."""

import contextlib
import functools
import os
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from metadata_proxy.demo import transport
from tests.functional.compute.dns_peers import Upstream
from tests.support import guest, ordinary_user, single_requests, wait
from tests.support.agent import DHCP_WORKER, running
from tests.support.compute_host import SERVER_V4
from tests.support.deployment import owner, past_503
from tests.support.dhcp_clients import DEVICE
from tests.support.dhcp_probe import DISCOVER

ADDRESS, PATIENCE = "10.0.0.5", 90
HANDED_OVER = 75
# A worker with one of these `dns_domain`s dies or stops itself, after it has read the state.
SABOTAGE = """\
import os, signal
from metadata_proxy.agents.compute import state_store
load = state_store.StateStore.load
def doomed(self, present):
    is_inherited = load(self, present)
    if self._zones.domain.startswith("fatal"):
        os._exit(1)
    if self._zones.domain.startswith("held"):
        os.kill(os.getpid(), signal.SIGSTOP)
    return is_inherited
state_store.StateStore.load = doomed
"""


def patched(site, code):
    """Return a prefix under which the agent first runs `code`."""
    (folder := site.folder / "patch").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    return ["env", f"PYTHONPATH={folder}"]


def set_option(site, name, value):
    text = re.sub(rf"(?m)^{name} = .*\n", "", site.config.read_text())
    site.config.write_text(text.replace("[DEFAULT]\n", f"[DEFAULT]\n{name} = {value}\n"))


def boot(site):
    """Return a served guest. All guests have the same address, each on its own network."""
    vm = site.boot(site.network("10.0.0.0/24"), ADDRESS).configure()
    # On a busy machine a restart can outlast the three tries of ARP and neighbour discovery.
    with vm.inside():
        for family in "ipv4", "ipv6":
            for name in "ucast_solicit", "mcast_solicit":
                Path(f"/proc/sys/net/{family}/neigh/{DEVICE}/{name}").write_text("1000")
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    return vm


def namespace_of(site):
    """Identify the service namespace, by the index of a device that leads to it."""
    with site.host.inside():
        return socket.if_nametoindex("mp-stack")


def repeated_syns(vm):
    with vm.inside():
        names, values = Path("/proc/thread-self/net/netstat").read_text().splitlines()[:2]
    return dict(zip(names.split(), values.split(), strict=True))["TCPSynRetrans"]


@contextlib.contextmanager
def asking(vm):
    """Send every kind of request throughout the block, and fail if one gets no right answer.

    Yields a function that waits until each kind has been answered again.
    """

    def wait_answered():
        counts = [len(each.outcomes) + 2 for each in loads]
        wait.until(
            lambda: all(len(each.outcomes) >= n for each, n in zip(loads, counts, strict=True)),
            PATIENCE,
            "answers of every kind",
        )

    with contextlib.ExitStack() as stack:
        actions = (functools.partial(ask, vm, PATIENCE) for ask in single_requests.KINDS.values())
        loads = [stack.enter_context(guest.Load(each, 1, 0.03, 600)) for each in actions]
        wait_answered()
        syns = repeated_syns(vm)
        yield wait_answered
        wait_answered()
    assert repeated_syns(vm) == syns


def forwarding(site):
    upstream = site.enter_context(Upstream(site.host))
    return {"dnsmasq_dns_servers": f"127.0.0.1#{upstream.port}", "metadata_request_deadline": 60}


def wait_alone(site):
    wait.until(lambda: len(site.agent.children(DHCP_WORKER)) == 1, 60, "the old workers to end")


def reload_and_wait(site, manager):
    old = site.agent.children(DHCP_WORKER)
    manager.reload()
    wait.until(lambda: not any(map(running, old)), 60, "the old workers to end")


@pytest.mark.parametrize("user", ["root", pytest.param("ordinary", marks=pytest.mark.long)])
def test_no_request_is_lost_in_a_reload_or_a_restart(site, manager, user):
    options = forwarding(site) | {"serve_routers": False}
    if user == "ordinary":
        options |= ordinary_user.start_arguments(site)
    first = manager.start(**options)
    vm = boot(site)
    namespace, rules = namespace_of(site), site.host.rules()
    with asking(vm) as wait_answered:
        reload_and_wait(site, manager)
        wait_answered()
        assert manager.stop("restart") == HANDED_OVER
        manager.start(**options)
    assert (namespace_of(site), site.host.rules()) == (namespace, rules)
    assert manager.store == []
    assert not re.search("Traceback|Killed the|replacing it|Cannot take over", first.output)

    # The last worker can change the rules that the first one wrote, and a stop removes them.
    vm.unplug()
    boot(site)
    assert vm.outer not in site.host.rules()
    holders = {each for each in site.agent.session() if packet_sockets(each)}
    assert holders == {site.agent.master, site.agent.child(DHCP_WORKER)}
    assert manager.stop() == 0
    assert (site.host.rules(), {"mp-frames", "mp-stack"} & site.host.devices()) == ("", set())


@pytest.mark.long
def test_no_request_is_lost_in_reloads_that_overtake_each_other(site, manager):
    agent = manager.start(**forwarding(site))
    vm, namespace, pauses = boot(site), namespace_of(site), random.Random(1)
    with asking(vm) as wait_answered:
        # Each reload finds the last one's worker starting, taking over, or only just serving.
        for _ in range(12):
            known = agent.children(DHCP_WORKER)
            agent.signal(signal.SIGHUP)
            agent.child(DHCP_WORKER, other_than=known, timeout=60)
            for _ in range(pauses.randrange(4)):
                wait_answered()
        reload_and_wait(site, manager)
    assert namespace_of(site) == namespace
    boot(site)


def packet_sockets(process):
    found = []
    for path in Path(f"/proc/{process.pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.getxattr(path, "system.sockprotoname").startswith(b"PACKET"):
                found.append(path)
    return found


@pytest.mark.long
def test_a_successor_that_dies_or_hangs_leaves_the_old_worker_serving(site, manager):
    agent = manager.start(prefix=patched(site, SABOTAGE), child_timeout=120, **forwarding(site))
    vm, old = boot(site), agent.child(DHCP_WORKER)
    with asking(vm) as wait_answered:
        set_option(site, "dns_domain", "fatal")
        manager.reload()
        wait.until(lambda: "Reload refused" in agent.output, what="the refusal")
        assert agent.children(DHCP_WORKER) == [old]
        boot(site)

        set_option(site, "dns_domain", "held")
        agent.signal(signal.SIGHUP)
        successor = agent.child(DHCP_WORKER, other_than=[old])
        wait.until(lambda: successor.status() == psutil.STATUS_STOPPED, 60, "the successor")
        wait_answered()
        # This guest gets its redirect IDs from both workers, and its rules only from the successor.
        late = site.host.plug(site.port(site.network("10.0.0.0/24"), ADDRESS)).configure()
        wait.until(lambda: f"Matched {late.outer}" in agent.output, what="the old worker's sync")
        wait.until(lambda: b"hand-over" in site.health("/readyz")[1], 60, "/readyz", interval=0.5)
        assert late.outer not in site.host.rules()
        successor.resume()
        site.host.wait_captured(late)
        assert owner(past_503(late.fetch)) == late.port["device_id"]
        wait_alone(site)


@pytest.mark.long
def test_a_slow_request_holds_up_neither_the_successor_nor_itself(site, manager):
    agent = manager.start(metadata_request_deadline=120)
    slow, old = boot(site), agent.child(DHCP_WORKER)
    instance = site.nova.instances[slow.port["device_id"]]
    with ThreadPoolExecutor(1) as pool:
        with site.nova.holding(instance) as held:
            answer = pool.submit(slow.fetch, timeout=120)
            wait.until(lambda: held.waiting, what="the request to reach Nova")
            manager.reload()
            boot(site)
            assert running(old)
        assert owner(answer.result()) == instance.id
    wait_alone(site)


def send_request(vm, stack):
    connection = stack.enter_context(vm.connect(SERVER_V4, 80, PATIENCE))
    connection.sendall(guest.request(None, guest.META_DATA))
    return connection


def rules_of(site, vm):
    """The guest's private IPv4 addresses, which hold its redirect IDs."""
    serial = re.search(rf'chain tap_(\d+) {{[^}}]*"{vm.outer}"', site.host.rules())[1]
    chain = site.host.run("nft", f"list chain netdev metadata_proxy stack_{serial}")
    return set(re.findall(r"ip saddr set (10\.[\d.]+)", chain))


@pytest.mark.long
def test_a_worker_whose_helper_has_died_still_hands_over(site, manager):
    agent = manager.start(**forwarding(site))
    vm, namespace, old = boot(site), namespace_of(site), agent.child(DHCP_WORKER)
    with asking(vm):
        [helper] = old.children()
        helper.kill()
        wait.until(lambda: not running(old), 60, "the worker to be replaced")
        boot(site)
    assert namespace_of(site) == namespace


@pytest.mark.long
def test_the_drop_flows_stay_in_a_reload_and_pass_to_the_next_helper(site, manager, switch):
    def flows():
        return switch("ovs-ofctl", "--no-stats", "dump-flows", "br-int").count("actions=drop")

    manager.start(sections="[ovs]\ndatapath_type = netdev")
    vm = site.host.plug(site.port(site.network("10.0.0.0/24"), ADDRESS), bridged=False)
    switch("ovs-vsctl", "add-port", "br-int", vm.outer)
    count = wait.until(flows, 60, "the drop flows", interval=0.1)
    with guest.Load(flows, 1) as meanwhile:
        reload_and_wait(site, manager)
    assert set(meanwhile.outcomes) == {count}
    switch("ovs-ofctl", "del-flows", "br-int")
    wait.until(lambda: flows() == count, 60, "the flows to be restored", interval=0.1)
    assert (manager.stop(), flows()) == (0, 0)


def test_a_waiting_request_stays_its_guests_whatever_happens_to_its_tap(site, manager, stack):
    manager.start()
    kept, moved, removed, replaced = guests = [boot(site) for _ in range(4)]
    namespace, used = namespace_of(site), set().union(*(rules_of(site, vm) for vm in guests))
    assert len(used) == 4
    assert manager.stop("restart") == HANDED_OVER

    waiting = {vm: send_request(vm, stack) for vm in guests}
    site.saved.unlink(missing_ok=True)
    first_owner = moved.port["device_id"]
    new_owners = {vm: site.nova.add_instance("new_owner") for vm in (moved, replaced)}
    for vm, instance in new_owners.items():
        site.neutron.change_port(vm.port, device_id=instance.id, project_id=instance.project_id)
    with site.host.inside():
        index = socket.if_nametoindex(replaced.outer)
    site.host.ip(f"link delete {removed.outer}", f"link delete {replaced.outer}")
    # The next guest's tap has even the name and index of the old one.
    site.host.ip(f"link add {replaced.outer} index {index} up type veth peer name next-guest")
    newcomers = [site.host.plug(site.port(site.network("10.0.0.0/24"), ADDRESS)) for _ in range(2)]
    asked = len(site.nova.seen)
    agent = manager.start()

    assert owner(guest.read(waiting[kept])) == kept.port["device_id"]
    answer = guest.read(waiting[moved])
    assert answer.status == 404 or owner(answer) == first_owner
    wait.until(lambda: agent.output.count("this tap has gone") == 2, what="two refusals")
    site.host.wait_captured(*newcomers, replaced)
    served = {each.headers["X-Instance-ID"] for _, each in site.nova.seen[asked:]}
    assert served & {each.id for each in new_owners.values()} == set()
    assert served & {vm.port["device_id"] for vm in (removed, *newcomers)} == set()
    wait.until(lambda: moved.fetch().status == 404, what="the moved port to be refused")
    for vm in *newcomers, replaced:
        assert len(rules_of(site, vm) - used) == 1
    assert namespace_of(site) == namespace


@pytest.mark.long
def test_a_restart_needs_neither_neutron_nor_the_disk(site, manager):
    manager.start()
    vm = boot(site)
    elsewhere = {"binding:host_id": "other"}
    site.port(vm.port["network_id"], "10.0.0.9", **elsewhere)
    assert vm.resolve(SERVER_V4, "host-10-0-0-9") == ["10.0.0.9"]
    assert manager.stop("restart") == HANDED_OVER
    site.saved.write_text("damaged")
    (nobody_there := site.folder / "empty").mkdir()
    with vm.wire.probe(vm.mac, PATIENCE, 2 * PATIENCE) as probe, ThreadPoolExecutor(1) as pool:
        offer = pool.submit(probe.ask4, DISCOVER)
        manager.start(transport_url=transport.url(nobody_there))
        assert offer.result()["address"] == ADDRESS
    assert owner(vm.fetch()) == vm.port["device_id"]
    assert vm.resolve(SERVER_V4, "host-10-0-0-9") == ["10.0.0.9"]


@pytest.mark.long
def test_an_inherited_table_is_saved_while_neutron_is_away(site, manager):
    manager.start()
    boot(site)
    assert manager.stop("restart") == HANDED_OVER
    site.saved.unlink()  # As if the previous worker had found the disk full.
    (nobody_there := site.folder / "empty").mkdir()
    manager.start(transport_url=transport.url(nobody_there))
    site.wait_for_saved_claims(1)
