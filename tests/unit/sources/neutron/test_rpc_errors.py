"""Which peer a call without a reply counts against."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from metadata_proxy.config.settings import load
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod
from tests.support import wait

UNHEARD = RpcMethod("unheard")


def test_a_call_lost_with_the_broker_neither_ends_its_outage_nor_blames_neutron(tmp_path):
    path = tmp_path / "agent.ini"
    path.write_text("[DEFAULT]\ntransport_url = fake:/\n")
    client = RpcClient(load(["--config-file", str(path)], "metadata-proxy").conf, "test")
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(client.call, UNHEARD, {}, 1)
        wait.until(lambda: UNHEARD.name in [thread.name for thread in threading.enumerate()])
        client.broker.failed("refused", time.monotonic())
    assert lost.exception().peer == "broker"
    assert (client.broker.problem, client.server.problem) == ("refused", None)

    with pytest.raises(Unavailable, match="neutron: no reply"):
        client.call(UNHEARD, {}, 0.1)
    assert client.broker.problem is None
