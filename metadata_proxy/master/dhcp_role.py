"""The DHCP worker: what it does with the master's privileges, and what it runs afterwards."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import stevedore

from metadata_proxy.agents import dhcp_service, metadata_settings
from metadata_proxy.agents.network import settings as dnsmasq_settings
from metadata_proxy.agents.network.agent import NetworkAgent
from metadata_proxy.agents.network.dnsmasq import preflight
from metadata_proxy.config import accounts
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.master.children import Child, Role, WsgiWorker
from metadata_proxy.master.listeners import ListenAddress
from metadata_proxy.model.account import Account
from metadata_proxy.monitoring.health import status
from metadata_proxy.privileged import daemons
from metadata_proxy.sources.neutron.client import RpcClient

LOG = logging.getLogger(__name__)

# Runs with the master's privileges. The function that it returns runs without.
Prepare = Callable[[Child], Callable[[RpcClient], WorkerApp]]


def role(settings: Settings, title: str) -> Role:
    conf, account = settings.conf, None
    if settings.host_mode and (conf.metadata_proxy_user or conf.metadata_proxy_group):
        account = accounts.find(conf.metadata_proxy_user, conf.metadata_proxy_group)
    for_mode = _for_host(settings, account) if settings.host_mode else _for_dnsmasq(settings)

    def prepare(child: Child) -> Callable[[], WorkerApp]:
        child.shared.processes.close()
        attach_helper = dhcp_service.start_helper(settings, list(child.listeners.values()))
        assemble = for_mode(child)

        def build() -> WorkerApp:
            attach_helper()
            return assemble(RpcClient(conf, dhcp_service.NAME))

        return build

    return Role(
        dhcp_service.NAME,
        title,
        WsgiWorker,
        singleton=True,
        addresses={
            "status": ListenAddress(settings.private_folder(dhcp_service.NAME) / status.SOCKET)
        },
        prepare=prepare,
        account=account,
        # With dnsmasq no guest's packet reaches it, and root must replace files that others own.
        privileged=os.geteuid() == 0 and not settings.host_mode,
        preflight=functools.partial(_test_daemons, settings),
    )


def _test_daemons(settings: Settings, as_root: preflight.TestAsRoot | None = None) -> None:
    if settings.host_mode:
        return
    if found := preflight.problems(dnsmasq_settings.parse(settings.conf), as_root):
        raise ConfigError("; ".join(found))


def _for_dnsmasq(settings: Settings) -> Prepare:
    own = dnsmasq_settings.parse(settings.conf)

    def assemble(child: Child, client: RpcClient) -> WorkerApp:
        # Any other worker must start even so, to look after the daemons that are running.
        if child.on_trial:
            _test_daemons(settings, daemons.test_dnsmasq)
        agent = NetworkAgent(settings, own, client)
        return dhcp_service.build(settings, client, agent, child.listeners["status"])

    return lambda child: lambda client: assemble(child, client)


def _for_host(settings: Settings, account: Account | None) -> Prepare:
    # dnspython is large, and only this mode needs it.
    from metadata_proxy.agents.compute import settings as host_settings
    from metadata_proxy.agents.compute.agent import ComputeAgent

    # As another user, the worker may be unable to read the installation.
    stevedore.DriverManager("oslo.messaging.executors", "threading")
    own = host_settings.parse(settings.conf)
    local = metadata_settings.parse(settings.conf) if "metadata" in settings.services else None

    def prepare(child: Child) -> Callable[[RpcClient], WorkerApp]:
        folder = _own_folder(settings.private_folder(dhcp_service.NAME) / "host", account)

        def assemble(client: RpcClient) -> WorkerApp:
            agent = ComputeAgent(settings, own, local, client, folder)
            listener = child.listeners["status"]
            return dhcp_service.build(
                settings, client, agent, listener, agent.http_listeners, agent.stop, agent.problems
            )

        return assemble

    return prepare


def _own_folder(path: Path, account: Account | None) -> Path | None:
    """A name for the folder that still works after the worker has changed user.

    Nothing is written unless it has to be, since the disk may be read-only, full or frozen.
    """
    try:
        if not path.exists():
            path.mkdir(0o700)
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        LOG.error("Cannot open %s, so guests are served from Neutron alone: %s", path, error)
        return None
    if os.geteuid() == 0:
        uid = account.uid if account else 0
        # If this fails, so does the next load or save, which is logged.
        with contextlib.suppress(OSError):
            for name in ".", *os.listdir(folder):
                if os.stat(name, dir_fd=folder, follow_symlinks=False).st_uid != uid:
                    os.chown(name, uid, -1, dir_fd=folder, follow_symlinks=False)
    return Path(f"/proc/self/fd/{folder}")
