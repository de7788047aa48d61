"""`explain WHAT` on a node that runs only the metadata service."""

import pytest

from metadata_proxy.agents.explaining.search import MAX_MATCHES
from metadata_proxy.ctl import access, ticket
from metadata_proxy.ctl.outcome import Outcome
from tests.support import ctl, wait
from tests.support.deployment import new_id
from tests.support.fake_nova import raw_reply
from tests.support.tickets import assert_broken, explain, new_port_fields, results

OPTIONS = {"metadata_workers": 2}


def boot(site, address="10.0.0.5", **fields):
    vm = site.boot(address, **new_port_fields(site, **fields))
    vm.instance = site.nova.instances.get(vm.port["device_id"])
    return vm


def ask(site, vm):
    """Make a request as the guest. The agent records it just after it has replied."""
    vm.wait_served()
    wait.until(lambda: results(explain(site, vm.port["id"])).get("metadata") == "ok")
    return vm


def test_a_healthy_guest_passes_and_no_secret_is_fetched_or_printed(shared):
    vm = ask(shared, boot(shared))
    done = ctl.run("explain", vm.instance.id, "--config-file", shared.config)
    assert (done.returncode, done.stderr) == (0, "")
    steps = [line.split()[:2] for line in done.stdout.partition("\n\n")[2].splitlines()]
    names = "port", "binding", "lookup", "metadata", "nova"
    assert steps == [["skipped", "dhcp"], *(["ok", name] for name in names)]
    assert "user-data" not in done.stdout
    assert shared.nova.secret not in done.stdout
    targets = {request.target for request in shared.nova.requests_of(vm.instance)}
    assert targets == {"/openstack/latest/meta_data.json", "/openstack"}


def test_every_spelling_finds_the_port(shared):
    vm = ask(shared, boot(shared, "fd00:7::a"))
    port_id, mac = vm.port["id"], vm.port["mac_address"]
    bare = mac.replace(":", "")
    for what in (
        *(vm.instance.id.upper(), port_id, port_id[:8], f"tap{port_id[:11]}", "FD00:7:0::000A"),
        *(mac.upper(), mac.replace(":", "-"), bare, f"{bare[:4]}.{bare[4:8]}.{bare[8:]}"),
        *(f"fe{mac[2:]}", port_id.replace("-", "")[:12]),
    ):
        found = explain(shared, what)
        assert (found["ok"], [each["port"] for each in found["matches"]]) == (True, [port_id]), what


def test_several_matches_are_listed_up_to_a_limit_with_local_ports_first(shared):
    vm = ask(shared, boot(shared, "10.9.9.9"))
    second = shared.neutron.add_port(new_id(), "10.9.9.9", device_id=vm.instance.id)
    done = ctl.run("explain", vm.instance.id, "--config-file", shared.config)
    listed = [line.split()[0] for line in done.stdout.splitlines()[:3]]
    assert (done.returncode, listed) == (1, ["PORT", vm.port["id"], second["id"]])
    for _ in range(MAX_MATCHES):
        shared.neutron.add_port(new_id(), "10.9.9.9", device_id=vm.instance.id)
    found = explain(shared, vm.instance.id)
    assert_broken(found, "match", "more than 20 ports")
    assert [each["local"] for each in found["matches"]] == [True] + [False] * (MAX_MATCHES - 1)


def test_an_address_is_searched_in_the_whole_cloud_only_if_no_local_port_has_it(shared):
    vm = boot(shared, "10.7.7.7")
    shared.neutron.add_port(new_id(), "10.7.7.7")
    assert_broken(explain(shared, "10.7.7.7"), "match", "2 ports match")
    ask(shared, vm)
    found = explain(shared, "10.7.7.7")
    assert (found["ok"], [each["port"] for each in found["matches"]]) == (True, [vm.port["id"]])
    assert "only local ports were searched" in str(found["steps"])


def test_a_search_of_the_cloud_that_times_out_suggests_a_mac_or_an_id(shared):
    with shared.neutron.holding("10.6.6.6"):
        found = explain(shared, "10.6.6.6", outage=True)
    assert_broken(found, "neutron", "10.6.6.6 timed out", "give the guest's MAC")


