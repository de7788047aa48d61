"""A tenant's unusable records affect only that tenant's networks, and leave the node ready."""

import json

from tests.support import wait

V4 = "10.0.0.0/24"
IMPOSSIBLE = [
    ("224.0.0.0/24", {}),
    ("ff02::/64", {}),
    ("fe80::/64", {}),
    ("::ffff:10.0.0.0/120", {}),
    ("fd00::/64", {"mtu": 1000}),
    (V4, {"mtu": 99999}),
]


class IpAddressGenerationFailure(Exception):
    pass


def test_networks_that_fail_for_their_own_records_leave_the_node_ready(node):
    odd = [node.network(cidr, **fields) for cidr, fields in IMPOSSIBLE]
    full = [node.network(V4, project_id=project) for project in "ab"]
    damaged = [node.network(V4, project_id="c") for _ in range(2)]
    healthy, tries = node.network(V4), []

    def refuse(port, **_):
        tries.append(network := port["port"]["network_id"])
        if network in full + damaged:
            raise IpAddressGenerationFailure if network in full else KeyError

    with node.neutron.hook("create_dhcp_port", refuse):
        node.start()
        node.assert_offered(node.port(healthy, "10.0.0.5"))
        wait.until(lambda: min(map(tries.count, full + damaged)) > 3, what="some retries")
        node.wait_synced()
        assert node.states() == dict.fromkeys(odd + full + damaged, "failing") | {healthy: "served"}

        # The same exception for a second project points to a general fault.
        damaged.append(node.network(V4, project_id="d"))
        failing = wait.until(lambda: json.loads(node.health("/readyz")[1])["failing"].get("sync"))
        assert "cannot serve 3 networks" in failing
        assert "create_dhcp_port raised KeyError" in failing
    node.ctl("resync")
    node.wait_synced()


def test_node_stays_ready_if_reports_fail_for_one_port_but_not_for_two(node):
    node.start()
    node.port(network := node.network(V4), "10.0.0.4")
    node.wait_synced()
    odd, tries = [], []

    def trip(port_ids):
        tries.append(port_ids)
        if any(port["id"] in port_ids for port in odd):
            raise KeyError

    def failing():
        return json.loads(node.health("/readyz")[1])["failing"].get("sync", "")

    with node.neutron.hook("dhcp_ready_on_ports", trip):
        for address in "10.0.0.5", "10.0.0.6":
            assert failing() == ""
            with node.neutron.quiet():
                odd.append(node.neutron.create_port(network, address))
            node.neutron.cast("port_create_end", port=odd[-1])
            wait.until(lambda: tries.count([odd[0]["id"]]) > 3, what="some retries")
        wait.until(lambda: "cannot report ports" in failing(), 90, "/readyz", interval=0.2)
    node.wait_ready(*odd)
    node.wait_synced()
