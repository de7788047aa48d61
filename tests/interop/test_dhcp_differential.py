"""One Neutron state, served by the stock agent and by ours, gives the same replies."""

import itertools
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from metadata_proxy.agents.network.dnsmasq.render import RELOAD_CHECK_OPTION
from tests.lab.dhcp_node import DhcpNode, namespace
from tests.support import dhcp_cases, dhcp_probe, wait
from tests.support.dhcp_cases import CASES, PROFILES

SERVER_DUID = 2  # Each new dnsmasq makes its own.

# The intended differences. Each maps a port and an option to a function from the stock agent's
# value to this agent's.
INTENDED = {
    # A number that does not fit is skipped, not cut to its last byte.
    ("options", "bad", 23): lambda stock: None,
    # Only the server sets the lease time, so the tenant's value is not appended.
    ("options", "bad", 51): lambda stock: stock[:4],
    # An empty router withholds the gateway. dnsmasq refuses the stock agent's line for it.
    ("options", "withheld", 3): lambda stock: None,
}
# These clients have no DHCPv6 host line, so they can also ask for the reload check's option.
NO_V6_LINE = {
    ("ipv6 only", "wide prefix"),
    ("routed", "down"),
    ("routed", "floating"),
    ("stateless", "plain"),
    *(("options", name) for name, port in CASES["options"].ports.items() if not port.addresses[1:]),
}
# With several agents as resolvers, we sort them by port id. The stock agent lists them in the order
# in which it learned of them.
TWO_AGENTS = {("subnets", "gateway by route"), ("subnets", "two subnets")}
# We always offer the route to a subnet without DHCP. The stock agent offers it only until it
# refetches the network.
TO_DHCP_OFF = bytes([24, 10, 2, 3, 0, 0, 0, 0])
UNSERVED = {
    ("routed", "floating"),
    ("subnets", "dhcp off"),
    ("subnets", "other agent"),
    ("slaac", "ovn metadata"),
    ("ipv6 only", "wide prefix"),
}
GUESTS = [(case, name) for case in CASES for name in CASES[case].ports]


@pytest.fixture(scope="module")
def site(lab, cloud):
    with DhcpNode(lab) as node:
        node.start()  # Neutron refuses a zone that has no agent.
        node.kill()
        with ThreadPoolExecutor(2) as pool:
            made = pool.map(lambda c: dhcp_cases.create(cloud, c, **node.zone), CASES.values())
        yield node, dict(zip(CASES, made, strict=True))


def survey(node, networks):
    """Each field of each reply, by case, port, exchange and field."""
    wires = {case: node.wire(network_id) for case, (network_id, _) in networks.items()}
    for network_id, _ in networks.values():
        listing = ["ip", "-n", namespace(network_id).name, "address", "show", "tentative"]
        wait.until(lambda listing=listing: not subprocess.check_output(listing), what="addresses")

    def ask(guest):
        case, name = guest
        network_id, ports = networks[case]
        mac, port = ports[name]["mac_address"], CASES[case].ports[name]

        def from_one_dnsmasq():
            """Discard the result if dnsmasq restarted meanwhile, since it may lack replies."""
            if not (before := node.daemons(network_id)):
                return None
            found = dhcp_cases.replies(wires[case], mac, CASES[case], port, guest not in UNSERVED)
            return node.daemons(network_id) == before and [found]

        return wait.until(from_one_dnsmasq, 120, f"replies to {guest}", interval=0.5)[0]

    with ThreadPoolExecutor(len(GUESTS)) as pool:
        found = pool.map(ask, GUESTS)
    return {
        (*guest, exchange, field): value
        for guest, replies in zip(GUESTS, found, strict=True)
        for exchange, reply in replies.items()
        for field, value in reply.items()
        if not (field == SERVER_DUID and "type" in reply)
    }


def as_intended(stock):
    expected = dict(stock)
    for (case, name, code), change in INTENDED.items():
        for key in ((case, name, exchange, code) for exchange in ("offer", "ack")):
            expected[key] = change(stock.get(key))
    return {key: value for key, value in expected.items() if value is not None}


def pids(node, networks):
    """Return dnsmasq's pids by case. Skip ports with options, on which dnsmasq 2.90 can crash."""
    return {
        case: node.daemons(network_id)
        for case, (network_id, _) in networks.items()
        if not any(port.extra_dhcp_opts for port in CASES[case].ports.values())
    }


@pytest.mark.parametrize(
    "profile", ["default", *(pytest.param(p, marks=pytest.mark.long) for p in [*PROFILES][1:])]
)
def test_replies_are_those_of_the_stock_agent(lab, site, profile, request):
    (node, networks), options = site, dict(PROFILES[profile])
    if lab.neutron_release.startswith("24."):
        # That release ignores this option, so we would rightly restart its dnsmasq to apply it.
        options.pop("dnsmasq_txt_record", None)
    request.addfinalizer(node.wipe)
    request.addfinalizer(node.kill)
    node.start("stock", options)
    stock = survey(node, networks)
    leased = {key[:2] for key in stock if key[2] in ("ack", "reply")}
    assert leased == set(GUESTS) - UNSERVED
    node.kill()

    # The stock agent restarts dnsmasq at each sync, and may have been killed halfway through.
    left_running = {case: found for case, found in pids(node, networks).items() if found}
    assert left_running
    node.start("ours", options)
    assert pids(node, {case: networks[case] for case in left_running}) == left_running
    node.kill()

    node.wipe()
    node.start("ours", options)
    ours, expected = survey(node, networks), as_intended(stock)
    for guest in NO_V6_LINE:
        del ours[*guest, "information", RELOAD_CHECK_OPTION[6]]
    for found, guest, exchange in itertools.product((ours, expected), TWO_AGENTS, ("offer", "ack")):
        first, second = struct.unpack("4s4s", found[*guest, exchange, 6])
        found[*guest, exchange, 6] = {first, second}
    for key in [key for key in expected if key[0] == "subnets" and key[3] in (121, 249)]:
        assert TO_DHCP_OFF in dhcp_probe.routes(ours[key])
        if TO_DHCP_OFF not in dhcp_probe.routes(expected[key]):
            ours[key] = ours[key].replace(TO_DHCP_OFF, b"")
    differing = [key for key in {*expected, *ours} if expected.get(key) != ours.get(key)]
    assert not differing, "\n".join(
        sorted(f"{key}: expected {expected.get(key)}, got {ours.get(key)}" for key in differing)
    )
