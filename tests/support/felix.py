"""An imitation of what Felix, Calico's per-host agent, does to a host's routes and taps."""

from pathlib import Path

from tests.support.compute_host import SERVER_V4, ComputeHost

DEFAULT_ROUTE = "default via 192.0.2.1"


class RoutedHost(ComputeHost):
    """A context manager. Its default route leads to a device with nothing behind it."""

    def __enter__(self):
        super().__enter__()
        self.sysctl("ipv4/ip_forward", "ipv6/conf/all/forwarding")
        self.sysctl("ipv6/conf/default/accept_dad", value=0)
        self.ip(
            "link add uplink up type veth peer name nowhere",
            "link set nowhere up",
            "address add 192.0.2.2/24 dev uplink",
            f"route add {DEFAULT_ROUTE}",
        )
        return self

    def sysctl(self, *names, value=1):
        with self.inside():
            for name in names:
                Path("/proc/sys/net", name).write_text(str(value))

    def plug(self, port):
        """A new guest behind the port's tap, with a route to each of its addresses."""
        vm = super().plug(port, bridged=False)
        self.route(port, vm.outer)
        return vm

    def route(self, port, tap):
        self.sysctl(*(f"ipv4/conf/{tap}/{each}" for each in ("proxy_arp", "route_localnet")))
        self.sysctl(f"ipv4/conf/{tap}/rp_filter", f"ipv6/conf/{tap}/proxy_ndp")
        self.sysctl(f"ipv4/neigh/{tap}/proxy_delay", value=0)
        for address in (each["ip_address"] for each in port["fixed_ips"]):
            self.ip(f"route replace {address} dev {tap}")
            if ":" not in address:
                self.ip(f"neighbour replace {address} lladdr {port['mac_address']} dev {tap}")

    def pass_metadata_to(self, port):
        rule = f"ip daddr {SERVER_V4} tcp dport 80 dnat to 127.0.0.1:{port}"
        chain = f"chain prerouting {{ type nat hook prerouting priority dstnat; {rule}; }}"
        self.run("nft", "-f", "-", input=f"table ip felix {{\n{chain}\n}}\n")
