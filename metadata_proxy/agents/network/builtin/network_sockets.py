"""Open the sockets that one network's segments need, on their current devices."""

from collections.abc import Collection

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.builtin.guest_server import GuestServer
from metadata_proxy.agents.network.builtin.served_network import Plan, ServedNetwork
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.privileged import dhcp_sockets, socket_passing, system


class NetworkSockets:
    """Only `open` calls the helper, and it may raise OSError."""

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

    def _held(self, number: int) -> set[str]:
        device = self._server.sockets.open.get((self._id, number))
        return {*device.by_kind} if device else set()

    def _device(self, segment: Segment) -> str:
        assert segment.port
        return self._server.settings.network.driver.device(segment.port.id)

    def has_kinds(self, plan: Plan, segment: Segment) -> bool:
        return self._held(segment.number) == self._kinds(plan, segment)

    def are_stale(self, segment: Segment) -> bool:
        """Whether the segment's sockets are on another device than the one that has its name.

        A packet socket loses its device for good, even if a new one gets the same name and index.
        """
        if not (device := self._server.sockets.open.get((self._id, segment.number))):
            return False
        try:
            namespace = (system.NAMESPACES / self._namespace).stat().st_ino
            name = device.by_kind["frames"].getsockname()[0]
        except (KeyError, OSError):
            return True
        return (namespace, name) != (device.place[0], self._device(segment))

    def are_open(self, plan: Plan) -> bool:
        segments = plan.segments.values()
        return all(self.has_kinds(plan, each) and not self.are_stale(each) for each in segments)

    def open(self, served: ServedNetwork, segment: Segment) -> None:
        kinds, name = self._kinds(served.plan, segment), self._namespace
        self.close(segment.number, spared=() if self.are_stale(segment) else kinds)
        with self._server.changing():  # A stop takes the sockets away, but their ports stay in use.
            missing = sorted(kinds - self._held(segment.number))
        if not missing:
            return
        device, place = self._device(segment), list[int]()
        opened = socket_passing.receive(
            lambda address: place.extend(dhcp_sockets.open_sockets(name, device, missing, address))
        )
        if len(opened) < len(missing):
            for each in opened:
                each.close()
            raise OSError("the worker is out of file descriptors; raise LimitNOFILE")
        served.place, by_kind = place[0], dict(zip(missing, opened, strict=True))
        with self._server.changing():
            self._server.sockets.add((self._id, segment.number), (place[0], place[1]), by_kind)

    def close(self, number: int, spared: Collection[str] = ()) -> None:
        if self._held(number) - {*spared}:
            # Closing shuts a socket down in every process, so no successor may have been given it.
            with self._server.changing():
                taken = self._server.sockets.take((self._id, number), spared)
            self._server.sockets.close(taken)

    def close_all(self) -> None:
        for network_id, number in self._server.sockets.open.copy():
            if network_id == self._id:
                self.close(number)
