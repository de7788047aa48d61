"""The `metadata-proxy` command."""

import functools
import gc
import os
import resource
import signal
import sys
from pathlib import Path

from metadata_proxy.agents.network import stock_agent
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings
from metadata_proxy.master import roles
from metadata_proxy.master.arbiter import Master
from metadata_proxy.master.children import SharedResources
from metadata_proxy.master.listeners import AlreadyInUse, Listeners, lock_state_dir
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.health.processes import ProcessList
from metadata_proxy.monitoring.logs import channel
from metadata_proxy.runtime import kernel, scoreboard, systemd


def _check_node_for_dhcp(settings: Settings) -> None:
    if reason := kernel.unsupported():
        raise ConfigError(reason)
    if settings.host_mode:  # It shares no file or namespace with a central agent.
        return
    if pids := stock_agent.conflicting(settings.state_path, Path(settings.conf.dhcp_confs)):
        raise AlreadyInUse(
            f"{stock_agent.NAME} is running as pid {', '.join(map(str, pids))}, on the same "
            "state_path or dhcp_confs; stop it first"
        )


def main() -> None:
    # logrotate may send these at any time, and by default they would end us.
    for number in signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    started_as = Path(sys.argv[0]).name
    program = started_as if started_as in STOCK_NAMES.values() else "metadata-proxy"
    read = functools.partial(roles.read, sys.argv[1:], program)
    listeners = Listeners(systemd.inherited_listeners())
    try:
        process_plan = read()
        settings = process_plan.settings
        if "dhcp" in settings.services:
            _check_node_for_dhcp(settings)
        state_locks = [
            lock_state_dir(settings.private_folder(service)) for service in settings.services
        ]
        for role in process_plan.roles:
            role.preflight()
        listeners.open(process_plan.addresses)
    except ConfigError as error:
        listeners.close()
        print(f"{program}: {error}", file=sys.stderr)
        # systemd tries again after any status but that of a bad config.
        sys.exit(1 if isinstance(error, AlreadyInUse) else os.EX_CONFIG)

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    board = scoreboard.create()
    scoreboard.attach(board, row=0)
    shared = SharedResources(
        os.getpid(), *channel.create(), board, ProcessList(), listeners.sockets, state_locks
    )
    # Collecting would write to, and so copy, the pages that children share with us.
    gc.freeze()
    Master(process_plan, read, listeners, shared).run()
