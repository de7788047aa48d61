"""One connection for all of a transport's sends."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import oslo_messaging
import pytest
from oslo_messaging._drivers.pool import ConnectionPool

from metadata_proxy.sources.neutron.send_pool import SingleConnectionPool


def pool_of(*outcomes):
    connect = mock.Mock(side_effect=outcomes)
    return SingleConnectionPool(ConnectionPool(None, 30, 2, 1200, None, connect))


def test_a_second_sender_gets_the_first_ones_connection():
    pool = pool_of("first", "second")
    held = pool.get()
    with ThreadPoolExecutor() as other:
        waiting = other.submit(pool.get)
        pool.put(held)
    assert waiting.result() == "first"


def test_a_failure_to_connect_does_not_block_the_next_sender():
    pool = pool_of(ConnectionRefusedError(), "second")
    pool.set_deadline(time.monotonic())
    with pytest.raises(ConnectionRefusedError):
        pool.get()
    assert pool.get() == "second"


def test_a_sender_gives_up_at_its_deadline_while_the_connection_is_stuck():
    pool = pool_of("first", "second")
    pool.get()
    pool.set_deadline(time.monotonic() + 0.01)
    with pytest.raises(oslo_messaging.MessageDeliveryFailure):
        pool.get()
