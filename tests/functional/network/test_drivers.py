"""Open vSwitch, the null driver, and running as an ordinary user."""

import json
import os
import shutil
import subprocess

import pytest
import trustme

from tests.lab import install
from tests.support import units, wait
from tests.support.agent import DHCP_WORKER, HELPER
from tests.support.agent import running as is_running
from tests.support.dhcp_clients import DEVICE, offered
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import bridge, qdhcp
from tests.support.ordinary_user import PREFIX, USER, private_installation
from tests.support.privileges import assert_unprivileged

V4 = "10.0.0.0/24"
UNIT = "metadata-proxy-dhcp.service"


def start_switch(node, *arguments):
    """Returns the database's address and an ovs-vsctl. The daemons end with the namespace."""
    install.apt("openvswitch-switch")
    (folder := node.folder / "ovs").mkdir()
    places = {f"OVS_{name}DIR": str(folder) for name in ("RUN", "LOG", "DB", "SYSCONF")}
    database = f"unix:{folder}/db.sock"

    def run(*argv):
        return node.namespace.run(*argv, env=os.environ | places).strip()

    run("ovsdb-tool", "create", folder / "conf.db")
    server = ["ovsdb-server", folder / "conf.db", f"--remote=p{database}", *arguments]
    run(*server, "--detach", "--pidfile")
    run("ovs-vsctl", "--no-wait", "init")
    run("ovs-vswitchd", "--disable-system", "--detach", "--pidfile")
    run("ovs-vsctl", "add-br", "br-int", "--", "set", "Bridge", "br-int", "datapath_type=netdev")
    return database, lambda *words: run("ovs-vsctl", *words)


@pytest.mark.parametrize("veth", [False, pytest.param(True, marks=pytest.mark.long)])
def test_network_is_served_on_open_vswitch(node, veth):
    node.uses_bridges = False
    database, vsctl = start_switch(node)
    options = {
        "interface_driver": "neutron.agent.linux.interface.OVSInterfaceDriver",
        "ovs_use_veth": veth,
        "sections": f"[OVS]\novsdb_connection = {database}",
    }
    node.start(**options)
    network = node.network(V4)
    guest = node.guest(node.port(network, "10.0.0.5"))
    [own] = node.neutron.ports(network, DHCP_OWNER)
    tap = f"tap{own['id'][:11]}"
    [link] = qdhcp(network).show("link", "show", f"ns-{tap[3:]}" if veth else tap)
    assert (link["address"], link["mtu"]) == (own["mac_address"], 1450)
    marks = (f"external_ids:{key}" for key in ("iface-id", "attached-mac"))
    found = vsctl("get", "Interface", tap, *marks).replace('"', "").split()
    assert found == [own["id"], own["mac_address"]]
    vsctl("add-port", "br-int", guest.outer, "tag=1")
    assert guest.ask(DEVICE, guest.mac, seconds=0.3) is None, "it starts on the dead VLAN"
    vsctl("set", "Port", tap, "tag=1", "vlan_mode=access", "trunks=[]")
    assert guest.lease("udhcpc").address == "10.0.0.5"
    guest.use("10.0.0.5/24")
    assert guest.resolve(node.server_address(network), "host-10-0-0-5") == ["10.0.0.5"]
    dnsmasq = node.daemon(network)
    node.agent.stop()
    node.start(**options)
    node.port(network, "10.0.0.6")
    assert (vsctl("get", "Port", tap, "tag"), node.daemon(network)) == ("1", dnsmasq)
    assert offered(guest.ask(DEVICE, guest.mac)) == "10.0.0.5"
    node.neutron.delete_network(network)
    node.wait_gone(network)
    assert vsctl("list-ports", "br-int") == guest.outer
    assert tap not in node.namespace.devices()


