"""Which failed requests count as an outage of Nova."""

import socket
import time

import pytest

from metadata_proxy.protocols.metadata.nova_client import NovaClient, NovaEndpoint, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable
from tests.support import event_loop, guest
from tests.support.fake_nova import Nova


@pytest.fixture
def nova():
    server = Nova("s3cr")
    server.start()
    yield server
    server.stop()


@pytest.mark.parametrize(("seconds_left", "is_outage"), [(0.1, False), (0.9, False), (3, True)])
def test_a_timeout_is_an_outage_only_if_nova_had_time_to_answer(nova, seconds_left, is_outage):
    vm = nova.add_instance("vm")
    request = NovaRequest("GET", guest.META_DATA, b"", vm.id, vm.project_id, "10.0.0.5", "req-1")
    client = NovaClient(NovaEndpoint("127.0.0.1", nova.server_port, None, nova.secret))
    with event_loop.in_background() as run, nova.holding(vm):
        run(client.open)
        with pytest.raises(Unavailable, match="timed out"):
            run(client.ask, request, time.monotonic() + seconds_left)
    assert bool(client.peer.problem) == is_outage


def test_a_refusal_is_an_outage_even_with_little_time_left():
    request = NovaRequest("GET", guest.META_DATA, b"", "vm", "project", "10.0.0.5", "req-1")
    with socket.socket() as closed, event_loop.in_background() as run:
        closed.bind(("127.0.0.1", 0))
        client = NovaClient(NovaEndpoint(*closed.getsockname(), None, "s3cr"))
        run(client.open)
        with pytest.raises(Unavailable):
            run(client.ask, request, time.monotonic() + 0.99)
    assert "127.0.0.1" in client.peer.problem
