"""`metadata-proxy-ctl` under real OVN, on a healthy node and with planted faults."""

import shutil
import socket
import subprocess
import sys
import uuid

import pytest
import trustme

from metadata_proxy.demo import transport
from tests.lab import install
from tests.support import ctl, manual, tickets, wait
from tests.support.deployment import ini, owner, past_503
from tests.support.dhcp_clients import Namespace
from tests.support.host_deployment import HostDeployment
from tests.support.ovn_deployment import CHASSIS, SERVICE, wait_served

SOUTHBOUND = "ovn.ovn_sb_connection"
OPEN_PORT, RBAC_PORT, PLAIN_PORT = 16642, 16643, 16644


def run(site, *argv):
    """Return the JSON of a command that is not told the service."""
    return ctl.data(*argv, "--config-file", site.config, prefix=site.host.prefix)


@pytest.fixture
def check(running, tmp_path):
    """Check the running node with other options, in a file that the agent does not read."""

    def check(*argv, services=SERVICE, prefix=(), **options):
        (more := tmp_path / "more.conf").write_text(ini(options))
        files = argv or ("--config-file", running.config)
        argv = [*files, "--config-file", more, "--config-dir=/dev/null", "--services", services]
        inside = [*running.host.prefix, "env", *running.chassis.variables, *prefix]
        return ctl.data("check", *argv, prefix=inside)["findings"]

    return check


def assert_found(findings, part, level, *words):
    messages = [f["message"] for f in findings if (f["part"], f["level"]) == (part, level)]
    assert any(all(word in each for word in words) for each in messages), findings


def faults(findings):
    """Other tests may run a stock agent on this machine, so that part is left out."""
    return [f for f in findings if f["level"] in ("warning", "error") and f["part"] != "stock"]


def boot(site):
    vm = site.boot(site.network("10.0.0.0/24"), "10.0.0.5")
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    return vm


def explain(site, what):
    return tickets.explain(site, what, "--services", SERVICE)


def wait_broken(site, what, step, *words):
    """A planted fault reaches the agent only by way of northd."""

    def is_named():
        found = explain(site, what)
        print(found["steps"][-1])
        if found["ok"]:
            return False
        name, text = tickets.broken(found)
        assert "resync" not in text
        return name == step and all(word in text for word in words)

    wait.until(is_named, what=f"the step {step} to say {words}", interval=0.1)


def test_check_passes_on_a_healthy_node(check):
    found = check()
    assert faults(found) == []
    passed = {each["part"] for each in found if each["level"] == "ok"}
    assert passed >= {"ovsdb", "southbound", "chassis", "nft", "programs", "nova", "secret"}
    assert not {"broker", "neutron", "host", "ovn"} & {each["part"] for each in found}


def test_check_reports_each_unreachable_peer_in_one_run(running, check):
    found = check(
        metadata_proxy_shared_secret="wrong",
        **{"ovs.ovsdb_connection": f"unix:{running.folder}/none", SOUTHBOUND: "tcp:127.0.0.1:1"},
    )
    assert_found(found, "ovsdb", "error", "No such file", "ovsdb_connection")
    assert_found(found, "southbound", "error", "tcp:127.0.0.1:1: Connection refused")
    assert_found(found, "secret", "error", "Nova refuses our shared secret")


def test_an_invalid_address_is_not_replaced_by_the_default(check):
    found = check(**{SOUTHBOUND: "192.0.2.1"})
    assert [each["part"] for each in faults(found)] == ["config"]
    assert_found(found, "config", "note", "not checked", "southbound")


def test_check_judges_each_southbound_server(running, check):
    central, folder = running.central, running.central.folder
    # A member that has never reached its cluster, a relay without its source, and another cloud.
    peers = f"unix:{folder}/member.raft", f"unix:{folder}/none.raft"
    central.run("ovsdb-tool", "join-cluster", folder / "member.db", "OVN_Southbound", *peers)
    central.database("member", "")
    served = f"--remote=punix:{folder}/relay.sock", f"--unixctl={folder}/relay.ctl"
    central.start("relay", "ovsdb-server", f"relay:OVN_Southbound:unix:{folder}/none", *served)
    central.database("other", "ovn/ovn-sb")
    names = "sb", "member", "relay", "other", "nb"
    found = check(**{SOUTHBOUND: ",".join(f"unix:{folder}/{name}.sock" for name in names)})
    assert_found(found, "southbound", "ok", "/sb.sock")
    assert_found(found, "southbound", "warning", "member.sock: it is cut off from its cluster")
    assert_found(found, "southbound", "warning", "relay.sock: it is cut off from the database")
    assert_found(found, "southbound", "warning", "nb.sock: it has no database OVN_Southbound")
    assert_found(found, "southbound", "warning", f"ovn-controller uses {central.southbound}")
    assert_found(found, "chassis", "error", f"other.sock has no chassis {CHASSIS}")


