"""The last step of `explain`: ask Nova as the guest's instance.

The request is for the list of versions under /openstack. Nova checks the signature, the instance
and its project before it answers that, and the reply holds nothing of the guest's. The request
bypasses the guests' listener, so it does not count as the guest's own.
"""

import time
import uuid

from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.identity import InstanceNotFound, check_ids
from metadata_proxy.model.port import Port
from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.protocols.metadata.nova_client import TEMPORARY, NovaClient, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable

NAME = "nova"

_SECONDS = 5
_OUTAGE_FIX = "restore Nova's metadata API; its log, or `metadata-proxy-ctl check`, may say more"


def ask(nova: NovaClient, port: Port) -> Step:
    address = port.fixed_ips[0].address if port.fixed_ips else "::"
    request_id = f"req-{uuid.uuid4()}"
    request = NovaRequest(
        "GET", "/openstack", b"", port.device_id, port.project_id, address, request_id
    )
    deadline = time.monotonic() + _SECONDS
    try:
        check_ids(port.id, port.device_id, port.project_id)
        status = nova.ask_once(request, _SECONDS).status
        if status not in TEMPORARY:  # Any web server could have given this status.
            nova_check.check_api(nova, deadline - time.monotonic())
    except InstanceNotFound as error:
        return Step(NAME, "broken", str(error), "attach the port to its instance again")
    except nova_check.NovaMisconfigured as error:
        detail, _, fix = error.reason.partition("; ")
        return Step(NAME, "broken", detail, fix)
    except Unavailable as error:
        return Step(NAME, "broken", f"Nova is unreachable: {error.reason}", _OUTAGE_FIX)
    return _judge(status, port, request_id)


def _judge(status: int, port: Port, request_id: str) -> Step:
    if status == 200:
        return Step(NAME, "ok", "Nova answers 200 for the instance")
    if status == 403:
        fix = "copy [neutron] metadata_proxy_shared_secret from nova.conf, and reload the agent"
        return Step(NAME, "broken", "Nova refuses the shared secret (403)", fix)
    if status == 404:
        detail = f"Nova knows no instance {port.device_id} in project {port.project_id} (404)"
        fix = "compare these with `openstack server show`, and check nova_metadata_host's cell"
        return Step(NAME, "broken", detail, fix)
    return Step(NAME, "broken", f"Nova is failing: status {status} for {request_id}", _OUTAGE_FIX)
