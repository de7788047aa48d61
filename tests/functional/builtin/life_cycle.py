"""What the tests of the built-in mode's life cycle share."""

import contextlib
import json
import re
import signal

from tests.support import wait
from tests.support.agent import DHCP_WORKER, running
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import address, bridge, qdhcp

V4, V6 = "10.0.0.0/24", "fd00:1::/64"
BUILTIN = {"dhcp_mode": "builtin"}
WITH_METADATA = {"services": "metadata,dhcp", "enable_isolated_metadata": True}


def tap_of(node, network):
    [own] = node.neutron.ports(network, DHCP_OWNER)
    return f"tap{own['id'][:11]}"


def neutron_away(node):
    def fail(**_):
        raise RuntimeError("the database is away")

    with contextlib.ExitStack() as stack:
        for method in "get_active_networks_info", "get_network_info":
            stack.enter_context(node.neutron.hook(method, fail))
        return stack.pop_all()


def wait_offered(node, port):
    """Ask again and again, as a guest does, since nothing says when the server is back."""

    def is_offered():
        node.plug()
        wire = node.wire(bridge(port["network_id"]))
        return wire.offered(port["mac_address"], seconds=0.3) == address(port)

    wait.until(is_offered, 60, "an offer")


def saved_addresses(node, network):
    with contextlib.suppress(OSError, ValueError):
        ports = json.loads(node.file(network, "network.json").read_text())["ports"]
        return {ip["ip_address"] for port in ports for ip in port["fixed_ips"]}
    return set()


def wait_saved(node, *ports):
    for port in ports:
        wait.until(
            lambda port=port: address(port) in saved_addresses(node, port["network_id"]),
            what="network.json",
        )


def why_unready(node):
    status, body = node.health("/readyz")
    return "" if status == 200 else body.decode() or "no answer"


def reload_and_wait(node):
    old = node.agent.children(DHCP_WORKER)
    node.agent.signal(signal.SIGHUP)
    wait.until(lambda: not any(map(running, old)), 60, "the old workers to end")


def listening(network):
    """List the namespace's servers, whichever process holds them, as "udp6 53" or "packet"."""
    namespace, found = qdhcp(network), []
    for line in namespace.run("ss", "-Hlntu").splitlines():
        kind, *_, local, _ = line.split()
        version, port = 4 if re.match(r"\d", local) else 6, local.rpartition(":")[2]
        if int(port) < 1024:  # The others belong to forwarded queries, or to the test's forwarder.
            found.append(f"{kind}{version} {port}")
    return sorted(found + ["packet"] * len(namespace.run("ss", "-H0a").splitlines()))


@contextlib.contextmanager
def leaving_nothing(node, network):
    """After the block, the network has no file, and no socket keeps its namespace alive."""
    # The kernel deletes this pair only when it frees the namespace.
    witness = f"w{network[:8]}"
    node.namespace.ip(f"link add {witness} type veth peer name witness netns {qdhcp(network).name}")
    yield
    node.wait_gone(network)
    wait.until(lambda: witness not in node.namespace.devices(), what="the namespace to be freed")
    assert [*node.folder.rglob(f"{network}*")] == []
