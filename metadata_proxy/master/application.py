"""gunicorn's settings, all set here. Its config files, flags and environment are ignored."""

import logging
import os
from collections.abc import Callable
from typing import Any

from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

Hook = Callable[[Any, Any], None]


class _Log(Logger):  # type: ignore[misc]
    """Sends gunicorn's warnings and errors to our log. The master logs routine events itself."""

    def __init__(self, cfg: object) -> None:
        self.cfg = cfg
        self.error_log = logging.getLogger("gunicorn.error")

    def info(self, *args: object, **kwargs: object) -> None:
        pass

    def error(self, message: str, *args: object, **kwargs: object) -> None:
        # The master kills frozen children too, so this guess would mislead.
        super().error(message.removesuffix(" Perhaps out of memory?"), *args, **kwargs)

    debug = reopen_files = close_on_exec = info


class Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, pre_fork: Hook, child_exit: Hook) -> None:
        self._hooks = {"pre_fork": pre_fork, "child_exit": child_exit}
        super().__init__()

    def load_config(self) -> None:
        settings = {
            # The control socket would run a thread in the master.
            "control_socket_disable": True,
            "logger_class": _Log,
            "umask": 0o077,
            # A child's liveness file must not wait for a disk.
            "worker_tmp_dir": "/dev/shm" if os.access("/dev/shm", os.W_OK) else None,
            **self._hooks,
        }
        for name, value in settings.items():
            self.cfg.set(name, value)
