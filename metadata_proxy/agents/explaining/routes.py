"""The routes for `explain` on a service's private socket. Neither changes anything.

POST /find      {"what": TEXT} -> {"ports": [...], "local": [ID, ...], "more": BOOL}, or {"steps"}
POST /explain   {"port": one of those, "earlier": [STEP, ...]} -> {"steps": [STEP, ...]}
"""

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


def explain_routes(explainer: Explainer, finder: PortFinder) -> dict[str, Handler]:
    def find(request: webob.Request) -> webob.Response:
        reference = port_reference.parse(request.json_body["what"])
        try:
            found = search.find(reference, explainer, finder)
        except Unavailable as error:
            return json_reply({"steps": [asdict(_outage(error))]})
        return json_reply(asdict(found))

    def explain(request: webob.Request) -> webob.Response:
        body = request.json_body
        earlier = [Step(**each) for each in body["earlier"]]
        checked = _until_broken(_path(explainer, _port(body["port"]), earlier))
        return json_reply({"steps": list(map(asdict, checked))})

    return {"POST /find": find, "POST /explain": explain}


def _port(fields: Mapping[str, Any]) -> Port:
    return replace(Port(**fields), fixed_ips=tuple(FixedIp(**ip) for ip in fields["fixed_ips"]))


def _path(explainer: Explainer, port: Port, earlier: Sequence[Step]) -> Iterator[Step]:
    if not earlier:
        yield steps.port_state(port)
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
    fix = "restore the broker and Neutron; `metadata-proxy-ctl check` tests both"
    return Step("neutron", "broken", f"the agent cannot search Neutron's ports: {error}", fix)
