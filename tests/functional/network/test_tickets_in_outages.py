"""`explain` and `guests` while Neutron, or one of a node's two units, is down."""

import socket

import pytest

from tests.support import guest, wait
from tests.support.agent import Agent
from tests.support.deployment import new_id, past_503
from tests.support.tickets import assert_broken, explain, new_port_fields, results

OPTIONS = {"enable_isolated_metadata": True}
ADDRESS = "10.0.0.5"


@pytest.fixture(scope="module")
def port(running):
    """A leased guest, on a node whose metadata service has not run yet."""
    running.port(network := running.network("10.0.0.0/24"), "10.0.0.4")
    pairs = [{"ip_address": "10.0.0.96/28", "mac_address": "fa:16:3e:00:99:99"}]
    port = running.port(network, ADDRESS, **new_port_fields(running, allowed_address_pairs=pairs))
    running.guest(port).lease("udhcpc")
    wait.until(lambda: results(explain(running, port["id"])).get("dhcp") == "ok", 60)
    return port


def test_haproxy_needs_a_metadata_agent_which_may_be_neutrons_own(running, port):
    assert_broken(explain(running, port["id"]), "agent", f"nothing listens on {running.socket}")
    with socket.socket(socket.AF_UNIX) as stock_agent:
        stock_agent.bind(str(running.socket))
        stock_agent.listen()
        found = explain(running, port["id"])
        assert (found["ok"], results(found)["metadata"]) == (True, "skipped")
        assert running.ctl("guests")["ok"]


def test_a_local_address_is_not_searched_in_the_whole_cloud(running, port):
    running.neutron.add_port(new_id(), ADDRESS)
    lookups = []
    with running.neutron.fault(lookups.append):
        found = explain(running, ADDRESS)
    assert [each["port"] for each in found["matches"]] == [port["id"]]
    assert {tuple(each.get("id", ())) for each in lookups if ADDRESS in str(each)} == {
        (port["id"],)
    }


def test_without_neutron_a_local_guest_is_found_in_the_last_sync(running, port):
    def fail(filters):
        raise RuntimeError("the database is down")

    with running.neutron.fault(fail):
        for what in port["id"], port["id"][:8], port["device_id"], port["mac_address"], ADDRESS:
            found = explain(running, what)
            wanted = {"neutron": "unknown", "port": "ok", "offer": "ok", "dhcp": "ok"}
            assert wanted.items() <= results(found).items(), found
            assert "using the last sync" in str(found["steps"])
        assert_broken(explain(running, new_id()), "neutron", "the database is down")


def test_a_stopped_unit_is_broken_in_explain_and_guests(running, port):
    """This stops the module's agent, so it comes last."""

    def assert_stopped(service):
        words = f"the {service} service is not running"
        assert_broken(explain(running, port["id"]), "agent", words)
        listed = running.ctl("guests")
        assert (listed["ok"], [words in each for each in listed["errors"]]) == (False, [True])

    def start_metadata():
        return Agent("--config-file", running.config, prefix=running.namespace.prefix)

    def wait_healthy():
        wait.until(lambda: "lookup" in results(explain(running, port["id"])), 60)
        past_503(lambda: guest.fetch(running.socket, ADDRESS, network=port["network_id"]))
        wait.until(lambda: explain(running, port["id"])["ok"], 60)

    with start_metadata() as metadata:
        wait_healthy()
        metadata.stop()
    assert_stopped("metadata")
    with start_metadata():
        wait_healthy()
        running.agent.stop()
        assert_stopped("dhcp")
