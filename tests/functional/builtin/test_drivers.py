"""Open vSwitch, running as an ordinary user, and what the worker and its helper may do."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from tests.functional.builtin.life_cycle import (
    BUILTIN,
    V4,
    WITH_METADATA,
    leaving_nothing,
    reload_and_wait,
    tap_of,
    wait_offered,
    wait_saved,
)
from tests.functional.compute.test_handover import patched
from tests.functional.network.test_drivers import start_switch
from tests.functional.network.test_metadata import boot, fetch
from tests.support import ordinary_user, wait
from tests.support.agent import DHCP_WORKER
from tests.support.dhcp_clients import DEVICE, Namespace, offered
from tests.support.network_node import qdhcp
from tests.support.privileges import assert_unprivileged, kernel_status

CAP_DAC_OVERRIDE = 1
# The worker makes these calls to its own helper when it starts, and writes down how each ended.
CALLS = """\
import dataclasses, json, pathlib
from metadata_proxy.agents.network.builtin import driver
from metadata_proxy.privileged import daemons, dhcp_sockets, interface_config as devices
start = driver.BuiltinDriver.start
def trying(self, *arguments):
    own = dataclasses.asdict(self._settings.driver)
    other = own | {"vsctl": ["--timeout=1"]}
    config = dict(namespace=OURS, device="ns-test", port_id=OURS[6:], mac="fa:16:3e:00:00:01",
                  mtu=1450, addresses=[], gateways=None, siblings=[])
    calls = {
        "own driver": lambda: devices.faults(own, [], False),
        "other driver": lambda: devices.faults(other, [], False),
        "daemons": lambda: daemons.search("dnsmasq", OURS),
        "new limits": lambda: dhcp_sockets.restrict(other),
        "other namespace": lambda: devices.remove_namespace(own, THEIRS),
        "sockets elsewhere": lambda: dhcp_sockets.open_sockets(THEIRS, "lo", [], OURS),
        "bad MAC": lambda: devices.configure(own, config | {"mac": "1 up"}),
        "two lines": lambda: devices.drop_address(OURS, "lo", "fe80::1%a\\nlink show"),
    }
    ends = {}
    for name, call in calls.items():
        try:
            ends[name] = repr(call())
        except Exception as error:
            ends[name] = str(error)
    pathlib.Path(__file__).with_name("ends").write_text(json.dumps(ends))
    start(self, *arguments)
driver.BuiltinDriver.start = trying
"""


@pytest.mark.parametrize("veth", [False, pytest.param(True, marks=pytest.mark.long)])
def test_network_is_served_on_open_vswitch(node, veth):
    def is_offered():
        # An L2 agent would do this.
        vsctl("--if-exists", "set", "Port", tap, "tag=1", "vlan_mode=access", "trunks=[]")
        return offered(guest.ask(DEVICE, guest.mac, seconds=0.5)) == "10.0.0.5"

    def assert_served():
        wait.until(is_offered, what="an offer")
        assert guest.lease("udhcpc").address == "10.0.0.5"
        assert guest.resolve(node.server_address(network), "host-10-0-0-5") == ["10.0.0.5"]
        assert fetch(guest) == instance.id

    node.uses_bridges = False
    database, vsctl = start_switch(node)
    on_switch = {"interface_driver": "openvswitch", "ovs_use_veth": veth}
    sections = f"[OVS]\novsdb_connection = {database}"
    node.start(**BUILTIN, **WITH_METADATA, **on_switch, sections=sections)
    network, instance = node.network(V4), node.nova.add_instance("vm")
    owner = {"device_id": instance.id, "project_id": instance.project_id}
    guest, tap = node.guest(node.port(network, "10.0.0.5", **owner)), tap_of(node, network)
    vsctl("add-port", "br-int", guest.outer, "tag=1")
    guest.use("10.0.0.5/24")
    guest.ip(f"route add default via {node.server_address(network)}")
    assert_served()
    reload_and_wait(node)
    node.port(network, "10.0.0.6")
    assert vsctl("get", "Port", tap, "tag") == "1", "the port was not plugged again"
    vsctl("del-port", tap)
    assert_served()
    with leaving_nothing(node, network):
        node.neutron.delete_network(network)
    assert vsctl("list-ports", "br-int") == guest.outer


@pytest.mark.long
def test_an_ordinary_user_runs_it_through_sudo_and_rootwrap(node):
    node.start(**BUILTIN, **WITH_METADATA, **ordinary_user.start_arguments(node))
    node.wait_synced()
    guest, instance = boot(node, network := node.network(V4), "10.0.0.5")
    assert fetch(guest) == instance
    worker = node.agent.child(DHCP_WORKER)
    assert worker.username() == ordinary_user.USER
    assert_unprivileged(worker)
    wait_saved(node, port := node.port(network, "10.0.0.6"))
    node.namespace.ip(f"link delete {tap_of(node, network)}")
    wait_offered(node, port)
    with leaving_nothing(node, network):
        node.neutron.delete_network(network)
    assert node.agent.stop() == 0
    wait.until(lambda: not node.namespace.processes(), what="the helper to end")


def test_under_root_the_worker_has_one_capability_and_a_restricted_helper(node):
    ours, theirs = qdhcp(node.network()).__enter__(), node.enter_context(Namespace())
    names = f"OURS, THEIRS = {ours.name!r}, {theirs.name!r}\n"
    node.start(**BUILTIN, prefix=patched(node, names + CALLS))
    node.wait_synced()
    worker = node.agent.child(DHCP_WORKER)
    for thread in worker.threads():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            status = kernel_status(SimpleNamespace(pid=thread.id))
            sets = [
                int(status[f"Cap{name}"][0], 16) for name in ("Prm", "Eff", "Inh", "Amb", "Bnd")
            ]
            assert sets == [1 << CAP_DAC_OVERRIDE] * 2 + [0] * 3
            assert status["NoNewPrivs"] == ["1"]

    ends = json.loads((node.folder / "patch" / "ends").read_text())
    expected = {
        "own driver": ("()", "[]"),
        "other driver": ("another interface driver",),
        "daemons": ("not exported",),
        "new limits": ("not exported",),
        "other namespace": ("is not a DHCP namespace",),
        "sockets elsewhere": ("is not a DHCP namespace",),
        "bad MAC": ("is malformed",),
        "two lines": ("control character",),
    }
    assert {name: end for name, end in ends.items() if not end.endswith(expected[name])} == {}
    assert ends.keys() == expected.keys()
    assert theirs.path.exists()
