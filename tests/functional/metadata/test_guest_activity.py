"""The metadata service counts each guest's requests, and no deployer's probe."""

import contextlib
import threading

from tests.support import ctl, guest, metrics, wait
from tests.support.deployment import new_id

OPTIONS = {"metadata_workers": 2, "metadata_request_deadline": 120}
PROBE = "pod-health-probe-check-ignore-errors"
NEUTRON_ID_HEADERS = ("x-neutron-router-id", "x-neutron-network-id")


def counts(site):
    found = metrics.parse(site.health("/metrics?checks=false")[1])
    names = [("not_found_total", "agent"), ("not_found_total", "nova"), ("requests_total", "404")]
    return [found[name] for name in (*names, "request_seconds_count")]


def growth(site, before):
    return [now - then for now, then in zip(counts(site), before, strict=True)]


def guests(site, *argv):
    return ctl.data("guests", *argv, "--config-file", site.config)["guests"]


def test_requests_to_all_workers_add_up_and_the_busiest_guest_sorts_first(shared, background):
    quiet, noisy = shared.boot(), shared.boot()
    quiet.assert_served()
    list(background.map(lambda _: noisy.assert_served(), range(30)))
    assert noisy.fetch("/missing").status == 404
    found = {each["instance_id"]: each for each in guests(shared, "--sort", "load")}
    loads = [each["load"] for each in found.values()]
    assert loads == sorted(loads, reverse=True)
    assert [found[vm.instance.id]["metadata"]["requests"] for vm in (quiet, noisy)] == [1, 31]
    last = found[noisy.instance.id]
    assert (last["state"], last["metadata"]["last_result"]) == ("seen", 404)


def test_a_404_is_counted_for_who_gave_it(shared):
    vm, before = shared.boot(), counts(shared)
    assert vm.fetch("/missing").status == 404
    assert growth(shared, before) == [0, 1, 1, 1]
    assert guest.fetch(shared.socket, "10.0.0.99", network=vm.network).status == 404
    assert growth(shared, before) == [1, 1, 2, 2]


def test_a_deployers_probe_is_answered_but_not_counted(shared):
    before = counts(shared)
    assert guest.fetch(shared.socket, "169.254.169.254", "/", router=PROBE).status == 404
    assert growth(shared, before) == [0, 0, 0, 0]


def test_a_guest_that_sends_the_probes_headers_is_counted(shared):
    before = counts(shared)
    for name in NEUTRON_ID_HEADERS:
        for via in "network", "router":
            headers = [(name, PROBE)]
            guest.fetch(shared.socket, "169.254.169.254", "/", headers=headers, **{via: new_id()})
    assert growth(shared, before)[-1] == 4


def test_refusals_by_a_limit_count_for_the_guest_at_that_address(shared, background):
    vm = shared.boot()

    def has_drops():
        # A worker can name the guest only after it has served that guest.
        list(background.map(lambda _: vm.assert_served(), range(8)))
        with contextlib.ExitStack() as stack:
            for _ in range(300):  # More than two workers allow a guest.
                connection = stack.enter_context(guest.connect(shared.socket))
                connection.sendall(vm.request(method="POST", headers=[("Content-Length", 1)]))
            listed = guests(shared, "--sort", "drops")
        [own] = [each for each in listed if each["port_id"] == vm.port["id"]]
        return own["metadata"]["dropped"] and own

    found = wait.until(has_drops, 60, "the guest's refusals")
    assert found["metadata"]["last_result"] == 200
    counted = metrics.parse(shared.health("/metrics?checks=false")[1])[
        "drops_total", "metadata_connections"
    ]
    assert counted >= found["metadata"]["dropped"]


def test_requests_past_a_guests_share_of_the_queue_are_drops(shared):
    vm, release = shared.boot(), threading.Event()
    shared.nova.faults[vm.instance.id] = lambda _: release.wait(60) and None
    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        for _ in range(160):  # More than two workers run and queue for a guest.
            stack.enter_context(guest.connect(shared.socket)).sendall(vm.request())
        wait.until(
            lambda: metrics.parse(shared.health("/metrics?checks=false")[1])[
                "drops_total", "metadata_queue"
            ],
            what="a refusal",
        )
