"""`explain WHAT`: find the port that a ticket names, and have the workers check its whole path."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl import access, dhcp
from metadata_proxy.ctl.outcome import Failure, Outcome, table
from metadata_proxy.model import port_reference
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.monitoring.health import status

# In the order in which a booting guest meets them.
_SERVICES = ("dhcp", "metadata")
# Longer than the workers' own deadline for a private route.
_ANSWER_SECONDS = 12
_START_FIX = "start it, or give this command the agent's --config-file"

_PortFields = Mapping[str, Any]


class _Walk:
    """One run of the command. It asks every service that listens, whichever master runs it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sockets: dict[str, Path] = {}
        self.ports: dict[str, _PortFields] = {}
        self.local: set[str] = set()
        self.more = False
        self.steps: list[Step] = []

    @property
    def is_broken(self) -> bool:
        return any(step.result == "broken" for step in self.steps)

    def _ask(self, service: str, route: str, body: object) -> Any:
        """Return the service's answer, after taking its steps. Raises NotListening."""
        path = self._settings.private_folder(service) / status.SOCKET
        try:
            reply = access.ask_agent(path, route, _ANSWER_SECONDS, body)
        except access.NoAnswer as error:
            fix = "run `metadata-proxy-ctl status`; after an upgrade, restart the agent"
            reply = {"steps": [asdict(Step("agent", "broken", str(error), fix))]}
        self._sockets[service] = path
        self.steps += [Step(**each) for each in reply.get("steps", ())]
        return reply

    def find(self, what: str) -> None:
        for service in _SERVICES:
            try:
                found = self._ask(service, "/find", {"what": what})
            except access.NotListening:
                continue
            if self.is_broken:
                return
            self.ports |= {port["id"]: port for port in found["ports"]}
            self.local.update(found["local"])
            self.more |= found["more"]
        # "metadata" alone is also the default of `services`, so it does not show what should run.
        expected = {*self._settings.services} if "dhcp" in self._settings.services else set()
        if not self._sockets:
            detail = f"no agent is running with state_path {self._settings.state_path}"
            self.steps.append(Step("agent", "broken", detail, _START_FIX))
        elif missing := expected - self._sockets.keys():
            detail = f"the {missing.pop()} service is not running"
            self.steps.append(Step("agent", "broken", detail, _START_FIX))

    def check(self, port: _PortFields) -> None:
        for service in [*self._sockets]:
            earlier = [asdict(step) | {"offer": None} for step in self.steps]
            self._ask(service, "/explain", {"port": port, "earlier": earlier})
            if self.is_broken:
                return
        if "metadata" not in self._sockets:
            detail = "this node does not run the metadata service"
            self.steps.append(Step("metadata", "skipped", detail))


def run(settings: Settings, what: str) -> Outcome:
    try:
        reference = port_reference.parse(what)
    except ValueError as error:
        raise Failure(str(error)) from None
    walk = _Walk(settings)
    walk.find(what)
    ports = sorted(walk.ports.values(), key=lambda p: (p["id"] not in walk.local, p["id"]))
    if not walk.is_broken:
        if len(ports) == 1:
            walk.check(ports[0])
        else:
            walk.steps.append(_no_single_port(what, reference, len(ports), more=walk.more))
    matches = [_summary(port, is_local=port["id"] in walk.local) for port in ports]
    offer = next((dhcp.with_names(step.offer) for step in walk.steps if step.offer), None)
    data = {
        "matches": matches,
        "more_matches": walk.more,
        "steps": [{k: v for k, v in asdict(s).items() if k != "offer"} for s in walk.steps],
        "offer": offer,
    }
    return Outcome(not walk.is_broken, data, [*_match_lines(matches), *_step_lines(walk.steps)])


def _no_single_port(
    what: str, reference: port_reference.PortReference, count: int, *, more: bool
) -> Step:
    if count:
        detail = f"{'more than ' * more}{count} ports match {what}"
        return Step("match", "broken", detail, "run this command again with one port's id")
    if reference.id_prefix:
        detail = f"no port that this node has met matches {what}"
        return Step("match", "broken", detail, "give the port's full id, address or MAC")
    fix = "look the guest up with `openstack port list --server`; a floating IP is not searched"
    return Step("match", "broken", f"no port in Neutron matches {what}", fix)


def _summary(port: _PortFields, *, is_local: bool) -> dict[str, Any]:
    return {
        "port": port["id"],
        "instance": port["device_id"],
        "project": port["project_id"],
        "network": port["network_id"],
        "mac": port["mac"],
        "addresses": [ip["address"] for ip in port["fixed_ips"]],
        "host": port["host"],
        "local": is_local,
    }


def _match_lines(matches: Sequence[Mapping[str, Any]]) -> list[str]:
    if not matches:
        return []
    texts = [
        {
            **each,
            "addresses": ", ".join(each["addresses"]),
            "local": "yes" if each["local"] else "no",
        }
        for each in matches
    ]
    if len(texts) == 1:
        keys = "port", "instance", "project", "network", "mac", "addresses"
        return [*table([(key, texts[0][key] or "-") for key in keys]), ""]
    keys = "port", "instance", "network", "addresses", "host", "local"
    rows = [[each[key] or "-" for key in keys] for each in texts]
    return [*table([[key.upper() for key in keys], *rows]), ""]


def _step_lines(steps: Sequence[Step]) -> list[str]:
    rows: list[tuple[str, str, str]] = []
    for step in steps:
        rows.append((step.result, step.step, step.detail))
        if step.offer:
            offered = table(dhcp.offer_rows(dhcp.with_names(step.offer)))
            rows += [("", "", f"  {line}") for line in offered]
        if step.fix:
            rows.append(("", "fix", step.fix))
    return table(rows)
