"""Each deployer's way to start the stock agent starts ours, and its probe passes."""

import re
import shutil

from tests.interop.ovn import asking
from tests.lab import config
from tests.lab.ovn_node import OVSDB_PORT, STOCK


def start(node, arguments=None, **variables):
    node.host.relay(node.lab.port("nova"))
    node.start_ours(arguments, **variables)
    node.wait_ready()


def stock_named_pids(node):
    return node.sandbox.call("pgrep", "-f", STOCK).split()


def test_kolla_finds_the_stock_name_on_a_connection_to_open_vswitch(node):
    start(node)
    connections = node.sandbox.call("ss", "-Hntp", f"dport = :{OVSDB_PORT}")
    assert {*re.findall(r"pid=(\d+),", connections)} & {*stock_named_pids(node)}


def test_helm_gets_an_answer_on_the_socket(node):
    node.configure({"ovs.ovsdb_connection": "unix:/run/openvswitch/db.sock", "metadata_workers": 2})
    southbound = {"ovn.ovn_sb_connection": f"unix:{node.lab.southbound}"}
    northbound = {"ovn.ovn_nb_connection": f"unix:{node.lab.northbound}"}
    ovn_ini = config.write_ini(node.folder / "ovn.ini", southbound | northbound)
    (folder := node.folder / "neutron.conf.d").mkdir()
    start(node, [*node.arguments, "--config-file", ovn_ini, "--config-dir", folder])
    assert asking.helms_probe(node) == 404


def test_edpm_passes_no_arguments_and_finds_the_stock_name(node):
    # oslo.config searches ~/.neutron as it does /etc/neutron.
    (folder := node.folder / ".neutron/neutron.conf.d").mkdir(parents=True)
    for file in node.files:
        shutil.copy(file, folder / f"{file.stem}.conf")
    start(node, [], HOME=str(node.folder))
    assert stock_named_pids(node)
