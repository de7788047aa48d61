"""`explain WHAT`: find the port that a ticket names, and have the workers check its whole path."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl import absent_service, access, dhcp
from metadata_proxy.ctl.outcome import Failure, Outcome, table
from metadata_proxy.model import port_reference
from metadata_proxy.model.constants import CALICO_AGENT, OVN_SERVICE
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.monitoring.health import status

# In the order in which a booting guest meets them.
_SERVICES = ("dhcp", "metadata")
# Longer than the workers' own deadline for a private route.
_ANSWER_SECONDS = 12

_PortFields = Mapping[str, Any]


class _Walk:
    """One run of the command. It asks every service that listens, whichever master runs it.

    The OVN service is asked alone: a DHCP service beside it serves only a few of its guests.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.is_ovn = OVN_SERVICE in settings.services
        self.is_calico = False  # Known once the DHCP service has answered.
        self._running: list[str] = []
        self._outages: list[Step] = []
        self._metadata_socket = Path()  # The DHCP service states it.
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
            step = Step("agent", "broken", str(error), absent_service.RESTART_FIX)
            reply = {"steps": [asdict(step)]}
        self.steps += [Step(**each) for each in reply.get("steps", ())]
        return reply

    def find(self, what: str, *, is_address: bool) -> None:
        """Collect the matching ports. An address is searched among the local ports first."""
        self._search(what, [OVN_SERVICE] if self.is_ovn else _SERVICES, local_address=is_address)
        if not self.is_broken:
            self._require_services()
        if is_address and not self.is_broken:
            if self.ports:
                detail = f"only local ports were searched; guests elsewhere may also have {what}"
                self.steps.append(Step("match", "ok", detail))
            elif not self._outages:
                # Every service would get the same ports from Neutron, so one search is enough.
                self._search(what, self._running[:1], local_address=False)
        if self._outages and not self.is_broken:
            outage = min(self._outages, key=lambda step: step.result == "broken")
            self.steps.append(replace(outage, result="unknown") if self.ports else outage)

    def _search(self, what: str, services: Sequence[str], *, local_address: bool) -> None:
        for service in services:
            try:
                found = self._ask(service, "/find", {"what": what, "local_address": local_address})
            except access.NotListening:
                if service not in self._running:
                    continue
                self.steps.append(_has_stopped(service))
            if self.is_broken:
                return
            if service not in self._running:
                self._running.append(service)
            self.ports |= {port["id"]: port for port in found["ports"]}
            self.local.update(found["local"])
            self.more |= found["more"]
            self.is_calico |= found.get("source") == "etcd"
            if found["outage"]:
                self._outages.append(Step(**found["outage"]))
            if found["metadata_socket"]:
                self._metadata_socket = Path(found["metadata_socket"])

    def _require_services(self) -> None:
        """Add a step for an absent service. The metadata service's usually waits for `check`."""
        if not self._running:
            detail = f"no agent is running with state_path {self._settings.state_path}"
            self.steps.append(Step("agent", "broken", detail, absent_service.START_FIX))
        elif self.is_ovn or self.is_calico:
            return
        elif "dhcp" not in self._running:
            self._note_absent("dhcp")
        elif "metadata" not in self._running and absent_service.is_configured(
            self._settings, "metadata"
        ):
            self._note_absent("metadata")

    def _note_absent(self, service: str) -> None:
        results = {step.step: step.result for step in self.steps}
        if "nova" in results:
            detail = "no metadata service runs, and in host mode this guest needs none"
            step = Step("agent", "skipped", detail)
        else:
            step = absent_service.judge(
                self._settings,
                service,
                self._metadata_socket,
                has_proxy=results.get("proxy") == "ok",
            )
        self.steps.append(step)

    def check(self, port: _PortFields) -> None:
        for service in self._running:
            earlier = [asdict(step) | {"offer": None} for step in self.steps]
            try:
                self._ask(service, "/explain", {"port": port, "earlier": earlier})
            except access.NotListening:
                self.steps.append(_has_stopped(service))
            if self.is_broken:
                return
        if not (self.is_ovn or self.is_calico) and "metadata" not in self._running:
            self._note_absent("metadata")


def _has_stopped(service: str) -> Step:
    detail = f"the {service} service stopped while this command ran"
    return Step("agent", "broken", detail, "start it, and run this command again")


def run(settings: Settings, what: str) -> Outcome:
    try:
        reference = port_reference.parse(what)
    except ValueError as error:
        raise Failure(str(error)) from None
    walk = _Walk(settings)
    walk.find(what, is_address=bool(reference.address))
    ports = sorted(walk.ports.values(), key=lambda p: (p["id"] not in walk.local, p["id"]))
    if not walk.is_broken:
        if len(ports) == 1:
            walk.check(ports[0])
        elif walk.is_ovn and not ports:
            walk.steps.append(_not_in_ovn(what, reference))
        elif walk.is_calico and not ports:
            walk.steps.append(_not_in_etcd(what, reference))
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
        how_many = f"more than {count}" if more else str(count)
        detail = f"{how_many} ports match {what}"
        return Step("match", "broken", detail, "run this command again with one port's id")
    if reference.id_prefix:
        detail = f"no port on this node matches {what}, and Neutron cannot search by part of an id"
        return Step("match", "broken", detail, "give the port's full id, address or MAC")
    fix = "look the guest up with `openstack port list --server`; a floating IP is not searched"
    return Step("match", "broken", f"no port in Neutron matches {what}", fix)


def _not_in_ovn(what: str, reference: port_reference.PortReference) -> Step:
    lag = "if Neutron has the port, check that ovn-northd runs"
    if reference.full_id:
        fix = f"look the guest up with `openstack port list --server`; {lag}"
        return Step("match", "broken", f"no port in the southbound database matches {what}", fix)
    detail = f"the southbound database has no port of this node that matches {what}"
    fix = f"give the port's or the instance's full id, which is searched in the whole cloud; {lag}"
    return Step("match", "broken", detail, fix)


def _not_in_etcd(what: str, reference: port_reference.PortReference) -> Step:
    check = f"`metadata-proxy-ctl check {CALICO_AGENT}` lists the taps that have no usable endpoint"
    if reference.full_id:
        return Step("match", "broken", f"no usable endpoint in etcd matches {what}", check)
    fix = f"give the port's or the instance's full id, which is searched on all hosts; {check}"
    return Step("match", "broken", f"no usable endpoint of this host matches {what}", fix)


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
