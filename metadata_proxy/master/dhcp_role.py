"""The DHCP worker: what it does with the master's privileges, and what it runs afterwards."""

import os
from collections.abc import Callable

from metadata_proxy.config.settings import Settings
from metadata_proxy.dhcp import service
from metadata_proxy.dhcp import settings as dhcp_settings
from metadata_proxy.dhcp.dnsmasq.agent import DnsmasqAgent
from metadata_proxy.health import status
from metadata_proxy.master.children import Child, Role, WsgiWorker
from metadata_proxy.master.listeners import Address
from metadata_proxy.neutron.client import Client
from metadata_proxy.privileged import helper
from metadata_proxy.web.server import Service


def role(settings: Settings, title: str) -> Role:
    own = dhcp_settings.for_dnsmasq(settings.conf)

    def prepare(child: Child) -> Callable[[], Service]:
        child.estate.processes.close()
        connection = service.take_charge(settings, list(child.listeners.values()))

        def build() -> Service:
            helper.attach(connection)
            client = Client(settings.conf, service.NAME)
            agent = DnsmasqAgent(settings, own, client)
            return service.build(settings, client, agent, child.listeners["status"])

        return build

    return Role(
        service.NAME,
        title,
        WsgiWorker,
        singleton=True,
        addresses={"status": Address(settings.private_folder(service.NAME) / status.SOCKET)},
        prepare=prepare,
        # No guest's packet reaches it, and root must be able to replace files that others own.
        privileged=os.geteuid() == 0,
    )