@pytest.fixture(scope="module")
def tls(running):
    """Another southbound server on the node's loopback. Returns the options for a client's CN."""
    chassis, authority, stranger = running.chassis, trustme.CA(), trustme.CA()

    def issue(name, signer=authority):
        path = chassis.folder / f"{uuid.uuid4()}.pem"
        issued = signer.issue_cert("unrelated.test", common_name=name)
        issued.private_key_and_cert_chain_pem.write_to_path(path)
        return path

    authority.cert_pem.write_to_path(ca := chassis.folder / "ca.pem")
    stranger.cert_pem.write_to_path(other_ca := chassis.folder / "other-ca.pem")
    # This copy has the chassis's row, and the roles that northd has made.
    copy = "ovsdb-client", "backup", running.central.southbound
    with open(chassis.folder / "tls.db", "wb") as file:
        subprocess.run([*chassis.namespace.prefix, *copy], stdout=file, check=True)
    own, remotes = issue("server"), "--remote=db:OVN_Southbound,SB_Global,connections"
    chassis.database("tls", "", f"-p{own}", f"-c{own}", f"-C{ca}", remotes)
    targets = f"ptcp:{PLAIN_PORT}:127.0.0.1", f"pssl:{OPEN_PORT}:127.0.0.1"
    targets += "role=ovn-controller", f"pssl:{RBAC_PORT}:127.0.0.1"
    chassis.run("ovn-sbctl", f"--db=unix:{chassis.folder}/tls.sock", "set-connection", *targets)
    wait.until(lambda: chassis.run("ss", "-ltn").count("127.0.0.1:1664") == 3, what="the ports")

    def options(*remotes, name=CHASSIS, is_trusted=True, trusts=True):
        path = issue(name, authority if is_trusted else stranger)
        return {
            SOUTHBOUND: ",".join(f"{kind}:127.0.0.1:{port}" for kind, port in remotes),
            "ovn.ovn_sb_private_key": path,
            "ovn.ovn_sb_certificate": path,
            "ovn.ovn_sb_ca_cert": ca if trusts else other_ca,
        }

    return options


@pytest.mark.long
def test_check_names_each_tls_fault(check, tls):
    found = check(**tls(("ssl", RBAC_PORT), ("tcp", RBAC_PORT), ("ssl", PLAIN_PORT)))
    assert_found(found, "southbound", "ok", f"ssl:127.0.0.1:{RBAC_PORT}")
    assert_found(found, "southbound", "warning", f"tcp:127.0.0.1:{RBAC_PORT}", "may expect ssl:")
    assert_found(found, "southbound", "warning", f"ssl:127.0.0.1:{PLAIN_PORT}", "may expect tcp:")
    assert len(faults(found)) == 2
    found = check(**tls(("ssl", OPEN_PORT), trusts=False))
    assert_found(found, "southbound", "error", "fails the check against ovn_sb_ca_cert")
    found = check(**tls(("ssl", OPEN_PORT), is_trusted=False))
    assert_found(found, "southbound", "error", "refuse", "ovn_sb_certificate")


def test_a_certificate_for_another_name_matters_only_under_rbac(running, check, tls):
    def sbctl(*argv):
        return running.chassis.run(
            "ovn-sbctl", f"--db=unix:{running.chassis.folder}/tls.sock", *argv
        )

    sbctl("clear", "Chassis_Private", CHASSIS, "external_ids")
    found = check(**tls(("ssl", OPEN_PORT), ("ssl", RBAC_PORT), name="node-9"))
    assert_found(found, "chassis", "note", "'node-9'", "RBAC is off")
    [fault] = faults(found)
    assert_found([fault], "chassis", "warning", f"{RBAC_PORT} refuses heartbeats", "'node-9'")
    # The write that the open port would have accepted was only tried.
    assert sbctl("get", "Chassis_Private", CHASSIS, "external_ids").strip() == "{}"


def test_check_reports_a_switch_that_is_not_set_up_for_ovn(running, check):
    running.chassis.database("bare", "openvswitch/vswitch")
    database = f"unix:{running.chassis.folder}/bare.sock"
    running.chassis.vsctl(f"--db={database}", "--no-wait", "init")
    found = check(**{"ovs.ovsdb_connection": database})
    assert_found(found, "ovsdb", "error", "no external_ids:system-id")
    assert_found(found, "ovsdb", "error", "the bridge br-int does not exist")
    assert_found(found, "ovsdb", "warning", "no external_ids:ovn-remote")


