"""Tell a service that has stopped from one that this node does not run.

Each service may have a unit and config files of its own, so `services` alone cannot tell.
"""

import os
from dataclasses import replace
from pathlib import Path

from metadata_proxy.config.settings import Settings
from metadata_proxy.http import unix
from metadata_proxy.model.constants import CALICO, OVN_SERVICE
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.monitoring.health import service as health

START_FIX = "start it, or give this command the agent's --config-file"
RESTART_FIX = "run `metadata-proxy-ctl status`; after an upgrade, restart the agent"


def with_found_service(settings: Settings) -> Settings:
    """Choose the OVN service or Calico mode if no service is named, and this node runs that.

    Their units and their stock names select them, so their files seldom do.
    """

    def listens(service: str) -> bool:
        return unix.has_listener(settings.private_folder(service) / health.SOCKET)

    if settings.is_set("services"):
        return settings
    if not os.path.isdir(settings.private_folder(OVN_SERVICE)):
        if listens("metadata") or not os.path.isdir(settings.private_folder("dhcp") / CALICO):
            return settings
        settings.conf.set_default("dhcp_mode", CALICO)
        return replace(settings, services=("dhcp",))
    is_ovn = not listens("metadata") and (listens(OVN_SERVICE) or not listens("dhcp"))
    return replace(settings, services=(OVN_SERVICE,)) if is_ovn else settings


def runs_in_dhcp_worker(settings: Settings, service: str) -> bool:
    """Whether the running DHCP service provides `service` too, as with serve_routers = false.

    The agent is asked, because this command may have been given none of its config files.
    """
    try:
        overview = unix.ask(settings.private_folder("dhcp") / health.SOCKET, "/overview", 5)
    except OSError:
        return False
    return service in overview.get("services", ()) and service not in overview["heartbeat_age"]


def is_configured(settings: Settings, service: str) -> bool:
    # "metadata" alone is also the default of `services`, so it does not show what should run.
    is_named = "dhcp" in settings.services and service in settings.worker_services
    return is_named and not runs_in_dhcp_worker(settings, service)


def judge(
    settings: Settings, service: str, metadata_socket: Path, *, has_proxy: bool = False
) -> Step:
    """Return the step for a service that does not listen on its private socket.

    `has_proxy` says that this node's DHCP service sends the guest's requests to `metadata_socket`.
    """
    if runs_in_dhcp_worker(settings, service):
        return Step(service, "skipped", "serve_routers is false, so no metadata workers run")
    stopped = f"the {service} service is not running"
    if is_configured(settings, service):
        return Step("agent", "broken", stopped, START_FIX)
    if service == "metadata":
        try:
            if unix.is_listening(metadata_socket):
                detail = f"another agent, such as Neutron's own, listens on {metadata_socket}"
                return Step(service, "skipped", detail)
        except PermissionError:
            detail = f"{stopped}, and this user may not connect to {metadata_socket}"
            return Step(service, "unknown", detail, "run this command as root")
        if has_proxy:
            detail = f"{stopped}, and nothing listens on {metadata_socket}"
            return Step("agent", "broken", detail, "start the metadata service")
    # A master makes this folder when it starts, and leaves it when it stops.
    if (folder := settings.private_folder(service)).is_dir():
        fix = f"start it; if this node no longer uses it, remove {folder}"
        return Step("agent", "broken", f"{stopped}, although it has run on this node", fix)
    return Step(service, "skipped", f"this node does not run metadata-proxy's {service} service")
