"""Networks are served from network.json without Neutron, and from memory without a disk."""

import contextlib
import json
import subprocess

from tests.functional.builtin.life_cycle import (
    BUILTIN,
    V4,
    V6,
    neutron_away,
    reload_and_wait,
    saved_addresses,
    tap_of,
    wait_offered,
    wait_saved,
    why_unready,
)
from tests.functional.compute.test_handover import set_option
from tests.support import wait
from tests.support.network_node import bridge, option, qdhcp


def test_after_a_reboot_without_neutron_only_unusable_files_cost_their_networks(node):
    def edit(network, **fields):
        path = node.file(network, "network.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    node.start(**BUILTIN)
    good = node.network(V4, V6)
    port = node.port(good, "10.0.0.5", "fd00:1::5", **option("tftp-server", "10.0.0.9"))
    damaged, foreign, newer, cloned = bad = [node.network(V4) for _ in range(4)]
    others = [node.port(network, "10.0.0.5") for network in bad]
    wait_saved(node, port, *others)
    with node.wire(bridge(good)).probe(port["mac_address"]) as probe:
        before = probe.lease4(), probe.lease6()
    node.agent.close()
    for network in node.made:
        node.namespace.ip(f"link delete {tap_of(node, network)}")
        qdhcp(network).remove()
    text = node.file(good, "network.json").read_text()
    node.file(damaged, "network.json").write_text(text[:200])
    node.file(foreign, "network.json").write_text(text)
    edit(newer, version=2)
    edit(cloned, host="node-2")

    with neutron_away(node):
        node.start(**BUILTIN)
        wait_offered(node, port)
        with node.wire(bridge(good)).probe(port["mac_address"]) as probe:
            assert (probe.lease4(), probe.lease6()) == before
        (guest := node.guest(port)).use("10.0.0.5/24")
        assert guest.resolve(node.server_address(good), "host-10-0-0-5") == ["10.0.0.5"]
        wait.until(lambda: node.agent.output.count("waiting for Neutron\n") == 3, what="3 errors")
        assert "its format is 2" in node.agent.output
        assert [each for each in bad if qdhcp(each).path.exists()] == []
        assert "first sync" in why_unready(node)
    node.wait_synced()
    for each in others:
        wait_offered(node, each)

    def is_rewritten(network):
        with contextlib.suppress(ValueError):
            saved = json.loads(node.file(network, "network.json").read_text())
            return (saved["version"], saved["host"], saved["network"]["id"]) == (
                1,
                "node-1",
                network,
            )

    wait.until(lambda: all(map(is_rewritten, bad)), what="new files")


def test_networks_keep_serving_under_a_wrong_host_name(node):
    node.start(**BUILTIN)
    port = node.port(node.network(V4), "10.0.0.5")
    set_option(node, "host", "node-9")
    reload_and_wait(node)
    wait.until(lambda: "host = node-9 may be wrong" in node.agent.output)
    node.assert_offered(port)
    assert node.agent.stop() == 0
    node.start(**BUILTIN, host="node-9")
    wait_offered(node, port)


def test_a_full_disk_stops_no_change_from_being_served(node):
    (disk := node.folder / "dhcp").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "none", disk], check=True)
    node.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    node.start(**BUILTIN)
    old = node.port(network := node.network(V4), "10.0.0.5")
    wait_saved(node, old)
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(2**20))

    node.neutron.add_subnet(network, "10.0.1.0/24")
    node.assert_offered(new := node.port(network, "10.0.1.5"))
    wait.until(lambda: "Cannot save network.json" in node.agent.output)
    assert node.metric("host_state_unsaved") == 1
    assert saved_addresses(node, network) == {"10.0.0.2", "10.0.0.5"}, "the old file is whole"
    with neutron_away(node):
        reload_and_wait(node)
        node.assert_offered(old, new)
    node.assert_offered(last := node.port(network, "10.0.0.6"))
    node.wait_synced()

    (disk / "filler").unlink()
    wait_saved(node, new, last)
    wait.until(lambda: node.metric("host_state_unsaved") == 0, interval=0.2)
