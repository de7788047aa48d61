"""metadata-proxy-ovn.service, under the stand-in service manager."""

import pytest

from metadata_proxy.privileged import stock_connections
from tests.support import guest, ordinary_user, units, wait
from tests.support.agent import COMMAND
from tests.support.deployment import owner, past_503
from tests.support.ovn_deployment import CHASSIS, SERVICE
from tests.support.service_manager import ServiceManager, run_stop_post
from tests.support.units import OVN_UNIT

HANDED_OVER = 75


@pytest.fixture
def manager(site):
    return site.enter_context(ServiceManager(site, OVN_UNIT, CHASSIS))


def boot(site, *, has_tap):
    port = site.port(site.network("10.0.0.0/24"), "10.0.0.5")
    vm = site.plug(port, None if has_tap else f"vhu{port['id'][:11]}")
    if has_tap:
        site.wait_redirected(vm)
    assert owner(past_503(vm.fetch)) == port["device_id"]
    return vm


def traces(site):
    """Name each kind of change by the agent that is on the node."""
    flows = site.chassis.run("ovs-ofctl", "-O", "OpenFlow14", "dump-flows", "br-int", "table=0")
    found = {
        "rules": "metadata_proxy {" in site.host.rules(),
        "guard": "metadata_proxy_localports" in site.host.rules(),
        "veths": any(name.startswith(("mp-i", "mp-o")) for name in site.host.devices()),
        "drop flows": "cookie=0x6d70726f7879" in flows,
        "hold flows": f"cookie={stock_connections.COOKIE}" in flows,
        "ports": "mp-o" in site.chassis.vsctl("list-ifaces", "br-int"),
    }
    return {name for name, is_there in found.items() if is_there}


def test_the_unit_runs_the_service_beside_the_stock_agent():
    unit = units.settings(OVN_UNIT)
    assert unit["ExecStart"][1:3] == ["--services", SERVICE]
    assert "Conflicts" not in unit


def as_ordinary_user(site):
    arguments = ordinary_user.start_arguments(site)
    # sudo would hide where the test's switch is.
    with (site.folder / "sudoers").open("a") as sudoers:
        sudoers.write("Defaults env_keep += OVS_RUNDIR\n")
    for remote in site.chassis.ovsdb, site.central.southbound:
        site.host.run("chown", ordinary_user.USER, remote.removeprefix("unix:"))
    root_helper = arguments.pop("sections").partition(" = ")[2]
    return arguments | {"services": SERVICE, "agent.root_helper": root_helper}


@pytest.mark.parametrize("user", ["root", pytest.param("ordinary", marks=pytest.mark.long)])
def test_no_request_is_lost_in_a_restart_and_a_stop_leaves_nothing(site, manager, user):
    options = as_ordinary_user(site) if user == "ordinary" else {}
    options["metadata_request_deadline"] = 60
    manager.start(**options)
    vms = [boot(site, has_tap=each) for each in (True, False)]
    before = traces(site)

    def wait_answered():
        count = len(load.outcomes) + 2
        wait.until(lambda: len(load.outcomes) >= count, 90, "more answers")

    with guest.Load(lambda: [owner(vm.fetch(timeout=90)) for vm in vms], 1, 0.03) as load:
        wait_answered()
        assert manager.stop("restart") == HANDED_OVER
        assert (traces(site), bool(manager.store)) == (before, True)
        manager.start(**options)
        wait_answered()
    assert {tuple(each) for each in load.outcomes} == {tuple(vm.port["device_id"] for vm in vms)}
    assert manager.stop() == 0
    assert traces(site) == set()


@pytest.mark.parametrize("by", ["unit", pytest.param("package", marks=pytest.mark.long)])
def test_the_node_is_cleaned_up_after_an_agent_that_could_not(site, manager, by):
    network, vsctl = site.network("10.0.0.0/24"), site.chassis.vsctl
    stock, localport = f"tap{network[:10]}0", site.northbound.localports[network]["id"]
    site.host.ip(f"link add {stock} up type veth peer name stock-inside")
    vsctl("add-port", "br-int", stock)
    vsctl("set", "Interface", stock, f"external_ids:iface-id={localport}")
    manager.start()
    port = site.port(network, "10.0.0.5")
    vms = [site.plug(port, f"vhu{port['id'][:11]}")]
    vms += [boot(site, has_tap=each) for each in (True, False)]
    wait.until(lambda: stock not in vsctl("list-ifaces", "br-int"), what="the localport to move")
    hold = f"cookie={stock_connections.COOKIE},priority=1,tcp,tp_dst=1,actions=drop"
    site.chassis.run("ovs-ofctl", "-O", "OpenFlow14", "add-flow", "br-int", hold)
    assert len(everything := traces(site)) == 6

    site.agent.close()
    for result, status, job in ("signal", "KILL", ""), ("success", HANDED_OVER, "restart"):
        run_stop_post(site.host, site.folder, result, status, job, OVN_UNIT, CHASSIS)
        assert traces(site) == everything
    if by == "unit":
        run_stop_post(site.host, site.folder, "timeout", "KILL", "stop", OVN_UNIT, CHASSIS)
    else:
        # It must not visit the namespaces of other tests.
        private = (
            "unshare",
            "--mount",
            "sh",
            "-ec",
            'mount -t tmpfs none /run/netns; exec "$@"',
            "-",
        )
        site.chassis.run(*private, COMMAND.with_name("metadata-proxy-cleanup"), "all")
    assert traces(site) == set()
    assert {*vsctl("list-ports", "br-int").split()} == {stock, *(vm.outer for vm in vms)}
    assert vsctl("get", "Interface", stock, "external_ids:iface-id").strip('"') == localport
