"""Connections for the subcommands: to the running agent's private socket, and to Neutron."""

from pathlib import Path
from typing import Any

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.outcome import Failure
from metadata_proxy.http import unix
from metadata_proxy.sources.neutron.client import RpcClient

CALL_SECONDS = 8


class NotListening(Failure):
    """The service is not running."""


class NoAnswer(Failure):
    """The service listens, but gave no usable answer in time."""


def ask_agent(path: Path, route: str, timeout: float, post: object = None) -> Any:
    try:
        return unix.ask(path, route, timeout, post)
    except PermissionError:
        raise Failure(f"{path} is private; run this as root or as the agent's user") from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotListening(
            f"no agent is listening in {path.parent}; start it, or give this command the same "
            "--config-file and --services"
        ) from None
    except OSError as error:
        raise NoAnswer(f"the agent did not answer on {path}: {error}; see its log") from None


def connect(settings: Settings) -> RpcClient:
    # Several of these commands may run at once, so each needs a reply queue with a random name.
    settings.conf.set_override("use_queue_manager", False, "oslo_messaging_rabbit")
    return RpcClient(settings.conf, "ctl")
