"""Which frames are redirected from a tap, rate limits, and what the agent removes when it stops."""

import contextlib
import pwd
import re
import signal
import sys

import pytest

from metadata_proxy.privileged import nft_table
from tests.functional.compute import wire
from tests.support import service_manager, wait
from tests.support.agent import DHCP_WORKER
from tests.support.compute_host import SERVER_V4, ComputeHost
from tests.support.deployment import assert_try_again, owner, past_503
from tests.support.dhcp_clients import Guest
from tests.support.guest import Load
from tests.support.privileges import assert_unprivileged

ADDRESS = "10.0.0.5"
# On a busy machine, the test's flood would be slower than the default limit.
OPTIONS = {"host_dns_queries_per_second": 100}


def boot(site, network=None):
    """Return a guest, and a neighbour on its bridge that the agent does not serve."""
    network = network or site.network("10.0.0.0/24", "2001:db8::/64")
    vm = site.boot(network, ADDRESS, "2001:db8::5")
    neighbour = Guest("02:00:00:00:00:01", site.host, site.host.bridge(network))
    return vm, site.enter_context(neighbour)


@pytest.fixture(scope="module")
def pair(running):
    return boot(running)


def test_captured_frames_never_reach_the_bridge(pair):
    assert wire.passing(*pair, wire.ours(pair[0].mac, ADDRESS)) == set()


def test_other_frames_reach_the_bridge_and_get_no_reply(running, pair):
    vm, _ = pair
    frames = wire.not_ours(vm.mac, ADDRESS)
    assert wire.passing(*pair, frames) == set(frames)
    assert vm.wire.offered(wire.OTHER_MAC, seconds=0.3) is None


def test_only_metadata_is_redirected_for_a_port_without_dhcp(running):
    network = running.network()
    running.neutron.add_subnet(network, "10.0.0.0/24", enable_dhcp=False)
    vm, neighbour = boot(running, network)
    passed = wire.passing(vm, neighbour, wire.ours(vm.mac, ADDRESS))
    assert passed == set(wire.for_dhcp(vm.mac, ADDRESS))
    assert vm.wire.offered(vm.mac, seconds=0.3) is None
    assert owner(vm.configure().fetch()) == vm.port["device_id"]


def test_malformed_frames_are_counted(running):
    vm, _ = boot(running)
    counts = [("host_frames_total", "malformed")]
    counts += [("host_dns_queries_total", result) for result in ("dropped", "refused")]
    before = {name: running.metric(*name) for name in counts}

    def counted():
        return [running.metric(*name) - before[name] for name in counts]

    with wire.raw(vm) as raw:
        # The last payload has a readable DNS header, so it is answered with FORMERR.
        for sent, junk in enumerate([b"", b"\1", b"\xff" * 300, bytes(1400)], 1):
            expected = [sent, min(sent, 3), sent // 4]
            raw.send(wire.to_dhcp(vm.mac, junk))
            raw.send(wire.ipv4(vm.mac, ADDRESS, SERVER_V4, wire.udp(4000, 53, junk)))
            # Send one at a time: during a sync, the agent keeps only a guest's latest request.
            wait.until(lambda expected=expected: counted() == expected, what=str(expected))
    assert vm.wire.offered(vm.mac) == ADDRESS
    assert "Traceback" not in running.agent.output


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("discover", ("host_frames_total", "dhcp4")),
        ("dns udp4", ("host_dns_queries_total", "dropped")),
    ],
)
def test_flood_is_dropped_in_the_kernel_while_another_guest_is_served(running, name, metric):
    (vm, neighbour), (calm, _) = boot(running), boot(running)
    calm.configure()
    frame = wire.ours(vm.mac, ADDRESS)[name]

    def dropped():
        return sum(map(int, re.findall(r"counter packets (\d+)", running.host.rules())))

    dropped_before, read_before = dropped(), running.metric(*metric)
    with wire.raw(vm) as raw, Load(lambda: raw.send(frame), 1, pause=0, limit=20) as flood:
        wait.until(lambda: len(flood.outcomes) > 10_000)
        for _ in range(10):
            assert calm.wire.offered(calm.mac, seconds=10, resend=10) == ADDRESS
            assert calm.resolve(SERVER_V4, "host-10-0-0-5") == [ADDRESS]
        assert wire.passing(vm, neighbour, {name: frame}) == set()
    assert dropped() - dropped_before > len(flood.outcomes) / 2
    assert running.metric(*metric) - read_before < len(flood.outcomes) / 2


@pytest.mark.parametrize(
    "what", ["ruleset", "table netdev metadata_proxy", "map netdev metadata_proxy by_mark"]
)
def test_flushed_rules_are_restored_when_a_tap_is_removed(running, pair, what):
    leaving = running.boot(pair[0].port["network_id"], "10.0.0.6")
    running.host.run("nft", f"flush {what}")
    leaving.unplug()
    assert pair[0].wire.offered(pair[0].mac, seconds=8, resend=0.1) == ADDRESS


