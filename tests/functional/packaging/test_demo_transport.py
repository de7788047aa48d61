"""The demo's embedded transport, between separate processes."""

import subprocess
import sys

import oslo_messaging
import pytest
from oslo_config import cfg

from metadata_proxy.demo import transport
from tests.support import wait

CLIENT = """
import sys, oslo_messaging
from oslo_config import cfg
transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), sys.argv[1])
client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target(topic="t"), timeout=20)
client.prepare(fanout=True).cast({}, "note", text="to all")
client.prepare(server="b").cast({}, "note", text="to b")
for number in range(10):
    client.cast({}, "note", text=f"to any {number}")
print(client.prepare(server="a").call({}, "note", text="asked"))
"""
SHORT_OF_DESCRIPTORS = """
import contextlib, sys, oslo_messaging, psutil
from oslo_config import cfg
from tests.support.agent import out_of_descriptors
transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), sys.argv[1])
target = oslo_messaging.Target(topic="t")
client = oslo_messaging.get_rpc_client(transport, target, timeout=20, retry=0)
print(client.call({}, "note", text="before"))
with out_of_descriptors(psutil.Process()):
    for _ in range(3):
        with contextlib.suppress(oslo_messaging.MessageDeliveryFailure):
            print(client.call({}, "note", text="during"))
print(client.call({}, "note", text="after"))
"""


class Listener:
    def __init__(self):
        self.notes = []

    def note(self, context, text):
        self.notes.append(text)
        return text.upper()


@pytest.fixture
def url(tmp_path):
    folder = tmp_path / "an odd; name+%41"
    folder.mkdir()
    return transport.url(folder)


@pytest.fixture
def listeners(url):
    link = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), url)
    listeners = {"a": Listener(), "b": Listener()}
    servers = [
        oslo_messaging.get_rpc_server(link, oslo_messaging.Target(topic="t", server=name), [each])
        for name, each in listeners.items()
    ]
    for server in servers:
        server.start()
    yield listeners.values()
    for server in servers:
        server.stop()
        server.wait()
    link.cleanup()


def test_calls_casts_and_fanouts_cross_processes(url, listeners):
    a, b = listeners
    assert subprocess.check_output([sys.executable, "-c", CLIENT, url], text=True) == "ASKED\n"
    wait.until(lambda: len(a.notes + b.notes) >= 14, what="every message")
    assert sorted(note for note in a.notes if "any" not in note) == ["asked", "to all"]
    assert sorted(note for note in b.notes if "any" not in note) == ["to all", "to b"]
    shared = sorted(note for note in a.notes + b.notes if "any" in note)
    assert shared == [f"to any {number}" for number in range(10)]


def test_calls_work_again_after_a_shortage_of_descriptors(url, listeners, pytestconfig):
    command = [sys.executable, "-c", SHORT_OF_DESCRIPTORS, url]
    output = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert output == "BEFORE\nAFTER\n"
