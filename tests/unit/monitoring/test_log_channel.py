"""The queue between the log's senders and its writer."""

import fcntl
import queue
import resource
import socket

import pytest

from metadata_proxy.monitoring.logs.channel import DatagramQueue


def test_the_queue_works_on_a_descriptor_that_select_cannot_take(request):
    """A master that gets a thousand sockets from systemd's store opens its own above them."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    sender, low = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with sender, low, socket.socket(fileno=fcntl.fcntl(low, fcntl.F_DUPFD, 1024)) as high:
        received = DatagramQueue(high)
        with pytest.raises(queue.Empty):
            received.get(0)
        assert received.qsize() == 0
        sender.send(b"{}")
        assert received.qsize() == 1
