"""A stand-in Neutron server: `get_ports` and `report_state` over oslo.messaging.

Filters behave as Neutron's do, including the ones it ignores.
"""

import threading
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import oslo_messaging
from oslo_config import cfg

PortDict = dict[str, Any]

_COLUMNS = ("id", "network_id", "project_id", "device_id", "device_owner", "status")


@dataclass(frozen=True)
class AgentReport:
    sent: datetime
    state: Mapping[str, Any]


def matches(port: PortDict, filters: Mapping[str, Any]) -> bool:
    """Whether the port passes the filters. Unknown keys are ignored, as Neutron ignores them.

    An empty list matches nothing on a plain column, but is ignored for MACs and fixed IPs.
    """
    if any(
        port[column] not in _values(filters[column]) for column in _COLUMNS if column in filters
    ):
        return False
    macs = _values(filters.get("mac_address", []))
    if macs and port["mac_address"] not in macs:
        return False
    by_ip = {key: _values(values) for key, values in filters.get("fixed_ips", {}).items()}
    return all(
        any(ip[key] in by_ip[key] for ip in port["fixed_ips"])
        for key in ("ip_address", "subnet_id")
        if by_ip.get(key)
    )


def _values(values: object) -> list[Any]:
    if not isinstance(values, list):
        raise TypeError(f"filter values must be a list, not {values!r}")
    return values


class DemoNeutron:
    """Ports and agents' reports, in memory. `start` serves them on the real server's topics."""

    def __init__(self, transport_url: str) -> None:
        self.reports: list[AgentReport] = []
        self._ports: dict[str, PortDict] = {}
        self._lock = threading.Lock()
        self._transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), transport_url)
        self._servers = [
            oslo_messaging.get_rpc_server(
                self._transport,
                oslo_messaging.Target(exchange="neutron", topic=topic, server="stand-in"),
                self._endpoints(),
            )
            for topic in ("q-plugin", "q-reports-plugin")
        ]

    def _endpoints(self) -> list[object]:
        return [_RpcEndpoint(self)]

    def start(self) -> None:
        for server in self._servers:
            server.start()

    def stop(self) -> None:
        for server in self._servers:
            server.stop()
        for server in self._servers:
            server.wait()
        self._transport.cleanup()

    def add_port(self, network_id: str, *addresses: str, **fields: Any) -> PortDict:
        port_id = uuid.uuid4()
        port = {
            "id": str(port_id),
            "network_id": network_id,
            "project_id": "",
            "device_id": "",
            "device_owner": "compute:nova",
            "mac_address": f"fa:16:3e:{port_id.bytes[:3].hex(':')}",
            "fixed_ips": [{"subnet_id": network_id, "ip_address": ip} for ip in addresses],
            "status": "ACTIVE",
            "admin_state_up": True,
            **fields,
        }
        with self._lock:
            self._ports[port["id"]] = port
        return port

    def update_port(self, port_id: str, **fields: Any) -> None:
        with self._lock:
            self._ports[port_id] = self._ports[port_id] | fields

    def delete_port(self, port_id: str) -> None:
        with self._lock:
            del self._ports[port_id]

    def get_ports(self, filters: Mapping[str, Any]) -> list[PortDict]:
        with self._lock:
            return [port for port in self._ports.values() if matches(port, filters)]

    def report_state(self, report: AgentReport) -> str:
        with self._lock:
            known = any(
                all(earlier.state[key] == report.state[key] for key in ("agent_type", "host"))
                for earlier in self.reports
            )
            self.reports.append(report)
        return "alive" if known else "new"


class _RpcEndpoint:
    """The methods that RPC clients may call, with Neutron's argument names."""

    target = oslo_messaging.Target(version="1.3")

    def __init__(self, neutron: DemoNeutron) -> None:
        self._neutron = neutron

    def get_ports(self, context: Mapping[str, Any], filters: Mapping[str, Any]) -> list[PortDict]:
        return self._neutron.get_ports(filters) if context.get("is_admin") else []

    def report_state(self, context: object, agent_state: Mapping[str, Any], time: str) -> str:
        sent = datetime.strptime(time, "%Y-%m-%dT%H:%M:%S.%f")
        return self._neutron.report_state(AgentReport(sent, agent_state["agent_state"]))
