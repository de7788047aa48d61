"""When the OVN reporter writes, on a clock that the test moves."""

import itertools
import random
import uuid
from unittest import mock

import pytest

from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.ovn import agent_keys
from metadata_proxy.sources.ovn.agent_keys import BRIDGE, ID, OVN_AGENT_ID, OVN_AGENT_SB_CFG, SB_CFG
from reporter import ovn_heartbeat, report_loop


class Host:
    """Stands in for the replica, the worker and the clock."""

    def __init__(self, patch, folder, interval=30):
        self.now, self.nb_cfg, self.keys, self.is_connected = 1000.0, 1, {}, True
        self.writes, self.confirmed, self.refuses, self.run = [], [], False, None
        for module in ovn_heartbeat, report_loop:
            patch.setattr(module, "time", mock.Mock(monotonic=lambda: self.now))
        patch.setattr(ovn_heartbeat, "random", random.Random(1))
        patch.setattr(ovn_heartbeat, "Replica", lambda *_: self)
        patch.setattr(ovn_heartbeat, "ThreadGroup", mock.Mock)
        self._heartbeat = ovn_heartbeat.OvnHeartbeat(folder, interval, None)
        state = {"agent_state": {"chassis": "node-1", "bridge": "br-int"}, "heartbeat_age": 1}
        self._heartbeat._ask_state = lambda: state
        self._heartbeat._tell_reply = lambda *_: self.confirmed.append(self.now)
        self.choose = self.catch_up = lambda _: None

    @property
    def rows(self):
        row = {"name": "node-1", "external_ids": self.keys}
        return {"SB_Global": [{"nb_cfg": self.nb_cfg}], "Chassis_Private": [row]}

    def transact(self, operations, seconds):
        self.writes.append(self.now)
        if self.refuses:
            raise Unavailable("southbound", "permission error")
        (*_, (_, deleted)), (*_, (_, inserted)) = operations[0]["mutations"]
        self.keys = {k: v for k, v in self.keys.items() if k not in deleted} | dict(inserted)

    def pass_time(self, seconds, meanwhile=lambda: None):
        end = self.now + seconds
        while self.now < end:
            meanwhile()
            self.now += self._heartbeat._report()


@pytest.fixture
def host(monkeypatch, tmp_path):
    (host := Host(monkeypatch, tmp_path)).pass_time(1)
    assert host.keys == {ID: agent_keys.agent_id("node-1"), SB_CFG: "1", BRIDGE: "br-int"}
    host.writes.clear()
    return host


def test_a_chassis_that_is_named_by_a_uuid_gives_the_id_directly():
    chassis = uuid.UUID(int=7)
    assert agent_keys.agent_id(str(chassis)) == str(uuid.uuid5(chassis, "metadata_agent"))


def test_answers_are_spread_over_ten_seconds(host):
    delays = []
    for _ in range(100):
        host.nb_cfg, asked = host.nb_cfg + 1, host.now
        host.pass_time(37)
        delays.append(host.writes[-1] - asked)
    assert len(host.writes) == 100
    assert {int(each) for each in delays} - {10} == set(range(10))


def test_an_idle_cloud_is_confirmed_without_a_write_even_in_a_long_interval(monkeypatch, tmp_path):
    (host := Host(monkeypatch, tmp_path, interval=300)).pass_time(600)
    assert len(host.writes) == 1
    assert len(host.confirmed) >= 19
    assert max(b - a for a, b in itertools.pairwise(host.confirmed)) <= 31


@pytest.mark.parametrize("cause", ["questions", "a rival", "refusals"])
def test_nothing_causes_a_write_storm(host, cause):
    def meanwhile():
        if cause == "a rival":
            host.keys[BRIDGE] = "br-other"
        else:
            host.nb_cfg += 1

    host.refuses = cause == "refusals"
    host.pass_time(600, meanwhile)
    assert 50 < len(host.writes) < 150


def test_neutron_ovn_agents_keys_stay_until_it_has_trailed_for_an_interval(host):
    host.keys |= {OVN_AGENT_ID: "its id", OVN_AGENT_SB_CFG: "1"}
    host.pass_time(300)
    for _ in range(10):  # It always trails, but it answers.
        host.nb_cfg += 2
        host.keys[OVN_AGENT_SB_CFG] = str(host.nb_cfg - 1)
        host.pass_time(20)
    host.is_connected = False  # Nor can it answer in an outage.
    host.pass_time(300)
    host.is_connected = True
    host.pass_time(29)
    # Neutron 24 lists the two agents apart, so our own keys are kept current meanwhile.
    assert (host.keys[OVN_AGENT_ID], host.keys[SB_CFG]) == ("its id", "21")
    host.pass_time(2)
    assert (host.keys.keys(), host.keys[SB_CFG]) == ({ID, SB_CFG, BRIDGE}, "21")
