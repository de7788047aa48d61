"""Several Nova hosts, on loopback addresses that share one port."""

import contextlib
import errno
import json
import signal
import socket
import ssl
import threading
import time

import psutil
import pytest
import trustme

from metadata_proxy.demo.nova import DemoReply
from metadata_proxy.protocols.metadata import nova_monitor
from metadata_proxy.protocols.metadata.nova_client import NovaClient, NovaEndpoint, NovaRequest
from metadata_proxy.protocols.metadata.nova_readiness import NovaReadiness
from metadata_proxy.runtime.upstream_health import Unavailable
from tests.support import ctl, event_loop, guest, wait
from tests.support.deployment import PASSWORD
from tests.support.fake_nova import Nova, raw_reply

CA = trustme.CA()
SECRET = "s3cr"


class NovaAt(Nova):
    def __init__(self, address, secret):
        self.address = address
        super().__init__(secret)

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.address)
        self.server_address = self.socket.getsockname()
        self.server_port = self.server_address[1]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


def two_hosts(stack, secret=SECRET):
    """Two Novas with the same instances, and on a port that is free at both addresses."""
    while True:
        first = NovaAt(("127.0.0.2", 0), secret)
        try:
            second = NovaAt(("127.0.0.3", first.server_port), secret)
            break
        except OSError as error:
            first.server_close()
            if error.errno != errno.EADDRINUSE:
                raise
    second.instances = first.instances
    for nova in first, second:
        nova.start()
        stack.callback(nova.stop)
    return first, second


class Pair:
    """Two hosts and a client. The test runs the hosts' checks, in place of their threads."""

    def __init__(self, stack, *, tls=False):
        self.stack, context = stack, None
        self.first, self.second = two_hosts(stack)
        if tls:
            CA.configure_trust(context := ssl.create_default_context())
            certify(self.first, "127.0.0.2")
            certify(self.second, "127.0.0.3")
        self.instance = self.first.add_instance("vm", b"x" * 200_000)
        self.port = self.first.server_port
        endpoint = NovaEndpoint("127.0.0.2", self.port, context, SECRET, ("127.0.0.3",))
        self.client = NovaClient(endpoint)
        self.run = stack.enter_context(event_loop.in_background())
        self.run(self.client.open)
        stack.callback(self.run, self.client.close_idle)
        self.monitors = self.client._hosts._monitors
        self.check()

    def check(self):
        for monitor in self.monitors:
            monitor.check()

    def ask(self, method="GET", target=guest.META_DATA, seconds=30, reserve=None, stream=False):
        vm = self.instance
        request = NovaRequest(method, target, b"pw", vm.id, vm.project_id, "10.0.0.5", "req-1")
        return self.run(self.client.ask, request, time.monotonic() + seconds, reserve, stream)

    def post(self):
        return self.ask("POST", PASSWORD)

    def counts(self):
        return [len(nova.requests_of(self.instance)) for nova in (self.first, self.second)]


@pytest.fixture
def manual_checks(monkeypatch):
    monkeypatch.setattr(nova_monitor.HostMonitor, "start", lambda _: None)
    monkeypatch.setattr(nova_monitor, "_CHECK_SECONDS", 30)
    monkeypatch.setattr("metadata_proxy.protocols.metadata.nova_failover._NEXT_HOST_SECONDS", 30)


@pytest.fixture
def pair(stack, manual_checks):
    return Pair(stack)


@pytest.fixture
def impatient(monkeypatch, manual_checks):
    monkeypatch.setattr("metadata_proxy.protocols.metadata.nova_failover._NEXT_HOST_SECONDS", 0.1)


