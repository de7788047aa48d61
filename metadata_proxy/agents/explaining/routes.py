"""The routes for `explain` on a service's private socket. Neither changes anything.

POST /find      {"what": TEXT, "local_address": BOOL}
                -> {"ports": [...], "local": [ID, ...], "more": BOOL, "outage": STEP or null,
                    "metadata_socket": PATH or "", "source": PEER}
POST /explain   {"port": one of those, "earlier": [STEP, ...]} -> {"steps": [STEP, ...]}

With `local_address`, TEXT is an IP address and only local ports are searched. `outage` is set if
the source could not be searched, and the ports then come from the last sync.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import webob

from metadata_proxy.agents.explaining import search, steps
from metadata_proxy.http.routes import Handler, json_reply
from metadata_proxy.model import port_reference
from metadata_proxy.model.diagnosis import Explainer, Step
from metadata_proxy.model.port import FixedIp, Port
from metadata_proxy.model.port_source import PortFinder
from metadata_proxy.runtime.upstream_health import Unavailable

_RESTORE = "restore the broker and Neutron; `metadata-proxy-ctl check` tests both"
# The names of the peers under OVN and Calico, and of the steps that report their outages.
_SOUTHBOUND, _ETCD = "southbound", "etcd"


def explain_routes(
    explainer: Explainer, finder: PortFinder, metadata_socket: str = "", source: str = ""
) -> dict[str, Handler]:
    """`metadata_socket` is where a network node's DHCP service sends guests' requests.

    `source` is the peer that a DHCP service's `finder` searches.
    """

    def find(request: webob.Request) -> webob.Response:
        body = request.json_body
        reference = port_reference.parse(body["what"])
        found, outage = _find(reference, explainer, finder, is_local=body["local_address"])
        extras = {"outage": outage and asdict(outage), "metadata_socket": metadata_socket}
        return json_reply(asdict(found) | extras | {"source": source})

    def explain(request: webob.Request) -> webob.Response:
        body = request.json_body
        earlier = [Step(**each) for each in body["earlier"]]
        checked = _until_broken(_path(explainer, _port(body["port"]), earlier, source))
        return json_reply({"steps": list(map(asdict, checked))})

    return {"POST /find": find, "POST /explain": explain}


def _find(
    reference: port_reference.PortReference,
    explainer: Explainer,
    finder: PortFinder,
    *,
    is_local: bool,
) -> tuple[search.PortMatches, Step | None]:
    """Return the matches, and a step for the outage if the source could not be searched."""
    started = time.monotonic()
    try:
        if is_local:
            return search.find_local_address(reference.address, explainer, finder), None
        return search.find(reference, explainer, finder), None
    except Unavailable as error:
        # The RPC client's timer may end a moment before the search's own deadline.
        has_timed_out = time.monotonic() - started > 0.9 * search.SECONDS
        found, step = search.find_in_last_sync(reference, explainer), _outage(error)
        if found.ports:
            step = replace(step, result="unknown", detail=f"using the last sync, as {step.detail}")
        elif has_timed_out and reference.address and not is_local and error.peer != _ETCD:
            detail = f"the search of the whole cloud for {reference.address} timed out: {error}"
            fix = (
                "many ports may have this address, so give the guest's MAC, or its port's or "
                f"instance's id; if that fails too, {_RESTORE}"
            )
            step = replace(step, detail=detail, fix=fix)
        return found, step


def _port(fields: Mapping[str, Any]) -> Port:
    return replace(Port(**fields), fixed_ips=tuple(FixedIp(**ip) for ip in fields["fixed_ips"]))


def _path(explainer: Explainer, port: Port, earlier: Sequence[Step], source: str) -> Iterator[Step]:
    # Calico's endpoints have neither a status nor an admin state.
    if source != _ETCD and not any(step.step == "port" for step in earlier):
        # Only a search reads a port's status from the southbound database.
        yield steps.port_state(port, has_status=all(s.step != _SOUTHBOUND for s in earlier))
    yield from explainer.steps(port, earlier)


def _until_broken(path: Iterator[Step]) -> Iterator[Step]:
    try:
        for step in path:
            yield step
            if step.result == "broken":
                return
    except Unavailable as error:
        yield _outage(error)


def _outage(error: Unavailable) -> Step:
    if error.peer == _SOUTHBOUND:
        detail = f"the agent cannot search the southbound database: {error.reason}"
        fix = "restore that database; `metadata-proxy-ctl check` tests each of its servers"
        return Step(_SOUTHBOUND, "broken", detail, fix)
    if error.peer == _ETCD:
        fix = "restore etcd; `metadata-proxy-ctl check calico-dhcp-agent` tests each of its servers"
        return Step(_ETCD, "broken", f"the agent cannot search etcd: {error.reason}", fix)
    return Step("neutron", "broken", f"the agent cannot search Neutron's ports: {error}", _RESTORE)
