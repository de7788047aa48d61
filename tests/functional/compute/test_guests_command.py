"""In host mode, `guests` lists each tap, and metadata requests count for their tap's guest."""

import contextlib

from tests.support import guest, wait
from tests.support.compute_host import SERVER_V4
from tests.support.deployment import new_id


def test_taps_are_listed_with_their_requests_and_refusals(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5").configure()
    running.host.plug(vm.port | {"id": (unknown := new_id())})
    wait.until(lambda: vm.fetch().status == 200, what="metadata")
    with contextlib.ExitStack() as stack:
        for _ in range(140):
            stack.enter_context(vm.connect(SERVER_V4, 80))
        wait.until(lambda: running.metric("drops_total", "metadata_connections") >= 12)
    wait.until(lambda: running.metric("host_unmatched_taps") == 1, what="the other tap")
    first, second = running.ctl("guests", "--sort", "drops")["guests"]
    assert (first["port_id"], first["metadata"]["dropped"] >= 12) == (vm.port["id"], True)
    assert (second["tap"], second["state"]) == (f"tap{unknown[:11]}", "unmatched")
    wait.until(lambda: running.metric("networks", "served") == 1, what="the network's count")


def test_a_guest_cannot_pass_for_a_deployers_probe(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5").configure()
    wait.until(lambda: vm.fetch().status == 200, what="metadata")
    before = running.metric("requests_total", "200")
    with vm.connect(SERVER_V4, 80) as connection:
        probe = guest.request("169.254.169.254", router="pod-health-probe-check-ignore-errors")
        connection.sendall(probe)
        assert guest.read(connection).status == 200
    assert running.metric("requests_total", "200") == before + 1
