"""Host mode on Debian's own kernel: Open vSwitch's kernel datapath, and taps that come and go."""

import pytest

from tests.vm.host import GUEST, tap_of

pytestmark = pytest.mark.timeout(1200)

UNIT = "metadata-proxy-dhcp"
NEIGHBOUR, ROUNDS = "10.46.0.200", 9


@pytest.fixture
def neighbour(compute_host):
    """Another port of the switch, with a DHCP server. Returns a function that reads its log."""
    compute_host.run(
        "ip netns add neighbour; ip link add outer up type veth peer name eth0 netns neighbour; "
        f"ip -n neighbour address add {NEIGHBOUR}/24 dev eth0; ip -n neighbour link set eth0 up; "
        "ovs-vsctl add-port br-int outer; : >/run/neighbour.log; "
        "systemd-run --unit neighbour --collect --service-type forking ip netns exec neighbour "
        "dnsmasq --user=root --port=0 --leasefile-ro --log-facility=/run/neighbour.log "
        "--no-ping --dhcp-range=10.46.0.201,10.46.0.201"
    )
    yield lambda: compute_host.run("cat /run/neighbour.log")
    compute_host.run(
        "systemctl stop neighbour; ovs-vsctl del-port outer; ip link delete outer; "
        "ip netns delete neighbour"
    )


def test_the_kernel_datapath_gets_all_but_the_guests_requests(compute_host, cloud, neighbour):
    host = compute_host
    guest = cloud.port(cloud.network("10.46.0.0/24", "fd00:46::/64"), "switched", host=host.name)
    cloud.boot([guest])
    host.follow("On a compute host")
    with host.client(guest):
        host.until(lambda: guest.mac in host.run("nft list ruleset"), "the tap's rules")
        host.plug(tap_of(guest), guest)
        assert tap_of(guest) in host.run("ovs-dpctl show system@ovs-system")
        assert host.lease() == guest.ip
        assert host.instance_of_client() == guest.instance_id
        assert host.instance_of_client("[fe80::a9fe:a9fe%eth0]") == guest.instance_id
        names = host.run(
            "ip netns exec guest busybox nslookup -type=a switched.lab.test 169.254.169.254"
        )
        assert guest.ip in names
        host.run(f"ip netns exec guest busybox ping -c 1 -W 60 {NEIGHBOUR}")
        assert guest.mac not in neighbour()
        assert "cookie=0x6d70726f" not in host.run("ovs-ofctl dump-flows br-int")
        assert host.errors(UNIT) == []

        host.run(f"systemctl stop {UNIT}")
        host.wait_for_no_leftovers()
        assert host.run(f"{GUEST} lease", timeout=300) == "10.46.0.201"


def test_taps_come_and_go_while_a_guest_keeps_asking(compute_host, cloud):
    """Linux 6.1 deletes a tap's chain along with the tap, whereas later kernels keep it."""
    host, network = compute_host, cloud.network("10.47.0.0/24")
    assert host.run("uname -r").startswith("6.1.")
    steady, *others = (cloud.port(network, f"churn-{n}", host=host.name) for n in range(9))
    cloud.boot([steady, *others])
    taps = [tap_of(each) for each in others]
    add = f"for tap in {' '.join(taps)}; do ip tuntap add $tap mode tap; ip link set $tap up; done"
    delete = f"for tap in {' '.join(taps)}; do ip link delete $tap; done"

    def with_rules():
        rules = host.run("nft list ruleset")
        return [each for each in others if each.mac in rules]

    host.follow("On a compute host")
    host.run("dmesg --clear")
    with host.client(steady):
        assert host.lease() == steady.ip
        with host.client_asks(steady):
            for number in range(ROUNDS):
                host.run(add)
                # In the other rounds, the taps go while the agent is writing their rules.
                if number % 3 == 0:
                    host.until(lambda: with_rules() == others, "the taps' rules")
                host.run(delete)
            host.until(lambda: with_rules() == [], "the rules to go")
    for guest in others:
        with host.client(guest):
            assert (host.lease(), host.instance_of_client()) == (guest.ip, guest.instance_id)
    host.until(lambda: host.succeeds("metadata-proxy-ctl status"), "status to pass")
    assert host.errors(UNIT) == []
    assert host.show(UNIT, "NRestarts") == "0"
    assert host.run("dmesg | grep -E 'BUG|Oops|Call Trace|unregister_netdevice' || true") == ""
