"""What the worker reads from the southbound database, and what the reporter writes there."""

import uuid

import pytest

from tests.support import wait
from tests.support.agent import REPORTER
from tests.support.ovn_deployment import CHASSIS, WORKER, OvnDeployment, wait_served
from tests.support.ovsdb_wiretap import Wiretap

ID, SB_CFG = "neutron:ovn-metadata-id", "neutron:ovn-metadata-sb-cfg"
OVN_AGENT_ID, OVN_AGENT_SB_CFG = "neutron:ovn-neutron-agent-id", "neutron:ovn-neutron-agent-sb-cfg"


@pytest.fixture(scope="module")
def tapped():
    with OvnDeployment() as site:
        site.wiretap = site.enter_context(Wiretap(site))
        site.start(child_timeout=120, **{"ovn.ovn_sb_connection": site.wiretap.remote})
        site.wait_synced()
        site.assert_reports()
        yield site


def conversation(site, role):
    return site.wiretap.of(site.agent.child(role))


def writes(site):
    return len(conversation(site, REPORTER).operations("mutate"))


def wait_rounds(site, count=3):
    """In each interval, the reporter checks its connection with an empty transaction."""
    reporter = conversation(site, REPORTER)
    wanted = len(reporter.operations("comment")) + count
    wait.until(lambda: len(reporter.operations("comment")) >= wanted, what="the reporter's rounds")


def set_keys(site, keys):
    pairs = (f'external_ids:"{key}"="{value}"' for key, value in keys.items())
    site.central.sbctl("set", "Chassis_Private", CHASSIS, *pairs)


def test_only_this_hosts_rows_are_fetched_and_all_by_equality(tapped):
    shared, foreign = (tapped.dual_stack() for _ in range(2))
    elsewhere = {"binding:host_id": "node-2"}
    others = [tapped.port_at(each, 9, **elsewhere) for each in (shared, foreign)]
    others.append(tapped.port_at(shared, 10, kind="external", **elsewhere))
    others.append(tapped.northbound.localports[foreign])
    tapped.central.sbctl("chassis-add", "node-2", "geneve", "192.0.2.2")
    vms = [tapped.guest("tap", shared), tapped.guest("vhost-user"), tapped.guest("external")]
    wait_served(*vms)
    tapped.northbound.update_port(others[0], admin_state_up=False)
    tapped.northbound.update_port(vms[0].port, name="the last change")
    worker = conversation(tapped, WORKER)
    wait.until(lambda: b"the last change" in worker.received, what="our port's change")

    assert [port for port in others if port["id"].encode() in worker.received] == []
    assert b"node-2" not in worker.received
    conditions = worker.conditions()
    assert conditions.keys() == {"Chassis", "Port_Binding", "Logical_Flow"}
    assert {clause[1] for clauses in conditions.values() for clause in clauses} == {"=="}

    tapped.chassis.unplug(vms[0])
    gone = vms[0].port["id"], tapped.northbound.localports[shared]["id"]
    wait.until(lambda: not any(key in str(worker.conditions()) for key in gone), what="less")


def test_the_reporter_has_its_own_process_and_connection(tapped):
    worker, reporter = (tapped.agent.child(role) for role in (WORKER, REPORTER))
    assert sorted(c.pid for c in tapped.wiretap.monitors()) == sorted([worker.pid, reporter.pid])
    assert tapped.wiretap.of(reporter).conditions() == {
        "SB_Global": None,
        "Chassis_Private": [["name", "==", CHASSIS]],
    }
    assert tapped.wiretap.of(worker).operations("mutate") == []


def test_the_stock_agents_id_is_written_unless_there_is_one(tapped):
    chassis_id = uuid.uuid5(uuid.UUID("d34bf9f6-da32-4871-9af8-15a4626b41ab"), CHASSIS)
    assert tapped.keys()[ID] == str(uuid.uuid5(chassis_id, "metadata_agent"))
    assert tapped.keys()["neutron:ovn-bridge"] == "br-int"
    kept = {ID: str(uuid.uuid4()), "another:key": "its value"}
    set_keys(tapped, kept)
    tapped.assert_reports()
    assert tapped.keys().items() >= kept.items()


def test_an_idle_cloud_gets_no_write_and_a_question_gets_one(tapped):
    before = writes(tapped)
    wait_rounds(tapped)
    assert writes(tapped) == before
    tapped.assert_reports()
    wait_rounds(tapped)
    assert writes(tapped) == before + 1
    assert tapped.ctl("status")["ok"]


def test_nothing_is_written_while_the_worker_hangs(tapped):
    worker, before, logged = tapped.agent.child(WORKER), writes(tapped), len(tapped.agent.output)
    worker.suspend()
    try:
        asked = tapped.central.raise_nb_cfg()
        wait.until(lambda: "workers do not answer" in tapped.agent.output[logged:], what="the log")
        assert writes(tapped) == before
    finally:
        worker.resume()
    wait.until(lambda: tapped.keys()[SB_CFG] == asked, what="the answer")


@pytest.mark.long
def test_neutron_ovn_agent_reports_for_as_long_as_it_answers(tapped):
    def answer(nb_cfg):
        set_keys(tapped, {OVN_AGENT_ID: uuid.UUID(int=1), OVN_AGENT_SB_CFG: nb_cfg})

    answer(tapped.keys()[SB_CFG])
    wait.until(lambda: "neutron-ovn-agent reports" in tapped.agent.output, what="the log")
    answer(nb_cfg := tapped.central.raise_nb_cfg())
    wait.until(lambda: tapped.keys()[SB_CFG] == str(nb_cfg), what="our own answer")
    assert tapped.keys()[OVN_AGENT_SB_CFG] == str(nb_cfg)
    tapped.central.raise_nb_cfg()
    gone = [OVN_AGENT_ID, OVN_AGENT_SB_CFG]
    wait.until(lambda: tapped.keys().keys().isdisjoint(gone), 60, "its keys to be removed")
