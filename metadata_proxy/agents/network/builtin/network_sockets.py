"""Open the sockets that one network's segments need, on their current devices."""

import functools

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.network.builtin.served_network import Plan, ServedNetwork
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.privileged import dhcp_sockets, socket_passing


class NetworkSockets:
    """Its methods may raise OSError."""

    def __init__(self, network_id: str, server: GuestServer) -> None:
        self._id, self._server = network_id, server
        self._namespace = network_plan.namespace(network_id)

    def _kinds(self, plan: Plan, segment: Segment) -> set[str]:
        is_first = segment.number == next(iter(plan.segments))
        versions = {subnet.version for subnet in segment.served}
        kinds = {f"{kind}{v}" for v in versions for kind in ("dhcp", "dns-udp", "dns-tcp")}
        if plan.identity_header:
            kinds |= {"http4"} | ({"http6"} if is_first and 6 in versions else set())
        return kinds | {"frames"}

    def has_kinds(self, plan: Plan, segment: Segment) -> bool:
        device = self._server.sockets.open.get((self._id, segment.number))
        return bool(device and device.by_kind.keys() == self._kinds(plan, segment))

    def _locate(self, segment: Segment) -> tuple[int, int] | None:
        assert segment.port
        device = self._server.settings.network.driver.device(segment.port.id)
        found = dhcp_sockets.locate(self._namespace, device)
        return (found[0], found[1]) if found else None

    def are_open(self, plan: Plan) -> bool:
        """Whether each segment has its sockets, on the device that now has its name."""
        for number, segment in plan.segments.items():
            device = self._server.sockets.open.get((self._id, number))
            if not (device and self.has_kinds(plan, segment)):
                return False
            if device.place != self._locate(segment):
                return False
        return True

    def open(self, served: ServedNetwork, segment: Segment) -> None:
        sockets, key = self._server.sockets, (self._id, segment.number)
        if not (place := self._locate(segment)):
            raise OSError("the DHCP port's device is gone")
        kinds, old = self._kinds(served.plan, segment), sockets.open.get(key)
        sockets.close(key, spared=kinds if old and old.place == place else ())
        held = sockets.open[key].by_kind.keys() if key in sockets.open else set()
        if missing := sorted(kinds - held):
            name = self._namespace
            opened = socket_passing.receive(
                functools.partial(dhcp_sockets.open_sockets, name, place[1], missing)
            )
            if len(opened) < len(missing):
                raise OSError("the worker is out of file descriptors; raise LimitNOFILE")
            with self._server.changing():
                sockets.add(key, place, dict(zip(missing, opened, strict=True)))
        served.place = place[0]

    def close(self, number: int) -> None:
        self._server.sockets.close((self._id, number))

    def close_all(self) -> None:
        for network_id, number in self._server.sockets.open.copy():
            if network_id == self._id:
                self.close(number)
