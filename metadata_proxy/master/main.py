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
from metadata_proxy.master import kept_sockets, process_plan
from metadata_proxy.master.arbiter import Master
from metadata_proxy.master.children import SharedResources
from metadata_proxy.master.listeners import Listeners, lock_state_dir
from metadata_proxy.model.constants import STOCK_PROGRAMS
from metadata_proxy.monitoring.health.process_list import ProcessList
from metadata_proxy.monitoring.logs import channel
from metadata_proxy.runtime import kernel, scoreboard, systemd


def main() -> None:
    # logrotate may send these at any time, and by default they would end us.
    for number in signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    started_as = Path(sys.argv[0]).name
    program = started_as if started_as in STOCK_PROGRAMS else "metadata-proxy"
    read = functools.partial(process_plan.read, sys.argv[1:], program)
    inherited, stored = systemd.inherited_descriptors()
    listeners, notifier = Listeners(inherited), systemd.SystemdNotifier()
    # If the store kept its copies, the sockets would outlive a crash and a change of namespace.
    for name in stored:
        notifier.remove_from_store(name)
    try:
        plan = read()
        settings = plan.settings
        kept = kept_sockets.for_roles(plan.handover_keys, stored)
        for worker in plan.workers:
            worker.check_node()
        state_locks = [
            lock_state_dir(settings.private_folder(service)) for service in settings.worker_services
        ]
        for worker in plan.workers:
            worker.preflight()
        listeners.open(plan.addresses)
    except ConfigError as error:
        listeners.close()
        print(f"{program}: {error}", file=sys.stderr)
        # systemd restarts the unit after any exit status except EX_CONFIG.
        sys.exit(1 if isinstance(error, AlreadyInUse) else os.EX_CONFIG)

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 2**16), hard_limit))
    board = scoreboard.create()
    scoreboard.attach(board, row=0)
    shared = SharedResources(
        os.getpid(), *channel.create(), board, ProcessList(), listeners.sockets, state_locks, kept
    )
    # Garbage collection would write to, and so copy, the pages shared with the children.
    gc.freeze()
    kernel.limit_malloc()
    kernel.trim_malloc()
    Master(plan, read, listeners, shared, notifier).run()