def test_the_tests_helper_repeats_only_a_run_that_neutron_did_not_answer(shared, monkeypatch):
    late = {"step": "neutron", "detail": "neutron: no reply to get_ports in time"}
    raised = {"step": "neutron", "detail": "neutron: get_ports raised RuntimeError"}
    outcomes = (Outcome(False, {"steps": [step]}, []) for step in (late, raised, late))
    monkeypatch.setattr(ticket, "run", lambda *_: next(outcomes))
    assert explain(shared, "10.0.0.5")["steps"] == [raised]
    assert explain(shared, "10.0.0.5", outage=True)["steps"] == [late]


def test_a_service_that_stops_during_the_walk_keeps_the_earlier_steps(shared, monkeypatch):
    ask_agent = access.ask_agent

    def stop_after_the_search(path, route, *rest):
        return ask_agent(path.with_name("gone") if route == "/explain" else path, route, *rest)

    monkeypatch.setattr(access, "ask_agent", stop_after_the_search)
    found = explain(shared, port_id := boot(shared).port["id"])
    assert_broken(found, "agent", "metadata service stopped while")
    assert (found["matches"][0]["port"], results(found)["dhcp"]) == (port_id, "skipped")


def test_text_that_names_no_port_is_reported(shared):
    assert_broken(explain(shared, new_id()), "match", "no port in Neutron")
    assert_broken(explain(shared, new_id()[:13]), "match", "no port on this node", "full id")
    assert "a MAC or a tap" in ctl.data("explain", "web-1", "--config-file", shared.config)["error"]


@pytest.mark.parametrize(
    ("fields", "step", "words"),
    [
        ({"admin_state_up": False}, "port", "port set --enable"),
        ({"device_owner": "network:dhcp"}, "port", "not to a guest"),
        ({"binding:vif_type": "binding_failed"}, "binding", "could not bind"),
        ({"device_id": ""}, "lookup", "attached to no instance"),
        ({"device_id": "\x1b[2J\r\nX: y"}, "lookup", "is not an id"),
    ],
)
def test_a_fault_of_the_port_is_named(shared, fields, step, words):
    assert_broken(explain(shared, boot(shared, **fields).port["id"]), step, words)


def test_a_guest_that_never_asked_here_may_use_a_config_drive_or_another_node(shared):
    *_, metadata, nova = explain(shared, boot(shared).port["id"])["steps"]
    assert (metadata["result"], nova["result"]) == ("unknown", "ok")
    assert "never asked" in metadata["detail"]
    assert "config drive" in metadata["fix"]
    assert "another node" in metadata["fix"]


def test_a_guest_older_than_the_record_is_unknown_and_asking_nova_is_not_its_request(shared):
    vm = boot(shared, created_at="2020-01-01T00:00:00Z")
    for _ in range(2):
        found = explain(shared, vm.port["id"])
        assert (results(found)["metadata"], results(found)["nova"]) == ("unknown", "ok")
        assert (found["ok"], found["matches"][0]["local"]) == (True, False)


def test_an_unknown_instance_a_wrong_secret_and_an_outage_are_told_apart(shared, monkeypatch):
    port_id = (vm := ask(shared, boot(shared))).port["id"]
    with monkeypatch.context() as patch:
        patch.setattr(shared.nova, "secret", "another")
        assert_broken(explain(shared, port_id), "nova", "refuses the shared secret")
    with shared.nova.outage():
        assert_broken(explain(shared, port_id), "nova", "unreachable")
    with monkeypatch.context() as patch:
        patch.setitem(shared.nova.faults, vm.instance.id, lambda _: raw_reply(500))
        assert_broken(explain(shared, port_id), "nova", "status 500")
    del shared.nova.instances[vm.instance.id]
    assert_broken(explain(shared, port_id), "nova", f"knows no instance {vm.instance.id}")


def test_a_failing_neutron_is_the_broken_step(shared):
    def fail(filters):
        if "10.8.8.8" in str(filters):
            raise RuntimeError("the database is down")

    with shared.neutron.fault(fail):
        assert_broken(explain(shared, "10.8.8.8"), "neutron", "the database is down")


def test_a_missing_agent_or_service_is_the_broken_step(shared, site):
    site.configure()
    assert_broken(explain(site, "10.0.0.5"), "agent", "no agent is running")
    found = explain(shared, "10.0.0.5", "--services=metadata,dhcp")
    assert_broken(found, "agent", "dhcp service is not running")
