"""A reload with an unusable config does not interrupt the running agent."""

import signal
import socket

import pytest

from tests.functional.master.test_health import scrape
from tests.support import ctl, guest, units, wait
from tests.support.agent import WORKER
from tests.support.deployment import owner

# No bad config passes the checks and then kills a worker, so this patch does if host is "fatal".
SABOTAGE = """\
import os
from metadata_proxy.master.children import WsgiWorker
run = WsgiWorker.run
def doomed(self):
    if (self.settings.host, self.role.name) == ("fatal", "metadata"):
        os._exit(1)
    run(self)
WsgiWorker.run = doomed
"""
# Makes the metadata worker a singleton like the DHCP worker, which would need a network namespace.
SINGLETON = """\
import dataclasses
from metadata_proxy.agents.metadata import worker
spec = worker.spec
worker.spec = lambda settings: dataclasses.replace(spec(settings), singleton=True)
"""


@pytest.mark.parametrize("singleton", [False, True])
def test_a_reload_whose_workers_cannot_start_is_rolled_back(site, singleton):
    (site.folder / "sitecustomize.py").write_text(SABOTAGE + SINGLETON * singleton)
    notes = site.enter_context(units.Notifications(site.folder / "notify"))
    health = {"health_bind": f"127.0.0.1:{site.health_port}"}
    site.configure(**health)
    prefix = [*notes.prefix, f"PYTHONPATH={site.folder}"]
    agent = units.start(site, units.MASTER_UNIT, prefix=prefix)
    notes.wait_ready()
    vm, old, mode = site.boot(), agent.child(WORKER), site.socket.stat().st_mode

    site.configure(host="fatal", metadata_proxy_socket_mode="all", **health)
    with guest.Load(vm.fetch) as load:
        agent.signal(signal.SIGHUP)
        notes.wait_ready(2)
        vm.assert_served()
    assert {owner(answer) for answer in load.outcomes} == {vm.instance.id}
    wait.until(lambda: "refused: its metadata process" in notes.status(), what="the refusal")
    assert notes.states() == ["READY=1", "RELOADING=1", "READY=1"]
    assert (old in agent.children(WORKER)) is not singleton
    assert site.socket.stat().st_mode == mode
    assert site.heartbeats(2)[-1].state["host"] == "node-1"

    site.configure(host="node-2", **health)
    agent.signal(signal.SIGHUP)
    wait.until(lambda: site.heartbeats(1)[-1].state["host"] == "node-2", what="the next config")
    wait.until(lambda: "Reloaded the config" in agent.output, what="the reload to end")
    counts = scrape(site)
    assert [counts["config_reloads_total", result] for result in ("applied", "refused")] == [1, 1]
    wait.until(lambda: "refused" not in notes.status(), what="the refusal to be withdrawn")


def test_broker_options_that_the_driver_refuses_stop_a_reload_a_start_and_a_check(site):
    agent = site.start()
    worker, files = agent.child(WORKER), ("--config-file", site.config)
    closed = site.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    site.configure(transport_url=f"rabbit://u:p@127.0.0.1:{closed.getsockname()[1]}/")
    with site.config.open("a") as config:
        config.write("[oslo_messaging_rabbit]\nrpc_conn_pool_size = 1\n")
    complaint = "rpc_conn_pool_size must be at least"

    agent.signal(signal.SIGHUP)
    wait.until(lambda: complaint in agent.output, what="the refusal")
    site.boot().assert_served()
    assert agent.children(WORKER) == [worker]
    level, message = ctl.findings(*files)["config"]
    assert (level, complaint in message) == ("error", True)
    second = site.launch()
    assert (second.popen.wait(30), complaint in second.output) == (78, True)


def test_ctl_finds_the_agent_whatever_else_is_wrong_with_its_files(site):
    site.start()
    site.configure(metadata_workers="many", transport_url="nonsense", report_interval="5 # often")
    files = ("--config-file", site.config)
    assert ctl.data("status", *files)["ok"]
    for command in ["networks"], ["offer", "some-port"], ["resync"]:
        assert f"{site.folder}/metadata-proxy.dhcp" in ctl.data(*command, *files)["error"]
    assert ctl.findings(*files)["config"][0] == "error"