def test_check_reports_other_agents_and_a_kernel_that_refuses_rules(running, check, tmp_path):
    (script := tmp_path / "neutron-ovn-metadata-agent").write_text("print(flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], **pipes) as stock:
        stock.stdout.readline()
        # With another state_path, the running agent is a stranger that has claimed the taps.
        found = check(
            state_path=tmp_path,
            prefix=["setpriv", "--bounding-set=-net_admin", "--inh-caps=-net_admin"],
        )
        stock.kill()
    assert_found(found, "stock", "warning", str(stock.pid), "stop it once metadata-proxy has")
    assert_found(found, "host-mode", "error", "has the device mp-stack")
    assert_found(found, "nft", "error", "Operation not permitted")


@pytest.mark.long
def test_check_reports_host_mode_on_the_same_node():
    with HostDeployment() as site:
        absent = f"unix:{site.folder}/none"
        site.start(
            sections=f"[ovs]\novsdb_connection = {absent}\n[ovn]\novn_sb_connection = {absent}"
        )
        site.wait_synced()
        argv = "--config-file", site.config, "--services", SERVICE
        level, message = ctl.findings(*argv, prefix=site.host.prefix)["host-mode"]
    assert (level, "the DHCP service runs in host mode" in message) == ("error", True)


def test_a_socket_that_the_agents_user_may_not_open_is_an_error(check, tmp_path):
    with socket.create_server(str(path := tmp_path / "db"), family=socket.AF_UNIX):
        shutil.chown(path, 1, 1)
        # This user owns state_path, but has none of root's capabilities.
        found = check(
            prefix=["unshare", "--user", "--map-user=1000"],
            **{"ovs.ovsdb_connection": f"unix:{path}", "agent.root_helper": "false"},
        )
    assert_found(found, "ovsdb", "error", "Permission denied", "must run as root")
    assert_found(found, "helper", "error", "root_helper")


def test_check_for_another_service_finds_ovn_in_the_switch(running, check, tmp_path):
    def found():
        options = {"transport_url": transport.url(running.broker), "state_path": tmp_path}
        return check("--config-file=/dev/null", services="metadata", **options)

    assert_found(found(), "ovn", "error", "ovn-remote", f"use --services {SERVICE}")
    (tmp_path / "dhcp" / str(uuid.uuid4())).mkdir(parents=True)
    assert_found(found(), "ovn", "warning", "only for the DHCP agent's haproxy")


def test_status_and_guests_find_the_service(running):
    vm = boot(running)
    wait.until(lambda: run(running, "status")["heartbeat_age"][SERVICE] is not None)
    found = run(running, "status")
    assert found["peers"] == {"ovsdb": "ok", "southbound": "ok", "nova": "ok"}
    assert SERVICE in [each["role"] for each in found["processes"]]
    assert "no agent is listening" in run(running, "status", "--services=metadata")["error"]
    listed = run(running, "guests")
    [guest] = (each for each in listed["guests"] if each["port_id"] == vm.port["id"])
    assert (listed["ok"], listed["services"]) == (True, [SERVICE])
    assert (guest["state"], guest["metadata"]["last_result"]) == ("served", 200)
    headings = ctl.run("guests", "--config-file", running.config).stdout.split("\n")[0].split()
    assert {"LEASE", "METADATA"} & {*headings} == {"METADATA"}


@pytest.mark.parametrize(
    "command",
    [["networks"], ["offer", "x"], ["resync"], ["restart"], ["explain", "--network=x", "10.0.0.5"]],
    ids=lambda command: command[0],
)
def test_a_command_that_does_not_apply_says_so(running, command):
    assert "not apply to the OVN service" in run(running, *command)["error"]


def test_explain_walks_a_healthy_guests_path_by_any_of_its_names(running):
    vm = running.boot(running.network("10.7.0.0/24"), "10.7.0.5")
    assert owner(past_503(vm.fetch)) == vm.port["device_id"]
    steps = "port", "binding", "instance", "localport", "device", "metadata", "nova"
    wait.until(lambda: tickets.results(explain(running, vm.outer)) == dict.fromkeys(steps, "ok"))
    for what in vm.port["id"], vm.port["device_id"], vm.mac, "10.7.0.5":
        found = explain(running, what)
        assert (found["ok"], [each["port"] for each in found["matches"]]) == (True, [vm.port["id"]])
    assert run(running, "explain", vm.port["id"][:8])["steps"][-1]["step"] == "nova"


@pytest.mark.parametrize(("kind", "instance"), [("vhost-user", "ok"), ("external", "skipped")])
def test_explain_walks_a_port_without_a_tap(running, kind, instance):
    wait_served(vm := running.guest(kind))
    results = tickets.results(explain(running, vm.port["id"]))
    assert [results[step] for step in ("instance", "metadata", "nova")] == [instance, "ok", "ok"]


def test_explain_names_a_fault_of_the_port(running):
    vm, update = boot(running), running.northbound.update_port
    update(vm.port, admin_state_up=False)
    wait_broken(running, vm.outer, "port", "disabled")
    first, second = vm.port["device_id"], str(uuid.uuid4())
    update(vm.port, admin_state_up=True, device_id=second)
    wait_broken(running, vm.outer, "instance", first, second, "ovn-northd")
    running.northbound.delete_port(vm.port)
    wait_broken(running, vm.outer, "match", "southbound database has no port of this node")
    wait_broken(running, vm.port["id"], "match", "no port in the southbound database")
    running.chassis.unplug(vm)


def test_explain_names_a_fault_of_the_host_or_nova(running, check):
    network = running.network("10.0.0.0/24")
    elsewhere = running.port(network, "10.0.0.6", **{"binding:host_id": "node-2"})
    wait_broken(running, elsewhere["device_id"], "binding", "run this command on node-2")
    subport = running.port(network, "10.0.0.7", device_owner="trunk:subport")
    wait_broken(running, subport["id"], "binding", "trunk's parent port")
    unknown = running.boot(network, "10.0.0.8", device_id=str(uuid.uuid4()))
    wait_broken(running, unknown.outer, "nova", "Nova knows no instance")
    unknown.unplug()
    wait_broken(running, unknown.outer, "device", "has no device")
    nameless = running.plug(running.port(network, "10.0.0.9"), **{"vm-uuid": None})
    wait_broken(running, nameless.outer, "instance", "neither vm-uuid nor vm-id")
    assert_found(check(), "ovsdb", "warning", nameless.outer, "neither vm-uuid nor vm-id")
    for vm in unknown, nameless:
        running.chassis.unplug(vm)


def test_status_and_explain_in_an_outage_of_the_southbound_database(running):
    vm = boot(running)
    with running.central.stopped("sb"):
        found = wait.until(lambda: (now := run(running, "status"))["failing"] and now)
        assert (found["peers"]["ovsdb"], found["peers"]["nova"]) == ("ok", "ok")
        assert running.central.southbound in found["peers"]["southbound"]
        results = tickets.results(found := explain(running, vm.port["device_id"]))
        assert (results["southbound"], results["port"], results["nova"]) == ("unknown", "ok", "ok")
        assert "Neutron" not in str(found)
        tickets.assert_broken(explain(running, str(uuid.uuid4())), "southbound", "cannot search")
        overdue = wait.until(lambda: run(running, "status", "--live")["heartbeats_overdue"])
        assert "the southbound database has accepted none" in overdue[SERVICE]
    running.wait_synced()


def test_the_pages_commands_for_a_swap_and_a_roll_back(running):
    """systemctl only prints its arguments here. tests/interop has swaps with the stock agent."""
    install.apt("jq")
    site = running
    vm, folder = boot(site), site.folder
    shutil.copy(site.config, folder / "neutron_ovn_metadata_agent.ini")
    shutil.copy(site.config, folder / "neutron.conf")
    names = {"systemctl": "echo systemctl", "/var/lib/neutron": folder, "ovnmeta-": "mp-stock-"}
    shell = manual.Shell(folder, names=names, prefix=site.host.prefix)
    assert "--now metadata-proxy-ovn" in shell.follow("Start the OVN service")
    assert "--now neutron-ovn-metadata-agent" in shell.follow("Stop the stock agent")
    wait.until(site.socket.is_symlink, what="the probes' socket")
    waiting = shell.follow("Start the stock agent")
    assert ("does not listen" in waiting, vm.port["network_id"] in waiting) == (True, True)
    site.socket.unlink()
    with (
        socket.create_server(str(site.socket), family=socket.AF_UNIX),
        Namespace(f"mp-stock-{vm.port['network_id']}") as namespace,
    ):
        with namespace.inside():
            site.enter_context(socket.create_server(("", 80)))
        waiting = shell.follow("Start the stock agent")
    assert ("does not listen" in waiting, vm.port["network_id"] in waiting) == (False, False)
    assert "disable --now metadata-proxy-ovn" in shell.follow("Stop the OVN service")