@pytest.mark.long
def test_open_vswitch_database_is_reached_over_tls(node):
    node.uses_bridges = False
    authority, pem, ca = trustme.CA(), node.folder / "own.pem", node.folder / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = f"--private-key={pem}", f"--certificate={pem}", f"--ca-cert={ca}"
    _, vsctl = start_switch(node, "--remote=pssl:6640:127.0.0.1", *files)
    options = f"ssl_key_file = {pem}\nssl_cert_file = {pem}\nssl_ca_cert_file = {ca}"
    node.start(
        interface_driver="openvswitch",
        sections=f"[OVS]\novsdb_connection = ssl:127.0.0.1:6640\n{options}",
    )
    node.port(network := node.network(V4), "10.0.0.5")
    [own] = node.neutron.ports(network, DHCP_OWNER)
    assert vsctl("list-ports", "br-int") == f"tap{own['id'][:11]}"


def test_the_null_driver_serves_a_device_that_others_plug(node):
    node.start(interface_driver="null")
    network = node.network(V4)
    port = node.neutron.create_port(network, "10.0.0.5")
    wait.until(lambda: "interface_driver is null" in node.agent.output)
    assert port["id"] not in node.neutron.ready
    [own] = node.neutron.ports(network, DHCP_OWNER)
    peer = f"peer name tap{own['id'][:11]} netns {qdhcp(network).name}"
    node.namespace.ip(f"link add outer up master {bridge(network)} type veth {peer}")
    node.wait_ready(port)
    node.assert_offered(port)


def test_an_ordinary_user_runs_it_through_sudo_and_rootwrap(node):
    install.apt("sudo")
    rootwrap, prefix = private_installation(node)
    for folder in node.folder, node.broker:
        shutil.chown(folder, USER)
    node.start(
        prefix=prefix,
        command=PREFIX / "bin" / "metadata-proxy",
        sections=f"root_helper = sudo {rootwrap}",
        enable_isolated_metadata=True,
    )
    node.wait_synced()
    network = node.network(V4)
    node.assert_offered(node.port(network, "10.0.0.5"))

    def check_helper():
        command = [*prefix, PREFIX / "bin/metadata-proxy-ctl", "check", "--json", "--services=dhcp"]
        report = subprocess.run([*command, f"--config-file={node.config}"], capture_output=True)
        return next(f for f in json.loads(report.stdout)["findings"] if f["part"] == "helper")

    assert check_helper()["level"] == "ok"
    (filters := node.folder / "rootwrap.d").rename(aside := node.folder / "aside")
    assert "metadata-proxy.filters" in check_helper()["message"]
    aside.rename(filters)

    worker = node.agent.child(DHCP_WORKER)
    assert_unprivileged(worker)
    wait.until(lambda: node.metric("memory_bytes", "helper"), what="the helper's usage")
    daemons = node.daemon(network), node.daemon(network, "haproxy")
    assert [each.username() for each in (worker, *daemons)] == [USER, "nobody", USER]
    [helper] = wait.until(lambda: len(found := node.namespace.processes(HELPER)) == 1 and found)
    helper.suspend()
    worker.kill()
    node.assert_offered(node.port(network, "10.0.0.6"))
    assert node.daemons(network) == set(daemons)
    assert not is_running(helper), "a frozen one could wake up and run stale requests"
    wait.until(lambda: len(node.namespace.processes(HELPER)) == 1, what="one helper")
    daemons[0].kill()
    node.daemon(network, other_than=daemons[0])
    node.assert_offered(node.port(network, "10.0.0.7"))
    node.neutron.delete_network(network)
    node.wait_gone(network)
    assert node.agent.stop() == 0
    wait.until(lambda: not node.namespace.processes(), what="the helper to end")


def test_systemd_accepts_the_unit(tmp_path):
    install.apt("systemd")
    (tmp_path / UNIT).write_text(units.text(UNIT))
    command = ["systemd-analyze", "verify", tmp_path / UNIT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    settings = units.settings(UNIT)
    assert settings["KillMode"] == ["process"]
    assert not [key for key in settings if key.startswith(("Protect", "Private", "NoNew"))]