def test_outdated_copy_of_the_nftables_table_is_replaced(running, pair):
    network = pair[0].port["network_id"]
    saved = running.host.rules()
    newer = running.boot(network, "10.0.0.7")
    running.host.run("nft", "-f", "-", input=f"flush ruleset\n{saved}")
    running.boot(network, "10.0.0.8")
    assert newer.wire.offered(newer.mac) == "10.0.0.7"


@pytest.mark.long
def test_flushed_rules_are_restored_by_the_periodic_check(running, pair):
    running.host.run("nft", "flush ruleset")
    assert pair[0].wire.offered(pair[0].mac, seconds=30, resend=0.2) == ADDRESS


def test_rules_restored_from_an_earlier_worker_do_not_mix_up_guests(site):
    site.start(metadata_request_deadline=1)
    gone, first = (site.boot(site.network("10.0.0.0/24"), ADDRESS).configure() for _ in range(2))
    site.wait_for_saved_claims(2)
    saved = site.host.rules()
    site.neutron.remove_port(gone.port)
    wait.until(lambda: gone.mac not in site.saved_text())
    (worker := site.agent.child(DHCP_WORKER)).kill()
    site.agent.child(DHCP_WORKER, other_than=[worker])
    assert first.wire.offered(first.mac, seconds=30, resend=0.1) == ADDRESS

    # A firewall does this at each reload if its operator has saved the whole ruleset.
    site.host.run("nft", "-f", "-", input=f"flush ruleset\n{saved}")
    with contextlib.suppress(TimeoutError):
        assert_try_again(gone.fetch(timeout=2))
    site.boot(first.port["network_id"], "10.0.0.6")
    assert gone.outer not in site.host.rules()
    assert owner(past_503(first.fetch)) == first.port["device_id"]


def test_deleted_service_device_is_recreated(running, pair):
    vm, worker = pair[0].configure(), running.agent.child(DHCP_WORKER)
    running.host.ip("link delete mp-stack")
    running.agent.child(DHCP_WORKER, other_than=[worker])
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]


def test_the_worker_holds_no_capabilities(running, pair):
    assert_unprivileged(running.agent.child(DHCP_WORKER))


def test_agent_running_as_nobody_serves_reloads_and_removes_only_its_own_state(site):
    site.broker.chmod(0o777)
    site.host.run("nft", "add table netdev theirs; add table inet metadata_proxy")
    site.host.ip("link add mp-theirs type bridge")
    rules = site.host.rules()
    agent = site.start(metadata_proxy_user="nobody")
    vm, neighbour = boot(site)
    worker = agent.child(DHCP_WORKER)
    assert_unprivileged(worker)
    assert set(worker.uids()) == {pwd.getpwnam("nobody").pw_uid}
    assert owner(vm.configure().fetch()) == vm.port["device_id"]
    assert vm.resolve(SERVER_V4, "host-10-0-0-5") == [ADDRESS]
    wait.until(lambda: vm.port["id"] in site.saved_text())
    site.wait_for_fanouts()

    frames = wire.ours(vm.mac, ADDRESS)
    with Load(lambda: wire.passing(vm, neighbour, frames), 1, pause=0.1) as meanwhile:
        agent.signal(signal.SIGHUP)
        wait.until(lambda: not worker.is_running(), what="the old worker to end")
        assert vm.wire.offered(vm.mac, seconds=30, resend=0.1) == ADDRESS
    assert set().union(*meanwhile.outcomes) == set()

    devices = site.host.devices()
    assert agent.stop() == 0
    assert site.host.rules() == rules
    assert site.host.devices() == devices - {"mp-frames", "mp-stack"}
    assert " ERROR " not in agent.output


_ASK_THE_HELPER = """
import sys
from oslo_config import cfg
from metadata_proxy.agents.compute import succession
from metadata_proxy.privileged import daemons, helper, service_namespace
cfg.CONF([])
helper.attach(helper.launch("", []), sys.argv[1])
def attempt(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        print("refused" if "not exported" in str(error) else repr(error))
    else:
        print("done")
attempt(daemons.search, "dnsmasq", "no-such-mark")
sockets = succession.open_service_sockets()
attempt(daemons.search, "dnsmasq", "no-such-mark")
attempt(service_namespace.create, "again")
attempt(service_namespace.remove, "")
"""


def test_helper_refuses_other_calls_once_the_service_namespace_is_open(site):
    (lock := site.folder / "lock").touch()
    said = site.host.run(sys.executable, "-c", _ASK_THE_HELPER, lock)
    assert said.split() == ["done", "refused", "refused", "done"]


@pytest.mark.parametrize(
    ("result", "status", "job", "rules_stay"),
    [
        ("success", "0", "stop", False),
        ("timeout", "KILL", "stop", False),
        ("watchdog", "ABRT", "", True),
        ("success", "75", "restart", True),
        ("success", "75", "stop", False),
        ("exit-code", "78", "start", False),
    ],
)
def test_after_a_stop_the_unit_removes_rules_that_the_worker_left(
    tmp_path, result, status, job, rules_stay
):
    with ComputeHost() as host:
        host.run("nft", "-f", "-", input=nft_table.create("drops"))
        service_manager.run_stop_post(host, tmp_path, result, status, job)
        assert bool(host.rules()) == rules_stay
