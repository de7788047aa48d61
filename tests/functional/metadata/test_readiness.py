"""Readiness reports faults that affect all guests of the metadata service, and no others."""

import contextlib
import json
import os
import signal
from unittest import mock

import pytest

from metadata_proxy.demo.nova import DemoReply
from tests.support import ctl, wait
from tests.support.agent import COMMAND, WORKER, out_of_descriptors
from tests.support.deployment import past_503
from tests.support.fake_nova import raw_reply

OPTIONS = {"metadata_request_deadline": 1, "metadata_workers": 2}


@contextlib.contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def failing(site):
    return json.loads(site.health("/readyz")[1])["failing"]


def wait_reported(site, part, text):
    wait.until(lambda: text in failing(site).get(part, ""), what=f"{part}: {text}", interval=0.1)


def wait_ready(site):
    wait.until(lambda: not failing(site), what="/readyz to pass", interval=0.1)


def status(site):
    return ctl.data("status", "--config-file", site.config)


def test_wrong_secret_is_reported_before_any_guest_asks(site):
    site.start(metadata_proxy_shared_secret="not-novas")
    wait_reported(site, "nova", "metadata_proxy_shared_secret")
    assert "not-novas" not in str(failing(site)) + site.agent.output
    assert site.health("/livez")[0] == 200
    site.heartbeats(1)
    site.nova.secret = "not-novas"
    wait_ready(site)


@pytest.mark.long
def test_probes_seldom_ask_nova_about_an_instance(site):
    def pings():
        return sum(request.target == "/" for _, request in site.nova.seen)

    site.start()
    wait_ready(site)
    before = pings()
    wait.until(lambda: not failing(site) and pings() > before, what="the next ping")
    assert len(site.nova.seen) - pings() == 2


def test_failure_seen_by_one_worker_is_reported_by_all_workers(site):
    # /readyz waits 10 s for a paused worker's probe, and the master must not replace it meanwhile.
    site.start(**OPTIONS, child_timeout=60)
    vm = site.boot()
    wait.until(lambda: len(site.agent.children(WORKER)) == 2, what="both workers")
    serving, other = site.agent.children(WORKER)
    # Each worker checks the secret once unprompted, which would find the fault by itself.
    wait.until(
        lambda: (
            not failing(site)
            and sum(r.headers["X-Instance-ID-Signature"] == "0" * 64 for _, r in site.nova.seen) > 1
        ),
        what="both workers to be probed",
    )
    with mock.patch.object(site.nova, "secret", "changed"):
        with paused(other):
            assert past_503(vm.fetch).status == 403
            wait_reported(site, "nova", "shared secret")
            assert "nova" in failing(site)
        with paused(serving):
            assert "nova" in failing(site)
    wait_ready(site)


def test_another_server_on_novas_port_is_reported(shared):
    with mock.patch.object(shared.nova, "answer", return_value=DemoReply(200, b"<html>")):
        wait_reported(shared, "nova", "This is not Nova's metadata API")
    wait_ready(shared)


def test_nova_is_reported_only_once_a_second_project_fails(site):
    def asked_again():
        return any(each.target != "/openstack" for each in site.nova.requests_of(first.instance))

    site.start(metadata_request_deadline=1)
    first, second = site.boot(), site.boot()
    for vm in first, second:
        site.nova.faults[vm.instance.id] = lambda _: raw_reply(500)
    wait.until(lambda: first.fetch("/openstack") and site.nova.requests_of(first.instance))
    wait.until(lambda: failing(site) or asked_again(), what="the probe's own request")
    assert not failing(site)
    # On a busy machine, the lookup can use up the deadline before Nova is asked.
    wait.until(lambda: second.fetch().status == 503 and site.nova.requests_of(second.instance))
    wait_reported(site, "nova", "status 500 for the instances of several projects")
    site.nova.faults.clear()
    wait_ready(site)


