"""An operator stops the stock agent and starts ours on the same files."""

from tests.interop import wiring
from tests.interop.node import instance_of
from tests.lab import services
from tests.lab.layout import AGENT_HOST
from tests.support import guest as guests
from tests.support import wait
from tests.support.agent import Agent

FILES = ("neutron.conf", "metadata_agent.ini", "stock-metadata.ini")
UNCHANGED = ("id", "agent_type", "binary", "topic", "host", "created_at", "admin_state_up")


def test_agent_takes_over_the_stock_agents_socket_and_agent_entry(
    lab, cloud, cloud_init, twins, request
):
    guest = twins.red

    def row(newer_than=""):
        rows = cloud.agents(host=AGENT_HOST, agent_type="Metadata agent")
        assert len(rows) <= 1
        return next((row for row in rows if row["heartbeat_timestamp"] > newer_than), None)

    def next_heartbeat(previous):
        since = previous["heartbeat_timestamp"]
        return wait.until(lambda: row(since), what="a newer heartbeat", interval=0.2)

    def served():
        answer = guests.fetch(lab.metadata_socket, guest.ip, network=guest.network_id)
        return instance_of(answer) == guest.instance_id

    request.addfinalizer(lambda: services.stop(lab, "stock-metadata"))
    services.restart_stock(lab, "stock-metadata", {"agent.report_interval": 1})
    # Timestamps count whole seconds: after a second heartbeat, a new start is a later one.
    next_heartbeat(wait.until(row, what="the stock agent's entry", interval=0.2))

    # haproxy belongs to another agent, so it keeps running through the swap.
    with wiring.plugged_in(guest, "network", lab.metadata_socket) as namespace:
        from_stock = cloud_init.read(namespace)
        services.stop(lab, "stock-metadata")
        stock = row()
        assert not served()

        with Agent(*services.config_args(lab, *FILES)) as agent:
            wait.until(served, what="ours to serve")
            from_ours = cloud_init.read(namespace)
            wait.until(
                lambda: row()["started_at"] > stock["started_at"],
                what="Neutron to record our start",
                interval=0.2,
            )
            first = row()
            latest = next_heartbeat(next_heartbeat(first))
            assert agent.stop() == 0

    assert latest["alive"] is True
    assert latest["started_at"] == first["started_at"]
    assert {key: latest[key] for key in UNCHANGED} == {key: stock[key] for key in UNCHANGED}
    assert latest["configurations"].items() >= stock["configurations"].items()
    assert from_ours["metadata"]["instance-id"] == guest.instance_id
    for found in (from_stock, from_ours):
        del found["metadata"]["random_seed"]  # Nova draws a new one for each request.
    assert from_ours == from_stock
