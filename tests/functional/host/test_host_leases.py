"""Real clients get their leases from the host, and changes reach the next answer."""

from tests.functional.site import owner
from tests.support.compute_host import METADATA_V6, SERVER_V4


def test_a_guest_leases_resolves_and_reads_its_metadata(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5")
    lease = vm.lease("udhcpc", seconds=8)
    assert (lease.address, lease.resolvers) == ("10.0.0.5", [SERVER_V4])
    vm.configure()
    assert vm.resolve(SERVER_V4, "host-10-0-0-5.openstacklocal") == ["10.0.0.5"]
    for server in SERVER_V4, METADATA_V6:
        assert owner(vm.fetch(server=server, timeout=8)) == vm.port["device_id"]
