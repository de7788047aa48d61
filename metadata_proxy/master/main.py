"""The `metadata-proxy` command."""

import functools
import gc
import os
import resource
import signal
import sys
from pathlib import Path

from metadata_proxy.agents.worker_spec import AlreadyInUse
from metadata_proxy.config.files import ConfigError
from metadata_proxy.master import roles
from metadata_proxy.master.arbiter import Master
from metadata_proxy.master.children import SharedResources
from metadata_proxy.master.listeners import Listeners, lock_state_dir
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.health.processes import ProcessList
from metadata_proxy.monitoring.logs import channel
from metadata_proxy.runtime import scoreboard, systemd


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
        for worker in process_plan.workers:
            worker.check_node()
        state_locks = [
            lock_state_dir(settings.private_folder(service)) for service in settings.services
        ]
        for worker in process_plan.workers:
            worker.preflight()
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
