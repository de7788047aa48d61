"""`nova_metadata_host` is a name, and the resolver is slow or failing."""

import json

import pytest

from tests.support import wait
from tests.support.agent import WORKER
from tests.support.deployment import PASSWORD, assert_try_again

# A name server cannot be given to one process, so the file `dns` says what the name resolves to.
RESOLVER = """\
import pathlib, socket, time
answer = pathlib.Path(__file__).with_name("dns")
real = socket.getaddrinfo
def getaddrinfo(host, *args, **options):
    if host != "nova.test":
        return real(host, *args, **options)
    while (text := answer.read_text()) in ("silent", ""):
        time.sleep(0.02)
    if text == "unknown":
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [found for each in text.split() for found in real(each, *args, **options)]
socket.getaddrinfo = getaddrinfo
"""


@pytest.fixture
def dns(site, monkeypatch):
    (site.folder / "sitecustomize.py").write_text(RESOLVER)
    monkeypatch.setenv("PYTHONPATH", str(site.folder))
    return site.folder / "dns"


def failing(site):
    return json.loads(site.health("/readyz")[1])["failing"]


def post(vm):
    """Send a POST, which never reuses a connection and so must resolve Nova's name."""
    vm.instance.password = b""
    return vm.fetch(PASSWORD, method="POST", body=b"x")


def test_silent_resolver_gives_503_and_does_not_stall_the_worker(site, dns):
    dns.write_text("silent")
    agent = site.start(nova_metadata_host="nova.test", metadata_request_deadline=2, child_timeout=5)
    vm, worker = site.boot(), agent.child(WORKER)
    for _ in range(4):  # Together they outlast the deadline and child_timeout.
        assert_try_again(vm.fetch())
    wait.until(lambda: "cannot resolve the name" in failing(site).get("nova", ""))
    assert agent.children(WORKER) == [worker]
    assert "Replacing" not in agent.output
    dns.write_text("127.0.0.1")
    vm.wait_served()
    wait.until(lambda: not failing(site), what="/readyz to pass")


def test_last_resolved_addresses_are_used_while_the_resolver_fails(site, dns):
    dns.write_text("unknown")
    site.start(nova_metadata_host="nova.test", metadata_request_deadline=4)
    vm = site.boot()
    wait.until(lambda: "not known" in failing(site).get("nova", ""), what="/readyz to say why")
    dns.write_text("127.0.0.2")  # Nova does not listen there.
    wait.until(lambda: "refused" in failing(site).get("nova", ""), what="the first address")
    dns.write_text("127.0.0.2 127.0.0.1")
    assert post(vm).status == 200
    for trouble in "unknown", "silent":
        dns.write_text(trouble)
        seconds = 0
        while seconds < 1.5:  # Addresses count as fresh for a second.
            answer = post(vm)
            assert answer.status == 200
            seconds += answer.seconds
