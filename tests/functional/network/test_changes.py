"""Changed settings and programs take effect if they work, and stop no daemon if they do not."""

import contextlib
import os
import shutil
import signal
import subprocess

from metadata_proxy.agents.network.dnsmasq import launch, rollout
from tests.support import wait
from tests.support.agent import running as is_running
from tests.support.deployment import new_id
from tests.support.dhcp_clients import offered
from tests.support.network_node import address

WPAD = 252
# This option passes the preflight checks, and then keeps dnsmasq from starting.
STARTS_BADLY = "log-facility=/\n"


def setting(text):
    return f'dhcp-option-force={WPAD},"{text}"\n'


def told(node, port):
    reply = node.ask(port)
    assert offered(reply) == address(port)
    return dict(reply.opts)[WPAD].decode().rstrip("\0")


def start(node, **options):
    config = node.folder / "dnsmasq.conf"
    return node.start(dnsmasq_config_file=config, enable_isolated_metadata=True, **options)


def serve(node, count):
    """Returns the config file, and one port of each network."""
    (config := node.folder / "dnsmasq.conf").write_text(setting("first"))
    networks = [node.network("10.0.0.0/24") for _ in range(count)]
    ports = [node.neutron.create_port(network, "10.0.0.5") for network in networks]
    start(node)
    node.wait_ready(*ports)
    node.wait_synced()
    return config, ports


def daemons(node, program):
    return {node.daemon(network, program) for network in node.made}


def wait_settled(node):
    wait.until(lambda: set(node.states().values()) == {"served"}, what="every network")


def wait_replaced(node, old):
    wait.until(lambda: not any(map(is_running, old)), what="the old daemons to end")
    node.wait_synced()
    wait_settled(node)


def reload(node, result):
    before = node.metric("config_reloads_total", result)
    node.agent.signal(signal.SIGHUP)
    wait.until(
        lambda: node.metric("config_reloads_total", result) > before, what=f"a reload {result}"
    )
    node.wait_synced()


def test_broken_config_change_stops_no_daemon(node):
    config, [port] = serve(node, 1)
    [network] = node.made
    before, good = node.daemons(network), node.config.read_text()
    node.config.write_text(good.replace("[AGENT]", "metadata_proxy_user = no-such-user\n[AGENT]"))
    reload(node, "refused")
    assert "no-such-user" in node.agent.output
    node.config.write_text(good)
    config.write_text("bogus-option=1\n")
    reload(node, "refused")
    cause = f"bad option at line 1 of {config}"
    assert any("Reload refused" in x and cause in x for x in node.agent.output.splitlines())
    node.assert_offered(node.port(network, "10.0.0.6"))
    [row] = node.ctl("restart")["networks"]
    assert cause in row["error"]
    assert node.daemon(network) in before

    # A new subnet needs a restart, which has to wait for the file to be put right.
    node.neutron.add_subnet(network, "10.0.1.0/24")
    waiting = node.neutron.create_port(network, "10.0.1.5")
    wait.until(lambda: node.states()[network] == "failing")
    dnsmasq = node.daemon(network)
    assert dnsmasq in before
    dnsmasq.kill()
    node.daemon(network, other_than=dnsmasq)
    assert told(node, port) == "first"
    assert waiting["id"] not in node.neutron.ready

    assert node.agent.stop() == 0
    assert start(node).popen.wait(30) == os.EX_CONFIG
    assert cause in node.agent.output
    assert told(node, port) == "first"
    config.write_text(setting("second"))
    start(node)
    node.wait_ready(waiting)
    assert told(node, waiting) == "second"


def test_restarts_halt_at_the_first_daemon_that_does_not_come_back(node):
    config, ports = serve(node, 3)
    before = daemons(node, "dnsmasq")
    config.write_text(setting("second") + STARTS_BADLY)
    node.ctl("resync")
    wait.until(lambda: b"did not come back" in node.health("/readyz")[1])
    wait_settled(node)
    assert len(before & daemons(node, "dnsmasq")) == 2
    assert [told(node, port) for port in ports] == ["first"] * 3
    node.assert_offered(*(node.port(network, "10.0.0.6") for network in node.made))

    before = daemons(node, "dnsmasq")
    config.write_text(setting("second"))
    node.ctl("resync")
    wait_replaced(node, before)
    assert [told(node, port) for port in ports] == ["second"] * 3


