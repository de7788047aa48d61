"""`explain`: resolve a guest's address to its port and instance, using the workers' own lookup."""

import time
import uuid

from metadata_proxy.agents.metadata.port_lookup import PortLookup
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl import access
from metadata_proxy.ctl.outcome import Failure, Outcome, table
from metadata_proxy.model.constants import CALICO
from metadata_proxy.model.identity import InstanceNotFound
from metadata_proxy.protocols.metadata import haproxy_headers
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.port_finder import NeutronPortFinder


def run(settings: Settings, network: str | None, router: str | None, address: str) -> Outcome:
    if not settings.uses_broker:
        mode = "Calico mode" if settings.mode == CALICO else "the OVN service"
        raise Failure(
            f"--network and --router do not apply to {mode}, which identifies a guest by "
            f"its port; run `metadata-proxy-ctl explain {address}` on the guest's host"
        )
    named = {
        haproxy_headers.NETWORK: network,
        haproxy_headers.ROUTER: router,
        haproxy_headers.FORWARDED: address,
    }
    try:
        guest = haproxy_headers.parse(
            {name: value for name, value in named.items() if value is not None}
        )
        identity = (
            PortLookup(NeutronPortFinder(access.connect(settings)))
            .identify(guest, f"req-{uuid.uuid4()}", time.monotonic() + access.CALL_SECONDS)
            .result()
        )
    except haproxy_headers.MalformedRequest as error:
        return _refused(400, error)
    except InstanceNotFound as error:
        return _refused(404, error)
    except Unavailable as error:
        raise Failure(f"the lookup failed ({error}); try `metadata-proxy-ctl check`") from None
    found = {
        "port": identity.port_id,
        "network": identity.network_id,
        "instance": identity.instance_id,
        "project": identity.project_id,
    }
    return Outcome(True, found, table(list(found.items())))


def _refused(status: int, why: Exception) -> Outcome:
    return Outcome(False, {"status": status, "why": str(why)}, [f"{status}: {why}"])
