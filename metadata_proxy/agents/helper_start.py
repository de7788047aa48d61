"""Start a worker that has a privileged helper and is the only one to change the node."""

from collections.abc import Callable

from metadata_proxy.agents.worker_locks import WorkerLocks
from metadata_proxy.agents.worker_spec import WorkerContext
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings
from metadata_proxy.http.server import WorkerApp
from metadata_proxy.privileged import helper, helper_usage
from metadata_proxy.runtime import kernel

# The locks' files stay open, and so locked, until the process ends.
_held_locks: list[WorkerLocks] = []


def check_kernel() -> None:
    if reason := kernel.unsupported():
        raise ConfigError(reason)


def prepare(
    settings: Settings,
    service: str,
    prepare_agent: Callable[[WorkerContext, WorkerLocks], Callable[[], WorkerApp]],
    context: WorkerContext,
) -> Callable[[], WorkerApp]:
    """Do the work of `WorkerSpec.prepare`. `prepare_agent` has the master's privileges.

    A worker that has a hand-over starts beside the previous one, and acquires the locks itself.
    """
    _held_locks.append(locks := WorkerLocks(settings.private_folder(service)))
    # If the helper kept the worker's lock, the next worker could never start and end it.
    close_in_helper: list[helper.Closeable] = [*context.listeners.values(), locks.file]
    if context.handover:
        close_in_helper.append(context.handover)
    else:
        locks.wait_for_worker()
    connection = helper.launch(settings.conf.agent.root_helper or "", close_in_helper)
    build_app = prepare_agent(context, locks)

    def attach_and_build() -> WorkerApp:
        helper.attach(connection, locks.helpers_path)
        if not context.handover:
            locks.acquire()
        helper_usage.start_recording()
        return build_app()

    return attach_and_build
