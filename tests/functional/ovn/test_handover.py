"""No request is lost in a reload or a restart, with or without a tap."""

import contextlib
import functools
import re
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.functional.compute.test_handover import HANDED_OVER, namespace_of, repeated_syns
from tests.support import guest, wait
from tests.support.ovn_deployment import BOTH, CHASSIS, WORKER, assert_served, wait_served
from tests.support.service_manager import ServiceManager

OPTIONS = {"metadata_request_deadline": 60}


@contextlib.contextmanager
def asking(vms):
    """Ask throughout the block, with no retry. Yields a function that waits for more answers."""

    def wait_answered():
        counts = [(each, len(each.outcomes) + 2) for each in loads]
        wait.until(lambda: all(len(each.outcomes) >= n for each, n in counts), 60, "answers")

    actions = [functools.partial(assert_served, vm, servers=[s]) for vm in vms for s in BOTH]
    syns = [*map(repeated_syns, vms)]
    with contextlib.ExitStack() as stack:
        loads = [stack.enter_context(guest.Load(each, 1, 0.03, 300)) for each in actions]
        wait_answered()
        yield wait_answered
        wait_answered()
    assert [*map(repeated_syns, vms)] == syns


@pytest.mark.parametrize("southbound", ["is up", pytest.param("hangs", marks=pytest.mark.long)])
def test_no_request_is_lost_in_a_reload_or_a_restart(site, southbound):
    manager = site.enter_context(ServiceManager(site, "metadata-proxy-ovn.service", CHASSIS))
    first = manager.start(**OPTIONS)
    vms = [site.guest(kind) for kind in ("tap", "vhost-user", "external")]
    wait_served(*vms)
    for vm in vms:  # On a busy machine a restart can outlast the three tries of ARP.
        vm.ip("ntable change name arp_cache dev eth0 ucast_probes 1000 mcast_probes 1000")
        vm.ip("ntable change name ndisc_cache dev eth0 ucast_probes 1000 mcast_probes 1000")

    def state():
        return namespace_of(site), site.host.rules(), site.chassis.vsctl("list", "Port")

    before = state()
    outage = site.central.frozen("sb") if southbound == "hangs" else contextlib.nullcontext()
    with outage, asking(vms) as wait_answered:
        site.reload()
        wait_answered()
        assert manager.stop("restart") == HANDED_OVER
        manager.start(**OPTIONS)
    assert state() == before
    assert not re.search("Traceback|Killed the|replacing it|Cannot take over", first.output)

    wait_served(site.guest("vhost-user"))
    site.assert_reports()
    assert manager.stop() == 0
    assert "Traceback" not in site.agent.output
    assert site.host.rules() == ""
    assert [each for each in site.host.devices() if each.startswith("mp-")] == []
    assert "mp-o" not in site.chassis.vsctl("list-ports", "br-int")


def test_a_worker_that_is_stopped_on_its_own_is_replaced_by_one_that_accepts(running):
    """An open request keeps the old worker alive while its successor starts."""
    slow, other = running.guest("tap"), running.guest("tap")
    wait_served(slow, other)
    old, instance = running.agent.child(WORKER), types.SimpleNamespace(id=slow.port["device_id"])
    with ThreadPoolExecutor(1) as pool, running.nova.holding(instance):
        before = len(running.nova.requests_of(instance))
        answer = pool.submit(slow.fetch)
        wait.until(lambda: len(running.nova.requests_of(instance)) > before, what="the request")
        old.terminate()
        running.agent.child(WORKER, other_than=[old])
        assert answer.result().status == 503
    wait.until(lambda: old not in running.agent.children(), what="the old worker to exit")
    wait_served(slow, other)