def certify(nova, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert(name).configure_cert(context)
    nova.tls = context
    nova.drop_connections()


@contextlib.contextmanager
def answering(nova, answer):
    nova.answer = answer
    try:
        yield
    finally:
        del nova.answer


@contextlib.contextmanager
def hanging(nova):
    released = threading.Event()
    with answering(nova, lambda _: released.wait(60) and DemoReply(503)):
        try:
            yield
        finally:
            released.set()


@contextlib.contextmanager
def dropping_syns(nova):
    """Linux drops SYNs while a listener's accept queue is full."""
    with nova.outage():
        nova.socket.listen(0)
        with socket.create_connection(nova.server_address):
            yield


@contextlib.contextmanager
def failing_tls(nova):
    certify(nova, "127.0.0.3")  # The other host's name.
    yield
    certify(nova, "127.0.0.2")


FAULTS = {
    "refuses": lambda nova: nova.outage(),
    "drops SYNs": dropping_syns,
    "hangs": hanging,
    "fails TLS": failing_tls,
    **{
        str(status): lambda nova, status=status: answering(nova, lambda _: DemoReply(status))
        for status in (502, 503, 504)
    },
}


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_host_is_skipped_until_it_recovers(stack, impatient, caplog, fault, method):
    caplog.set_level("INFO")
    pair = Pair(stack, tls=fault == "fails TLS")
    with FAULTS[fault](pair.first):
        assert (pair.post() if method == "POST" else pair.ask()).status == 200
        assert [monitor.works for monitor in pair.monitors] == [False, True]
        assert pair.client.peer.problem is None
    assert "POST" not in [request.method for _, request in pair.first.seen]
    assert f"Nova host 127.0.0.2:{pair.port} is failing" in caplog.text
    pair.check()
    assert f"Nova host 127.0.0.2:{pair.port} works again" in caplog.text
    assert pair.monitors[0].works
    for nova in pair.first, pair.second:
        hosts = {request.headers["Host"] for _, request in nova.seen}
        assert hosts == {f"{nova.address[0]}:{pair.port}"}


def test_later_requests_skip_a_failed_host_and_return_to_it(pair):
    with FAULTS["503"](pair.first):
        for _ in range(3):
            assert pair.ask().status == 200
    assert pair.counts() == [1, 3]
    pair.check()
    assert pair.ask().status == 200
    assert pair.counts() == [2, 3]


@pytest.mark.parametrize("reply", [b"", raw_reply(503), raw_reply(500)])
def test_a_post_that_reached_a_host_is_not_sent_again(pair, reply):
    pair.first.faults[pair.instance.id] = lambda _: reply
    with pytest.raises(Unavailable):
        pair.post()
    assert pair.counts() == [1, 0]


def test_one_instances_500_marks_no_host_as_failing(pair):
    pair.first.faults[pair.instance.id] = lambda _: raw_reply(500)
    assert pair.ask().status == 200
    assert pair.monitors[0].works
    pair.check()
    assert pair.monitors[0].works


def test_a_slow_host_may_still_answer_after_the_next_was_asked(stack, impatient):
    pair = Pair(stack)

    def wait_for_second(_):
        wait.until(lambda: pair.counts()[1])

    pair.first.faults[pair.instance.id] = wait_for_second
    sizes = []
    with hanging(pair.second):
        reply = pair.ask(
            target="/openstack/latest/user_data", reserve=lambda n: not sizes.append(n)
        )
    assert (reply.body, sizes) == (pair.instance.user_data, [200_000])


def test_a_host_that_hangs_within_a_large_reply_is_passed_over(stack, impatient):
    pair, sizes, released = Pair(stack), [], threading.Event()
    stack.callback(released.set)

    def send_half(_):
        for connection in list(pair.first.connections):
            connection.sendall(raw_reply(200, b"y" * 200_000)[:1000])
        released.wait(60)

    def wait_for_first(_):
        wait.until(lambda: sizes)

    pair.first.faults[pair.instance.id] = send_half
    pair.second.faults[pair.instance.id] = wait_for_first
    reply = pair.ask(target="/openstack/latest/user_data", reserve=lambda n: not sizes.append(n))
    assert (reply.body, sizes) == (pair.instance.user_data, [200_000, 400_000])


def test_a_host_that_fails_within_a_streamed_reply_is_not_asked_next(pair):
    pair.first.faults[pair.instance.id] = lambda _: raw_reply(200, b"y" * 2**24)[:-1]
    stream = pair.ask(stream=True).stream
    wait.until(lambda: not pair.monitors[0].works)
    assert "cut short" in str(stream.ended.result())
    assert pair.ask().status == 200
    assert pair.counts() == [1, 1]


def test_a_changed_secret_fails_over_at_once(pair):
    pair.first.secret = "another"
    assert pair.ask().status == 200
    assert pair.post().status == 200
    assert pair.counts() == [1, 2]


@pytest.mark.parametrize("fault", ["secret", "not Nova"])
def test_a_misconfigured_host_gets_no_guest_and_cannot_make_the_node_ready(pair, fault):
    if fault == "secret":
        pair.first.secret = "another"
    else:
        pair.first.answer = lambda _: DemoReply(200, b"It works!")
    pair.monitors[0].suspect(with_secret=True)
    pair.check()
    assert json.loads(pair.ask().body)["uuid"] == pair.instance.id
    wait.until(lambda: not NovaReadiness(pair.client).problems())
    with pair.second.outage():
        with pytest.raises(Unavailable):
            pair.ask(seconds=0.3)
        assert "nova" in NovaReadiness(pair.client).problems()
    assert pair.counts()[0] == 0
    pair.second.secret = "another"
    pair.monitors[1].suspect(with_secret=True)
    pair.check()
    assert "nova" in NovaReadiness(pair.client).problems()


def ignoring_signatures(nova, status):
    """Such a Nova looks for the instance by our own address, whatever the headers say."""
    versions = DemoReply(200, b"2009-04-04\nlatest")
    return answering(nova, lambda request: versions if request.target == "/" else DemoReply(status))


def test_a_host_that_ignores_signatures_is_left_out_until_it_checks_them(pair):
    first = pair.monitors[0]
    with ignoring_signatures(pair.first, 404):
        assert pair.ask().status == 404
        pair.check()
        assert "ignores signatures" in first.problem
        assert pair.ask().status == 200
    with ignoring_signatures(pair.first, 500):
        first.served_at = time.monotonic()
        pair.check()
        assert (first.works, first.is_misconfigured) == (False, True)
    pair.check()
    assert first.works


def test_a_host_that_fails_only_for_a_made_up_instance_is_used_again(pair):
    first, answer = pair.monitors[0], pair.first.answer

    def with_a_cell_down(request):
        reply = answer(request)
        return DemoReply(500) if reply.status == 404 else reply

    first.failed("a test", misconfigured=True)
    with answering(pair.first, with_a_cell_down):
        first.served_at = float("inf")
        pair.check()
    assert first.works


def test_a_guest_with_little_time_left_marks_no_host_as_failing(pair, monkeypatch):
    monkeypatch.setattr("metadata_proxy.protocols.metadata.nova_failover._NEXT_HOST_SECONDS", 600)

    def is_served():
        with contextlib.suppress(Unavailable):
            return pair.ask(seconds=0.9).status == 200

    with hanging(pair.first):
        wait.until(is_served, 40)
    assert [monitor.works for monitor in pair.monitors] == [True, True]


def test_a_flapping_host_is_logged_a_limited_number_of_times(pair, caplog):
    for _ in range(8):
        with FAULTS["503"](pair.first):
            pair.ask()
        pair.check()
    assert caplog.text.count("is failing") == 5


def test_an_agent_with_two_hosts_and_a_secret_file(site, stack):
    first, second = two_hosts(stack, site.nova.secret)
    first.instances = second.instances = site.nova.instances
    old, new = site.nova.secret, "the-new-s3cr"
    (path := site.folder / "secret").write_text(f"{old}\n")
    first.secret = "another"
    agent = site.start(
        nova_metadata_host="127.0.0.2, 127.0.0.3",
        nova_metadata_port=first.server_port,
        metadata_proxy_shared_secret="",
        metadata_proxy_shared_secret_file=path,
        debug=True,
    )
    vm, name = site.boot(), f"127.0.0.2:{first.server_port}"
    vm.wait_served()
    wait.until(lambda: site.health("/readyz")[0] == 200)
    wait.until(lambda: f"{name} is failing: Nova refuses our shared secret" in agent.output)
    found = ctl.data("check", "--config-file", site.config)["findings"]
    secrets = [(each["level"], each["message"][:9]) for each in found if each["part"] == "secret"]
    assert secrets == [("error", "127.0.0.2"), ("ok", "127.0.0.3")]

    first.secret = old
    wait.until(lambda: f"{name} works again" in agent.output, 60)
    wait.until(lambda: vm.fetch().status == 200 and first.requests_of(vm.instance))

    path.write_text("")
    agent.signal(signal.SIGHUP)
    wait.until(lambda: f"{path} is empty" in agent.output)
    vm.wait_served()
    path.write_text(new)
    first.secret = second.secret = new
    agent.signal(signal.SIGHUP)
    wait.until(lambda: vm.fetch().status == 200, 60)

    site.heartbeats(1)
    wait.until(lambda: "Reloaded the config" in agent.output, 60)
    wait.until(
        lambda: agent.signal(signal.SIGUSR2) or f"secret_file = {path}" in agent.output, interval=1
    )
    shown = agent.output
    for process in agent.children():
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            shown += f"{process.cmdline()} {process.environ()}"
    assert old not in shown
    assert new not in shown
