"""network.json's format, the files that are not used, and the saver."""

import json
from pathlib import Path

import pytest

from metadata_proxy.agents.network.builtin import network_file
from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.agents.network.builtin.served_network import Plan, ServedNetwork
from metadata_proxy.model.network import STATELESS, Route
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from tests.support import dhcp_samples as samples

# Never edit this file. Nodes have such files, and every later release must read them.
SAMPLE = Path(samples.__file__).with_name("network-format-1.json").read_text()
ROUTE = Route("192.0.2.0/24", "10.0.0.9")
NEAR = samples.subnet(
    1,
    "10.0.0.0/24",
    gateway="10.0.0.1",
    resolvers=("192.0.2.53",),
    routes=(ROUTE,),
    segment_id="near",
)
MODES = {"address_mode": STATELESS, "ra_mode": STATELESS}
FAR = samples.subnet(2, "fd00::/64", **MODES, delegated=True, segment_id="far", local=False)
NETWORK = samples.network(
    NEAR, FAR, mtu=1450, project_id="p", segments=(("near", 100), ("far", 101))
)
PORT = samples.port(
    (NEAR, "10.0.0.5"),
    names=("web", "web.test."),
    options=[("tftp-server", "10.0.0.9", 4)],
    owner="compute:nova",
    device_id="vm",
    project_id="p",
)
DUIDS = {100: bytes.fromhex("000100012f00aa01fa163e000002")}


def load(folder, text):
    (folder / network_file.NAME).write_text(text)
    return network_file.load(folder, NETWORK.id)


def test_format_1_is_read(tmp_path):
    expected = network_file.SavedNetwork(NETWORK, {PORT.id: PORT}, DUIDS, "node-1")
    assert load(tmp_path, SAMPLE) == expected


def test_format_1_is_written_and_follows_a_ports_change():
    (index := PortIndex("test")).update({PORT.id: PORT})
    served = ServedNetwork(Plan(NETWORK, (), "node-1", DhcpSettings(), DUIDS), index)
    encoder = network_file.Encoder()
    assert json.loads(encoder.encode(served, "node-1")) == json.loads(SAMPLE)
    for ports in {PORT.id: samples.port((NEAR, "10.0.0.6"))}, {}:
        index.update(ports)
        assert network_file.parse(json.loads(encoder.encode(served, "node-1"))).ports == ports


def test_subnets_keep_their_order():
    (raw := json.loads(SAMPLE))["network"]["subnets"].reverse()
    assert network_file.parse(raw).network.subnets == (FAR, NEAR)


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", "null", "[" * 100_000, SAMPLE[:-9]),
        SAMPLE.replace('"version": 1', '"version": 2'),
        SAMPLE.replace(NETWORK.id, samples.an_id(7)),
        SAMPLE.replace(PORT.id, "../port"),
        SAMPLE.replace("10.0.0.0/24", "10.0.0.0/99"),
    ],
    ids=range(9),
)
def test_an_unusable_file_is_reported_and_ignored(tmp_path, caplog, text):
    assert load(tmp_path, text) is None
    assert f"Cannot use {tmp_path}" in caplog.text


def test_a_file_is_outdated_once_dnsmasq_has_served_the_network(tmp_path):
    (tmp_path / "host").touch()
    assert load(tmp_path, SAMPLE) is None


def test_a_failing_save_is_logged_once_and_repeated_and_holds_up_no_other(caplog):
    def full():
        tries.append("full")
        raise OSError("no space")

    saver, tries = network_file.Saver(), []
    saver.request("a", full)
    saver.request("b", lambda: tries.append("other"))
    saver.save()
    saver.save()
    saver.request("a", lambda: tries.append("newer"))
    saver.save()
    saver.save()
    assert tries == ["full", "other", "full", "newer"]
    assert caplog.text.count("no space") == 1
