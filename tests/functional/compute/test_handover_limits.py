"""When a hand-over is not possible or not wanted: a new namespace, or no rules at all."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.functional.compute.test_handover import (
    ADDRESS,
    HANDED_OVER,
    SABOTAGE,
    boot,
    namespace_of,
    patched,
    send_request,
    set_option,
)
from tests.support import earlier_release, guest, wait
from tests.support.agent import DHCP_WORKER, running
from tests.support.deployment import owner, past_503

_STATE = "from metadata_proxy.agents.compute import handover_state as state\n"


@pytest.mark.parametrize(
    "cause",
    [
        "another layout",
        pytest.param("no IDs left", marks=pytest.mark.long),
        pytest.param("deleted device", marks=pytest.mark.long),
    ],
)
def test_a_namespace_whose_ids_are_in_doubt_is_replaced(site, manager, stack, cause):
    manager.start()
    vm, namespace = boot(site), namespace_of(site)
    assert manager.stop("restart") == HANDED_OVER
    waiting, code = send_request(vm, stack), ""
    if cause == "another layout":
        code = _STATE + "state.LAYOUT += 1"
    elif cause == "no IDs left":
        code = (
            _STATE + "answers = [True]\nstate.is_running_out = lambda _: answers and answers.pop()"
        )
    else:
        site.host.ip("link delete mp-frames")
    agent = manager.start(prefix=patched(site, code))
    with pytest.raises(ConnectionResetError):
        waiting.recv(1)
    wait.until(lambda: "Cannot take over" in agent.output, what="the warning")
    assert namespace_of(site) != namespace
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]


@pytest.mark.long
def test_an_upgrade_that_changes_the_rules_keeps_the_waiting_requests(site, manager, stack):
    manager.start()
    vm, namespace = boot(site), namespace_of(site)
    assert manager.stop("restart") == HANDED_OVER
    waiting = send_request(vm, stack)
    code = "from metadata_proxy.privileged import nft_rules\nnft_rules.FRAMES_PER_SECOND = 123"
    manager.start(prefix=patched(site, code))
    assert owner(guest.read(waiting)) == vm.port["device_id"]
    wait.until(lambda: "over 123/second" in site.host.rules(), what="the new rules")
    assert namespace_of(site) == namespace


@pytest.mark.parametrize(
    "ending", ["bad config", pytest.param("stop instead", marks=pytest.mark.long)]
)
def test_a_restart_that_starts_no_agent_leaves_no_rules(site, manager, ending):
    manager.start()
    site.boot(site.network("10.0.0.0/24"), ADDRESS)
    if ending == "bad config":
        assert manager.stop("restart") == HANDED_OVER
        assert site.host.rules()
        manager.launch(metadata_workers="many")
        assert manager.reap("start") == os.EX_CONFIG
    else:
        site.agent.signal(signal.SIGQUIT)
        assert manager.reap("stop") == HANDED_OVER
    assert (site.host.rules(), manager.store) == ("", [])
    wait.until(lambda: "mp-stack" not in site.host.devices(), what="the namespace to go")


@pytest.mark.long
@pytest.mark.parametrize("where", ["config file", "command line"])
def test_a_restart_into_another_mode_leaves_no_rules(site, manager, where):
    manager.start()
    boot(site)
    if where == "config file":
        set_option(site, "dhcp_mode", "dnsmasq")
        set_option(site, "interface_driver", "linuxbridge")
        assert manager.stop("restart") == 0
    else:
        assert manager.stop("restart") == HANDED_OVER
        manager.launch(services="metadata")
        assert manager.reap("start") == 1
    assert (site.host.rules(), manager.store) == ("", [])


@pytest.mark.long
@pytest.mark.parametrize("commit", ["dd0af12", earlier_release.COMMIT])
def test_an_upgrade_from_an_earlier_release_and_a_roll_back(site, manager, commit):
    with earlier_release.unpacked(commit) as earlier:
        manager.start(prefix=earlier)
        vm = boot(site)
        for prefix in [], earlier, []:
            manager.restart(prefix=prefix)
            assert vm.wire.offered(vm.mac, seconds=60, resend=0.2) == ADDRESS
            assert owner(past_503(vm.fetch)) == vm.port["device_id"]
        assert manager.stop() == 0
    assert site.host.rules() == ""


@pytest.mark.long
@pytest.mark.parametrize("has_offered", [False, True])
def test_a_killed_workers_namespace_stays_only_with_its_state(site, manager, stack, has_offered):
    agent = manager.start(prefix=patched(site, SABOTAGE), child_timeout=120)
    vm, namespace, old = boot(site), namespace_of(site), agent.child(DHCP_WORKER)
    if has_offered:
        set_option(site, "dns_domain", "held")
        agent.signal(signal.SIGHUP)
        successor = agent.child(DHCP_WORKER, other_than=[old])
        wait.until(lambda: successor.status() == psutil.STATUS_STOPPED, 60, "the successor")
    old.suspend()
    wait.until(lambda: old.status() == psutil.STATUS_STOPPED, what="the worker to stop")
    waiting = send_request(vm, stack)
    old.kill()
    if has_offered:
        successor.resume()
        assert owner(guest.read(waiting)) == vm.port["device_id"]
    else:
        with pytest.raises(ConnectionResetError):
            waiting.recv(1)
    boot(site)
    assert (namespace_of(site) == namespace) is has_offered


@pytest.mark.long
def test_a_stop_while_a_killed_workers_successor_starts_leaves_no_rules(site, manager):
    agent = manager.start(prefix=patched(site, SABOTAGE), child_timeout=120)
    boot(site)
    old = agent.child(DHCP_WORKER)
    set_option(site, "dns_domain", "held")
    agent.signal(signal.SIGHUP)
    successor = agent.child(DHCP_WORKER, other_than=[old])
    wait.until(lambda: successor.status() == psutil.STATUS_STOPPED, 60, "the successor")
    old.kill()
    wait.until(lambda: not running(old), what="the old worker to end")
    agent.signal(signal.SIGTERM)
    wait.until(lambda: is_pending(successor, signal.SIGTERM), what="the master's signal")
    successor.resume()
    wait.until(lambda: not running(successor), what="the successor to end")
    # The unit's ExecStopPost has not run, as it never does without systemd.
    assert site.host.rules() == ""


def is_pending(process, number):
    mask = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(mask, 16) >> (number - 1) & 1
