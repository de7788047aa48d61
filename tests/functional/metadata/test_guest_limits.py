"""Behind haproxy, a guest's connections, buffered replies and log lines are bounded."""

import contextlib
import random
import select
from concurrent.futures import ThreadPoolExecutor

from metadata_proxy.protocols.metadata import access_log
from tests.support import guest, metrics, wait
from tests.support.agent import WORKER, Agent
from tests.support.deployment import USER_DATA, assert_try_again, new_id
from tests.support.fake_nova import raw_reply

MIB = 2**20
DOCUMENT = random.Random(1).randbytes(16 * MIB)


def send_without_reading(stack, site, data):
    connection = stack.enter_context(guest.connect(site.socket))
    connection.sendall(data)
    return connection


def test_the_largest_document_arrives_however_it_is_framed(shared):
    vm = shared.boot(user_data=DOCUMENT)
    assert vm.fetch(USER_DATA).body == DOCUMENT
    start = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
    for body, status in (DOCUMENT, 200), (DOCUMENT + b"x", 502):
        chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        for reply in raw_reply(200, body), start + b"\r\n" + body, start + chunked:
            shared.nova.faults[vm.instance.id] = lambda _, reply=reply: reply
            answer = vm.fetch()
            assert (answer.status, answer.body == DOCUMENT) == (status, status == 200)


def test_concurrent_replies_over_a_guests_buffer_limit_are_all_delivered(shared, background):
    vm = shared.boot(user_data=DOCUMENT)
    answers = background.map(lambda _: vm.fetch(USER_DATA).body == DOCUMENT, range(6))
    assert list(answers) == [True] * 6


def test_post_is_not_repeated_when_its_reply_exceeds_the_buffer_limit(shared):
    vm = shared.boot()
    shared.nova.faults[vm.instance.id] = lambda _: raw_reply(200, DOCUMENT)
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            assert send_without_reading(stack, shared, vm.request()).recv(12) == b"HTTP/1.1 200"
        assert_try_again(vm.fetch(method="POST", body=b"x"))
    assert [seen.method for seen in shared.nova.requests_of(vm.instance)] == ["GET", "GET", "POST"]
    assert "Outage" not in shared.log()
    assert metrics.parse(shared.health("/metrics")[1])["drops_total", "metadata_reply_memory"] >= 1


def test_guests_that_never_read_cannot_keep_all_the_memory_from_another(site):
    agent = site.start()
    worker = agent.child(WORKER)
    site.boot().assert_served()
    before = worker.memory_info().rss
    with contextlib.ExitStack() as stack:
        sizes = stack.enter_context(guest.Load(lambda: worker.memory_info().rss, threads=1))
        requests = [site.boot(user_data=DOCUMENT).request(USER_DATA) for _ in range(4)]
        for data in requests * 2:
            assert send_without_reading(stack, site, data).recv(12) == b"HTTP/1.1 200"
        for data in requests * 10:
            send_without_reading(stack, site, data)
        assert site.boot(user_data=DOCUMENT).fetch(USER_DATA).body == DOCUMENT
    assert max(sizes.outcomes) - before < 176 * MIB
    wait.until(lambda: worker.memory_info().rss - before < 16 * MIB, what="the memory to return")


def test_unfinished_bodies_are_limited_per_guest_with_few_descriptors(site):
    site.configure(metadata_request_deadline=120)
    prefix = ["prlimit", "--nofile=1024:1024"]
    agent = site.enter_context(Agent("--config-file", site.config, prefix=prefix))
    quiet, noisy_network = site.boot(), new_id()
    wait.until(lambda: quiet.fetch().status == 200, what="the agent")
    unfinished = {"method": "POST", "headers": [("Content-Length", 1)]}

    def open_ones(connections):
        poll = select.poll()
        for each in connections:
            poll.register(each, select.POLLIN)
        return len(connections) - len(poll.poll(0))

    with contextlib.ExitStack() as stack:
        patient = send_without_reading(stack, site, quiet.request(**unfinished))
        data = guest.request("10.0.0.6", network=quiet.network, **unfinished)
        neighbours = [send_without_reading(stack, site, data) for _ in range(300)]
        wait.until(lambda: open_ones(neighbours) == 128, what="all but its share to be closed")
        for number in range(1500):  # A guest without port security can use any address.
            address = f"10.1.{number // 250}.{number % 250}"
            data = guest.request(address, network=noisy_network, **unfinished)
            send_without_reading(stack, site, data)
        quiet.assert_served()
        patient.sendall(b"x")
        assert guest.read(patient).status == 200
    assert "Too many open files" not in agent.output


def test_access_log_lines_are_limited_per_guest(shared):
    noisy = shared.boot()
    quiet = shared.boot("10.0.0.6", noisy.network)

    def lines(text):
        return [each for each in shared.log().splitlines() if text in each]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: noisy.assert_served(), range(2 * access_log.LINES_PER_GUEST)))
        list(pool.map(lambda _: quiet.assert_served(), range(100)))
    wait.until(lambda: len(lines(quiet.instance.id)) == 100, what="all the quiet guest's lines")
    assert (
        access_log.LINES_PER_GUEST
        <= len(lines(noisy.instance.id))
        < 1.5 * access_log.LINES_PER_GUEST
    )
    wait.until(
        lambda: noisy.fetch().status == 200 and "suppressed=" in str(lines(noisy.instance.id)),
        what="a count of the lines left out",
    )


def test_a_guest_that_makes_nova_fail_on_and_off_cannot_flood_the_log(site):
    agent = site.start()
    vm = site.boot()
    site.nova.faults[vm.instance.id] = lambda request: b"" if request.method == "POST" else None
    for _ in range(60):
        assert_try_again(vm.fetch(method="POST", body=b"x"))
        vm.assert_served()
    assert agent.stop() == 0
    assert 20 <= agent.output.count("Outage of nova began") < 30