def test_edits_and_new_programs_take_effect(node):
    for program in "dnsmasq", "haproxy":
        shutil.copy(shutil.which(program), node.bin)
    config, [port] = serve(node, 1)
    haproxy, old = daemons(node, "haproxy"), daemons(node, "dnsmasq")
    (folder := node.folder / "dnsmasq.d").mkdir()
    (folder / "site.conf").write_text(setting("second"))
    config.write_text(f"conf-dir={folder},*.conf\n")
    reload(node, "applied")
    wait_replaced(node, old)
    assert told(node, port) == "second"

    old = daemons(node, "dnsmasq")
    config.write_text(f"# Only a comment is new.\n{config.read_text()}")
    reload(node, "applied")
    assert daemons(node, "dnsmasq") == old

    # Neither the stock agent nor an earlier release leaves a record of the start.
    assert node.agent.stop() == 0
    (folder / "site.conf").write_text(setting("third"))
    for is_kept in False, True:
        old = daemons(node, "dnsmasq")
        node.file(port["network_id"], launch.FILE).unlink()
        start(node)
        node.wait_synced()
        assert (daemons(node, "dnsmasq") == old) == is_kept
        if not is_kept:
            assert node.agent.stop() == 0
    assert told(node, port) == "third"
    assert daemons(node, "haproxy") == haproxy

    old = daemons(node, "dnsmasq") | haproxy
    for program in "dnsmasq", "haproxy":
        (node.bin / program).unlink()
        shutil.copy(shutil.which(program), node.bin)
    node.ctl("resync")
    wait_replaced(node, old)
    assert told(node, port) == "third"


def test_the_operator_restarts_one_network_or_all(node):
    _, ports = serve(node, count := rollout.AT_ONCE + 2)
    chosen, *others = node.made
    before = {network: node.daemons(network) for network in node.made}
    assert node.ctl("restart", chosen)["networks"] == [
        {"id": chosen, "state": "restarted", "error": ""}
    ]
    assert not any(map(is_running, before[chosen]))
    assert all(node.daemons(network) == before[network] for network in others)
    assert "runs no dnsmasq" in node.ctl("restart", "no-such-network")["error"]

    old = daemons(node, "dnsmasq") | daemons(node, "haproxy")
    assert [row["state"] for row in node.ctl("restart")["networks"]] == ["restarted"] * count
    assert not any(map(is_running, old))
    assert all(len(node.daemons(network)) == 2 for network in node.made)
    node.assert_offered(*ports)


def test_a_tenants_impossible_subnet_stops_no_other_restart(node):
    config, [_, port] = serve(node, 2)
    odd, healthy = node.made
    assert node.agent.stop() == 0
    node.neutron.add_subnet(odd, "::ffff:10.0.0.0/120")
    config.write_text(setting("second"))
    start(node)
    wait.until(lambda: f"Network {odd}: dnsmasq cannot start" in node.agent.output)
    assert "restarts have stopped" not in node.agent.output
    node.wait_synced()
    wait.until(lambda: node.states() == {odd: "failing", healthy: "served"})
    assert told(node, port) == "second"


def test_a_folder_is_not_moved_on_a_read_only_disk(node):
    (disk := node.folder / "dhcp").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
    node.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    node.start()
    subnet = node.neutron.add_subnet(network := node.network(), "10.0.0.0/24")
    port = node.port(network, "10.0.0.5")
    assert node.agent.stop() == 0
    subnet["segment_id"] = new_id()
    segment = {"id": subnet["segment_id"], "segmentation_id": None}
    node.neutron.networks[network]["segments"] = [segment]
    dnsmasq = node.daemon(network)
    # dnsmasq holds its lease file open, so only a new mount can be read-only.
    subprocess.run(["mount", "--bind", "-o", "ro", disk, disk], check=True)
    with contextlib.ExitStack() as read_only:
        read_only.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        node.start()
        wait.until(lambda: "Read-only file system" in node.agent.output)
        assert is_running(dnsmasq)
        node.assert_offered(port)
    node.port(network, "10.0.0.6")
    assert node.daemons(network) == {node.daemon(f"None/{network}")}
