"""Guests keep their leases in a swap, a roll back, a migration between mixed hosts, a restart."""

import shutil

import pytest

from tests.functional.calico import stock_dnsmasq
from tests.lab import install
from tests.support import guest, manual, ordinary_user, units, wait
from tests.support.agent import COMMAND
from tests.support.calico_deployment import ack, set_up, wait_offered
from tests.support.felix import RoutedHost
from tests.support.running_client import CLIENTS, RunningClient
from tests.support.service_manager import ServiceManager
from tests.support.units import CALICO_UNIT

OPTIONS = {"dhcp_renewal_time": 3}
HANDED_OVER = 75


@pytest.fixture(scope="module", autouse=True)
def _dnsmasq():
    install.apt(*stock_dnsmasq.PACKAGES)


@pytest.fixture
def subnet(site):
    return site.neutron.add_subnet(site.network(), "10.0.0.0/24")


def assert_renews(vm, leases):
    leases.wait_for_renewals()
    assert leases.resolvers("eth0") == ["10.0.0.1"]
    address = vm.port["fixed_ips"][0]["ip_address"]
    assert vm.resolve("10.0.0.1", f"host-{address.replace('.', '-')}") == [address]


def test_the_lease_equals_that_of_dnsmasq_with_the_stock_flags(site, subnet):
    vm = site.host.plug(site.port(subnet["network_id"], "10.0.0.5"))
    with stock_dnsmasq.serving(site.host, subnet, [vm]):
        stock = ack(vm)
    site.start(**OPTIONS)
    wait_offered(vm, "10.0.0.5")
    ours, compared = ack(vm), ("address", 1, 3, 6, 12, 15, 28, 51, 54, 58)
    assert {key: ours.get(key) for key in compared} == {key: stock[key] for key in compared}


@pytest.mark.parametrize(
    "client", [CLIENTS[0], *(pytest.param(each, marks=pytest.mark.long) for each in CLIENTS[1:])]
)
def test_a_running_client_notices_neither_the_swap_nor_the_roll_back(site, subnet, client):
    vm = site.host.plug(site.port(subnet["network_id"], "10.0.0.5"))
    with stock_dnsmasq.serving(site.host, subnet, [vm]):
        leases = site.enter_context(RunningClient(vm, client, "eth0"))
        assert_renews(vm, leases)
        # The test's leases are too short to bridge the agent's start.
        site.start(**OPTIONS)
        site.host.wait_captured(vm)
    for _ in range(2):
        assert_renews(vm, leases)
    with stock_dnsmasq.serving(site.host, subnet, [vm]) as log:
        assert site.agent.stop() == 0
        wait.until(lambda: leases.wait_for_renewals() or "DHCPACK" in log.read_text())
        assert_renews(vm, leases)
    assert "metadata_proxy" not in site.host.rules()


def test_a_guest_migrates_from_a_stock_host_and_back(site, subnet):
    stock, port = site.enter_context(RoutedHost()), site.port(subnet["network_id"], "10.0.0.5")
    site.start(**OPTIONS)
    site.wait_synced()
    vm = stock.plug(port)

    def move(source, target):
        """The tap keeps its MAC, as under libvirt, and the guest its ARP cache."""
        source.ip(f"link set {vm.outer} netns {target.name}")
        target.ip(f"link set {vm.outer} up")
        target.route(port, vm.outer)

    with stock_dnsmasq.serving(stock, subnet, [vm]), RunningClient(vm, "udhcpc", "eth0") as leases:
        assert_renews(vm, leases)
        move(stock, site.host)
        site.host.wait_captured(vm)
        assert_renews(vm, leases)
        move(site.host, stock)
        wait_offered(vm, "10.0.0.5")
        assert_renews(vm, leases)


def test_a_link_with_the_stock_name_runs_on_the_stock_config(site, subnet):
    (link := site.folder / "calico-dhcp-agent").symlink_to(COMMAND)
    stock = {
        "core_plugin": "calico",
        "transport_url": "rabbit://openstack:secret@127.0.0.1:1/",
        "database.connection": "sqlite://",
        "calico.etcd_scheme": "http",
        "calico.etcd_compaction_period_mins": 60,
    }
    site.start(None, command=link, dhcp_mode=None, **stock)
    assert ack(site.boot(subnet["network_id"], "10.0.0.5"))["address"] == "10.0.0.5"
    site.wait_synced()
    assert " WARNING " not in site.agent.output


def test_the_unit_selects_the_mode_and_replaces_the_stock_unit(site, subnet):
    assert units.settings(CALICO_UNIT)["Conflicts"] == ["calico-dhcp-agent.service"]
    site.configure(dhcp_mode=None)
    site.agent = units.start(site, CALICO_UNIT, prefix=site.host.prefix)
    assert ack(site.boot(subnet["network_id"], "10.0.0.5"))["address"] == "10.0.0.5"


def test_the_pages_commands_swap_only_if_the_check_passes(site, subnet):
    """systemctl only prints its arguments here."""
    site.configure(dhcp_mode=None)
    shutil.copy(site.config, site.folder / "neutron.conf")
    shell = manual.Shell(
        site.folder, names={"systemctl": "echo systemctl"}, prefix=site.host.prefix
    )
    assert "--now metadata-proxy-calico" in shell.follow("Start Calico mode")
    assert "enable --now calico-dhcp-agent" in shell.follow("Return to Calico's agent")
    with site.cut_off():
        assert "systemctl" not in shell.follow("Start Calico mode", fails=True)


@pytest.mark.parametrize("user", ["root", pytest.param("ordinary", marks=pytest.mark.long)])
def test_no_request_is_lost_in_a_reload_or_a_restart(site, subnet, user):
    manager, options = site.enter_context(ServiceManager(site, CALICO_UNIT)), {}
    if user == "ordinary":
        options = ordinary_user.start_arguments(site)
        options["agent.root_helper"] = options.pop("sections").partition(" = ")[2]
    manager.start(**options)
    vm = set_up(site.boot(subnet["network_id"], "10.0.0.5"))

    def wait_answered():
        count = len(load.outcomes) + 2
        wait.until(lambda: len(load.outcomes) >= count, 90, "more answers")

    with guest.Load(lambda: vm.wire.offered(vm.mac, 90, resend=90), 1, 0.03) as load:
        wait_answered()
        manager.reload()
        wait_answered()
        assert manager.stop("restart") == HANDED_OVER
        manager.start(**options)
        wait_answered()
    assert {*load.outcomes} == {"10.0.0.5"}
    assert vm.resolve("10.0.0.1", "host-10-0-0-5") == ["10.0.0.5"]
    assert manager.stop() == 0
    assert "metadata_proxy" not in site.host.rules()
