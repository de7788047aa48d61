"""What passes between a guest and Nova, and what does not."""

import gzip
import random
import time
import uuid

import pytest

from tests.support import guest, wait
from tests.support.deployment import PASSWORD, USER_DATA, assert_try_again, owner
from tests.support.fake_nova import raw_reply


@pytest.mark.parametrize(
    "data",
    [b"", bytes(range(256)), gzip.compress(b"#cloud-config\n"), random.Random(1).randbytes(2**21)],
    ids=["empty", "every byte", "gzip", "2 MiB"],
)
def test_bodies_arrive_byte_for_byte(shared, data):
    answer = shared.boot(user_data=data).fetch(USER_DATA, headers=[("Accept-Encoding", "gzip")])
    assert (answer.status, answer.body) == (200, data)
    assert answer.headers["Content-Length"] == str(len(data))
    assert answer.headers["Content-Type"] == "text/plain; charset=UTF-8"
    assert "Content-Encoding" not in answer.headers


def test_chunked_reply_reaches_an_http_1_0_client(shared):
    vm = shared.boot()
    shared.nova.faults[vm.instance.id] = lambda _: (
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        b"2\r\nab\r\n1\r\n\xff\r\n0\r\n\r\n"
    )
    assert vm.fetch(version="1.0").body == b"ab\xff"


def test_http_1_0_and_head_requests_are_served(shared):
    vm = shared.boot(user_data=b"12345")
    assert owner(vm.fetch(version="1.0")) == vm.instance.id
    with guest.connect(shared.socket) as connection:
        connection.sendall(vm.request(USER_DATA, method="HEAD"))
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert (head.split()[1], body) == (b"200", b"")


@pytest.mark.parametrize("target", ["/a%3Fb?c=%2F&d", "/a%2Fb/%00%c3%a9", "//openstack/../x/"])
def test_the_target_reaches_nova_unchanged(shared, target):
    vm = shared.boot()
    assert vm.fetch(f"/latest{target}").status == 404
    assert {seen.target for seen in shared.nova.requests_of(vm.instance)} == {f"/latest{target}"}


def test_nova_sees_our_identity_headers_and_none_of_the_guests(shared):
    vm = shared.boot()
    names = "X-Instance-ID X-Tenant-ID X-Instance-ID-Signature X-Metadata-Provider Cookie Range"
    names += " X-OpenStack-Request-ID"
    answer = vm.fetch(headers=[(name, "from-guest") for name in names.split()])
    assert owner(answer) == vm.instance.id
    (seen,) = shared.nova.requests_of(vm.instance)
    assert "from-guest" not in str(seen.headers)
    assert seen.headers["Accept-Encoding"] == "identity"
    ours = {n.lower(): v for n, v in seen.headers.items() if n.lower().startswith("x-")}
    assert uuid.UUID(ours.pop("x-openstack-request-id").removeprefix("req-"))
    assert ours == {
        "x-instance-id": vm.instance.id,
        "x-tenant-id": vm.instance.project_id,
        "x-instance-id-signature": shared.nova.signature(vm.instance.id),
        "x-forwarded-for": vm.address,
    }


def test_a_wrong_secret_shows_as_403(shared, monkeypatch):
    monkeypatch.setattr(shared.nova, "secret", "another")
    assert shared.boot().fetch().status == 403


def test_password_is_set_once(shared):
    vm, password = shared.boot(), bytes(range(256))
    assert vm.fetch(PASSWORD, method="POST", body=password).status == 200
    assert vm.fetch(PASSWORD).body == password
    assert vm.fetch(PASSWORD, method="POST", body=b"again").status == 409


@pytest.mark.parametrize(
    ("framing", "segments"),
    [
        (("Content-Length", 6), [b"sea", b"led"]),
        (("Transfer-Encoding", "chunked"), [b"3\r\nsea\r\n", b"3\r\nled\r\n", b"0\r\n\r\n"]),
    ],
)
def test_body_sent_in_several_segments_is_relayed(shared, framing, segments):
    vm = shared.boot()
    with guest.connect(shared.socket) as connection:
        for segment in [vm.request(PASSWORD, method="POST", headers=[framing]), *segments]:
            connection.sendall(segment)
            time.sleep(0.05)
        assert guest.read(connection).status == 200
    assert vm.instance.password == b"sealed"


def test_connections_to_nova_are_kept_alive(shared):
    vm = shared.boot()
    for _ in range(30):
        vm.assert_served()
    peers = {peer for peer, seen in shared.nova.seen if vm.instance.id in seen.headers.values()}
    assert len(peers) <= 10


def test_request_bodies_never_use_a_shared_connection_to_nova(shared):
    vm = shared.boot()
    assert owner(vm.fetch(body=b"GET / HTTP/1.1\r\n\r\n")) == vm.instance.id
    assert "Content-Length" not in shared.nova.requests_of(vm.instance)[0].headers
    before = len(shared.nova.connections)
    for _ in range(20):
        assert vm.fetch(method="POST", body=b"x").status == 200
    wait.until(lambda: len(shared.nova.connections) <= before, 5, "their connections to close")


def test_idle_connections_closed_by_nova_fail_no_request(shared):
    vm = shared.boot()
    vm.assert_served()
    shared.nova.drop_connections()
    assert vm.fetch(PASSWORD, method="POST", body=b"sealed").status == 200
    shared.nova.drop_connections()
    assert vm.fetch(PASSWORD).body == b"sealed"


@pytest.mark.parametrize("reply", [b"", raw_reply(503)], ids=["no reply", "503"])
def test_a_post_is_never_replayed(shared, reply):
    vm = shared.boot()
    vm.assert_served()
    shared.nova.faults[vm.instance.id] = lambda _: reply
    assert_try_again(vm.fetch(PASSWORD, method="POST", body=b"sealed"))
    assert [seen.method for seen in shared.nova.requests_of(vm.instance)] == ["GET", "POST"]


def test_redirects_are_not_followed(shared):
    vm = shared.boot()
    location = f"Location: http://127.0.0.1:{shared.nova.server_port}/elsewhere\r\n"
    shared.nova.faults[vm.instance.id] = lambda _: raw_reply(302, headers=location)
    assert vm.fetch().status in (302, 502)
    assert [seen.target for seen in shared.nova.requests_of(vm.instance)] == [guest.META_DATA]


@pytest.mark.parametrize("status", [400, 403, 404, 409])
def test_novas_refusals_are_relayed_without_a_retry(shared, status):
    vm = shared.boot()
    shared.nova.faults[vm.instance.id] = lambda _: raw_reply(status)
    answer = vm.fetch()
    assert (answer.status, answer.body) == (status, b"")
    assert len(shared.nova.requests_of(vm.instance)) == 1


@pytest.mark.parametrize(
    "failure",
    [*map(raw_reply, [429, 500, 502, 503, 504]), b"", b"nonsense\r\n", raw_reply(200, b"cut")[:-1]],
    ids=["429", "500", "502", "503", "504", "no reply", "not HTTP", "cut short"],
)
def test_temporary_failures_are_retried(shared, failure):
    vm, replies = shared.boot(), iter([failure] * 2)
    shared.nova.faults[vm.instance.id] = lambda _: next(replies, None)
    vm.assert_served()
    assert len(shared.nova.requests_of(vm.instance)) == 3
