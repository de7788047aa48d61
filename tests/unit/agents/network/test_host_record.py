import socket

import pytest

from metadata_proxy.agents.network import host_record, network_plan
from metadata_proxy.agents.network.host_record import HostRecord, HostVerdict
from metadata_proxy.model.port import Port

NETWORK, PLUGGED, OTHER = "n", "11111111-11", "22222222-22"


def port(host, port_id=PLUGGED, device_id=""):
    device_id = device_id or network_plan.device_id(host, NETWORK)
    return Port(port_id, NETWORK, "", (), device_id=device_id, host=host)


@pytest.mark.parametrize(
    ("ports", "is_established", "verdict"),
    [
        ([port("a")], False, HostVerdict.HOST_IS_RIGHT),
        ([port("a.example.org")], True, HostVerdict.UNKNOWN),
        ([port("b")], False, HostVerdict.UNKNOWN),
        ([port("b"), port("a", OTHER)], False, HostVerdict.UNKNOWN),
        ([port("b")], True, HostVerdict.NETWORK_HAS_LEFT),
        ([port("a", device_id=network_plan.RESERVED)], False, HostVerdict.NETWORK_HAS_LEFT),
        ([port("b", OTHER)], False, HostVerdict.NETWORK_HAS_LEFT),
        ([], False, HostVerdict.NETWORK_HAS_LEFT),
    ],
)
def test_dhcp_ports_distinguish_a_moved_network_from_a_wrong_host(ports, is_established, verdict):
    devices = [f"tap{PLUGGED}", ""]
    assert host_record.judge(NETWORK, devices, ports, "a", is_established=is_established) is verdict


def test_the_machines_own_name_is_established_unless_neutron_called_it_new(tmp_path):
    assert not HostRecord(tmp_path, "another-name").is_established()
    record = HostRecord(tmp_path, socket.gethostname())
    assert record.is_established()
    record.reported("new")
    record.save()
    assert not HostRecord(tmp_path, socket.gethostname()).is_established()


def test_a_new_name_does_not_replace_the_confirmed_one(tmp_path):
    (tmp_path / host_record.FILE).write_text('{"format": 1, "confirmed": "a", "new": ""}')
    record = HostRecord(tmp_path, "b")
    record.reported("new")
    record.save()
    assert HostRecord(tmp_path, "a").confirmed == "a"