@pytest.mark.long
def test_neutron_is_reported_only_once_lookups_fail_on_a_second_network(site):
    def fail(filters):
        if first.network in str(filters) or second.network in str(filters):
            raise KeyError("a port cannot be shown")

    site.start(metadata_request_deadline=1)
    first, second = site.boot(), site.boot()
    first.wait_served()
    with site.neutron.fault(fail):
        for _ in range(2):
            assert first.fetch().status == 503
            assert not failing(site)
        assert second.fetch().status == 503
        wait_reported(site, "neutron", "lookups fail on several networks")
    wait_ready(site)


def test_lost_socket_is_reported_until_it_is_recreated(shared):
    shared.agent.master.suspend()
    shared.socket.unlink()
    shared.socket.mkdir()
    shared.agent.master.resume()
    wait_reported(shared, "socket", "cannot make it again")
    shared.socket.rmdir()
    wait_ready(shared)
    shared.socket.chmod(0)
    wait.until(lambda: shared.socket.stat().st_mode & 0o777 == 0o644, what="the mode to return")


def test_socket_that_haproxys_user_cannot_use_is_reported(site):
    site.broker.chmod(0o777)
    site.start(metadata_proxy_user="nobody", metadata_proxy_socket_mode="user")
    wait_reported(site, "socket", "has mode 0644 and owner 0:0")
    os.chown(site.socket, 65534, -1)
    wait.until(lambda: "socket" not in failing(site), what="the socket to be usable")


def test_worker_out_of_descriptors_is_reported_and_then_serves_again(site):
    # With one worker, the one that runs short is sure to have a connection to the broker.
    site.start()
    site.boot().wait_served()
    worker = site.agent.child(WORKER)
    with out_of_descriptors(worker):
        wait_reported(site, "descriptors", "a metadata worker is out of file descriptors")
        wait.until(lambda: "Failed to consume" in site.agent.output, what="the transport to fail")
    site.boot().wait_served()
    wait_ready(site)
    assert site.agent.child(WORKER) == worker


def test_status_shows_a_refused_reload_until_one_succeeds(site, monkeypatch):
    (site.folder / "sitecustomize.py").write_text(
        "from metadata_proxy.agents.metadata import agent as service\n"
        "build = service.build\n"
        "def refusing(settings, *rest):\n"
        "    if settings.host == 'doomed':\n"
        "        raise OSError('cannot reach rabbit://me:pa55@broker/')\n"
        "    return build(settings, *rest)\n"
        "service.build = refusing\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(site.folder))
    agent = site.start()
    monkeypatch.delenv("PYTHONPATH")
    for options, reason in (
        ({"metadata_threads": "many"}, "metadata_threads"),
        ({"host": "doomed"}, "cannot start: cannot reach rabbit://me:***@broker/"),
    ):
        site.configure(**options)
        agent.signal(signal.SIGHUP)
        wait.until(lambda text=reason: text in str(status(site)["reload_refused"]), what=reason)
    shown = ctl.run("status", "--config-file", site.config)
    assert (shown.returncode, reason in shown.stdout) == (0, True)
    site.configure()
    agent.signal(signal.SIGHUP)
    wait.until(lambda: status(site)["reload_refused"] is None, what="the refusal to be forgotten")


@pytest.mark.long
def test_frozen_external_reporter_is_reported_and_then_superseded(site):
    site.start(reporter="external")
    command = COMMAND.with_name("metadata-proxy-reporter")
    frozen = site.launch(command=command)
    site.heartbeats(2)
    frozen.master.suspend()
    try:
        wait.until(lambda: "frozen" in str(status(site)["heartbeats_overdue"]), 60, "status")
        site.launch(command=command)
        site.heartbeats(2)
        assert status(site)["heartbeats_overdue"] == {}
    finally:
        frozen.master.resume()
    wait.until(
        lambda: "another reporter sends them" in frozen.output, what="the old reporter to yield"
    )
