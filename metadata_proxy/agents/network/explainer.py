"""The network agent's steps of `explain`: from the guest's binding to its last lease."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Protocol

from metadata_proxy.agents.explaining import search, steps
from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.guest_status import ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER, Port
from metadata_proxy.model.port_source import PortFinder, PortQuery
from metadata_proxy.monitoring import activity
from metadata_proxy.privileged import interface_config, interface_drivers
from metadata_proxy.protocols.dhcp import policy


class NetworkReports(Protocol):
    """What the explainer reads from the network agent."""

    @property
    def runs_daemons(self) -> bool: ...

    def network_error(self, network_id: str) -> str: ...

    def offer(self, port_id: str) -> dict[str, object] | None: ...

    def last_leases(self, network: Network, ports: Mapping[str, Port]) -> dict[str, ServiceUse]: ...

    def silent_server(self, network_id: str, *, with_proxy: bool) -> str | None: ...


class NetworkExplainer:
    """Implements Explainer."""

    def __init__(
        self,
        agent: NetworkReports,
        state: DesiredState,
        finder: PortFinder,
        settings: DnsmasqSettings,
        host: str,
    ) -> None:
        self._agent, self._state, self._finder = agent, state, finder
        self._settings, self._host = settings, host

    def local_port_ids(self, prefix: str) -> list[str]:
        views = filter(None, map(self._state.view, self._state.networks()))
        return [key for view in views for key in view.ports if key.startswith(prefix)]

    def synced_ports(self) -> list[Port]:
        views = filter(None, map(self._state.view, self._state.networks()))
        return [port for view in views for port in view.ports.values()]

    def steps(self, port: Port, earlier: Sequence[Step]) -> Iterator[Step]:
        yield steps.binding(port)
        view = self._state.view(port.network_id)
        if not (view and (network := view.network)):
            yield self._not_served(port.network_id, is_scheduled=bool(view))
            return
        yield self._network(network)
        yield steps.subnets(port, network)
        own = steps.subnets_of(port, network)
        segments = network_plan.segments(network, view.ports.values(), self._host)
        if not (segment := next((s for s in segments if set(s.subnets) & set(own)), None)):
            fix = "run this command on a node whose DHCP agent is on the port's segment"
            yield Step("device", "broken", "this node serves none of the port's subnets", fix)
            return
        yield from self._device(network, segment)
        others = view.ports.values()
        here = network_plan.own_ports(network.id, others, self._host)
        has_peers = any(
            each.owner == DHCP_OWNER and each.device_id != network_plan.RESERVED
            for each in others
            if each not in here
        )
        yield self._server(network.id, with_proxy=self._is_proxied(port, network, view.ports))
        yield steps.offer(self._agent.offer(port.id))
        yield steps.dhcp(
            [
                self._last_lease(version, port, network, view.ports, has_peers=has_peers)
                for version in steps.lease_versions(port, network)
            ]
        )
        yield self._proxy(port, network, view.ports, has_peers=has_peers)

    def _not_served(self, network_id: str, *, is_scheduled: bool) -> Step:
        if is_scheduled:
            detail = "the network is scheduled here, but Neutron has not sent it yet"
            return Step("network", "broken", detail, steps.RESYNC)
        query = PortQuery(frozenset([network_id]), owner=DHCP_OWNER)
        ports = search.ports_for(self._finder, [query])
        hosts = {port.host for port in ports if port.device_id != network_plan.RESERVED}
        if others := ", ".join(sorted(hosts - {"", self._host})):
            detail = f"the network is scheduled to {others}, not to {self._host}"
            return Step("network", "broken", detail, f"run this command on {others}")
        fix = (
            "check that the network is enabled and has a subnet with DHCP, and then run "
            f"`openstack network agent add network --dhcp AGENT {network_id}`"
        )
        return Step("network", "broken", "no DHCP agent serves the network", fix)

    def _network(self, network: Network) -> Step:
        if not network.up:
            return steps.network_disabled(network)
        if error := self._agent.network_error(network.id):
            fix = "remove the cause of this error; the agent retries by itself"
            return Step("network", "broken", f"the network is failing here: {error}", fix)
        return Step("network", "ok", f"scheduled to {self._host}")

    def _device(self, network: Network, segment: Segment) -> Iterator[Step]:
        """Check the DHCP port's device, through which every request of the guest must come."""
        if not (own := segment.port):
            yield Step("device", "broken", "this node has no DHCP port yet", steps.RESYNC)
            return
        if not segment.is_enabled:
            fix = f"openstack port set --enable {own.id}"
            yield Step("device", "broken", "this node's DHCP port is disabled", fix)
        driver, namespace = self._settings.driver, network_plan.namespace(network.id)
        device = driver.device(own.id)
        if fault := interface_config.faults(asdict(driver), [(namespace, device)], True)[0]:
            fix = "restore the bridge or Open vSwitch; the agent then plugs the device in again"
            yield Step("device", "broken", fault, fix)
        yield Step("device", "ok", f"the DHCP port's device {device} is up in {namespace}")
        if driver.kind != interface_drivers.OPENVSWITCH:
            yield Step("vlan", "skipped", f"interface_driver is {driver.kind}")
            return
        try:
            tag = interface_config.vlan_tag(asdict(driver), device)
        except OSError as error:
            yield Step("vlan", "unknown", f"cannot ask Open vSwitch: {error}")
        else:
            yield steps.vlan(f"the DHCP port {own.id}", tag, self._host)

    def _server(self, network_id: str, *, with_proxy: bool) -> Step:
        silent = self._agent.silent_server(network_id, with_proxy=with_proxy)
        if not self._agent.runs_daemons:
            return _own_server(silent)
        if silent is None:
            return Step("server", "unknown", "the agent has not set up dnsmasq yet")
        if silent:
            fix = f"read {silent}'s log in syslog, and run `metadata-proxy-ctl resync` to repair it"
            return Step("server", "broken", f"the network's {silent} does not answer", fix)
        detail = "dnsmasq and haproxy answer" if with_proxy else "dnsmasq answers"
        return Step("server", "ok", detail)

    def _last_lease(
        self,
        version: int,
        port: Port,
        network: Network,
        ports: Mapping[str, Port],
        *,
        has_peers: bool,
    ) -> Step:
        # A port's record covers all of its addresses, so leave out those of the other IP version.
        addresses = tuple(ip for ip in port.fixed_ips if (":" in ip.address) == (version == 6))
        ports, now = {**ports, port.id: replace(port, fixed_ips=addresses)}, time.time()
        use = self._agent.last_leases(network, ports).get(port.id, ServiceUse(complete_since=now))
        record = None if self._agent.runs_daemons else activity.TABLE.read()
        since = max(use.complete_since or 0, record.since if record else 0)
        gap = steps.record_gap(port, since) if since else ""
        if has_peers:
            gap = "the guest may have its lease from another node's DHCP agent"
        if not record:
            return steps.last_lease(version, use, gap, now)
        step = steps.last_exchange(version, record.lease_attempts(port, version), 0, gap, now)
        # Every agent makes an offer, and the guest takes only one of them.
        if has_peers and step.result == "broken":
            fix = "run this command on the network's other DHCP nodes too"
            return Step("dhcp", "unknown", f"{step.detail}, but {gap}", fix)
        return step

    def _is_proxied(self, port: Port, network: Network, ports: Mapping[str, Port]) -> bool:
        service_ports = policy.find_service_ports(network, ports.values())
        return not service_ports.ovn_metadata and any(
            each.dhcp and policy.proxies_metadata(each, service_ports, self._settings.dhcp_settings)
            for each in steps.subnets_of(port, network)
        )

    def _proxy(
        self, port: Port, network: Network, ports: Mapping[str, Port], *, has_peers: bool
    ) -> Step:
        """Say where the guest's metadata requests go. "ok" means that they all come here."""
        service_ports = policy.find_service_ports(network, ports.values())
        own = steps.subnets_of(port, network)
        if service_ports.ovn_metadata:
            return Step("proxy", "skipped", "OVN's agent serves metadata on this network")
        if self._is_proxied(port, network, ports):
            if has_peers:
                return Step("proxy", "unknown", "metadata goes to any of the network's DHCP agents")
            who = "haproxy" if self._agent.runs_daemons else "the DHCP worker"
            return Step("proxy", "ok", f"metadata goes to {who} in this node's DHCP namespace")
        if router := next(filter(None, (service_ports.routers.get(s.id) for s in own)), None):
            return Step("proxy", "unknown", f"metadata goes to the node of router {router}")
        fix = "unless the guest has a config drive, add a router or set enable_isolated_metadata"
        return Step("proxy", "unknown", "no router or DHCP namespace forwards metadata", fix)


def _own_server(silent: str | None) -> Step:
    """Judge the built-in mode's server, from the backend's `silent_server`."""
    if silent is None:
        return Step("server", "unknown", "the agent has not set the network up yet")
    if silent:
        detail = "the DHCP worker is stuck, or has no sockets or no address on the device"
        return Step("server", "broken", detail, steps.RESYNC)
    return Step("server", "ok", "the DHCP worker listens on the network's device")
