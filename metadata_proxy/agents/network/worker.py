"""Describes the network agent's worker, the DHCP worker of dnsmasq mode, to the master."""

import dataclasses
import functools
import os

from metadata_proxy.agents import dhcp_service
from metadata_proxy.agents.network import settings as network_settings
from metadata_proxy.agents.network.agent import NetworkAgent
from metadata_proxy.agents.network.dnsmasq import preflight
from metadata_proxy.agents.network.dnsmasq.driver import DnsmasqDriver
from metadata_proxy.agents.network.node_check import check_node
from metadata_proxy.agents.neutron_peer import NeutronPeer
from metadata_proxy.agents.worker_spec import WorkerContext, WorkerSpec
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.privileged import daemons


def spec(settings: Settings) -> WorkerSpec:
    dnsmasq_settings = network_settings.parse(settings.conf)

    def test_daemons(as_root: preflight.TestAsRoot | None = None) -> None:
        if problems := preflight.problems(dnsmasq_settings, as_root):
            raise ConfigError("; ".join(problems))

    def build(context: WorkerContext) -> WorkerApp:
        neutron = NeutronPeer(settings, context)
        # Outside a reload the worker must start regardless, to look after the running daemons.
        if context.reload_pending:
            test_daemons(daemons.test_dnsmasq)
        driver = DnsmasqDriver(dnsmasq_settings, settings.host)
        agent = NetworkAgent(settings, dnsmasq_settings, neutron.client, driver)
        agent.start()
        return dhcp_service.build(settings, neutron, agent, context.listeners["status"])

    return dataclasses.replace(
        dhcp_service.worker_spec(settings, lambda locks: build),
        # No guest's packet reaches this worker, and root must replace files that other users own.
        keeps_privileges=os.geteuid() == 0,
        check_node=functools.partial(check_node, settings),
        preflight=test_daemons,
    )
