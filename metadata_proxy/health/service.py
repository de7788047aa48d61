"""The health listener: read-only routes, from a process that no guest's request can hold up."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path

import webob

from metadata_proxy.health.checks import Checks, Failing
from metadata_proxy.web.routes import Routes, json_reply
from metadata_proxy.web.server import Door, Service

_DEADLINE_SECONDS = 15


def verdict(failing: Failing) -> webob.Response:
    return json_reply({"ok": not failing, "failing": failing}, 503 if failing else 200)


def open_folders(folders: Mapping[str, Path]) -> dict[str, Path]:
    """Paths that keep working after root gives up its right to pass through others' folders."""
    return {
        service: Path(f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}")
        for service, folder in folders.items()
    }


def build(folders: Mapping[str, Path], listeners: Mapping[str, socket.socket]) -> Service:
    checks = Checks(folders)
    routes = Routes(
        {
            "GET /livez": lambda _: verdict(checks.live()),
            "GET /readyz": lambda _: verdict(checks.ready()),
        }
    )
    return Service([Door(each, routes, 16, _DEADLINE_SECONDS) for each in listeners.values()])
