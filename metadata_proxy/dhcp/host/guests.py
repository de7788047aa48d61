"""What the guest behind a port is offered. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from metadata_proxy.dhcp import policy
from metadata_proxy.dhcp.extras import Option
from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.model import Network, Port, Subnet
from metadata_proxy.dhcp.policy import PortOffer, Rules
from metadata_proxy.privileged.capture import SERVER_V4, SERVER_V6

# With the file and server name fields, this much fits twice beside the rest in a full frame.
_ROUTE_BYTES = 480


@dataclass(frozen=True, eq=False)
class Guest:
    """`subnets` are the port's own in which DHCP answers; `options` are theirs, by id."""

    port: Port
    network: Network
    offer: PortOffer
    subnets: Mapping[str, Subnet]
    options: Mapping[str, tuple[Option, ...]]
    rules: Rules

    def speaks(self, version: int) -> bool:
        return any(subnet.version == version for subnet in self.subnets.values())

    def options_for(
        self, version: int, subnet_ids: Collection[str], tags: Collection[str]
    ) -> dict[int, Option]:
        """By code. A later option replaces an earlier one, and so the port's the subnets'."""
        offered = [option for key in subnet_ids for option in self.options[key]]
        return {
            option.code: option
            for option in (*offered, *self.offer.extras.options)
            if option.version == version
            if all((tag.lstrip("!") in tags) != tag.startswith("!") for tag in option.tags)
        }


def make(port: Port, inventory: Inventory, rules: Rules, *, local_metadata: bool) -> Guest:
    network = inventory.networks[port.network_id]
    by_id = {subnet.id: subnet for subnet in network.subnets}
    own = [by_id[ip.subnet_id] for ip in port.fixed_ips if ip.subnet_id in by_id]
    subnets = {subnet.id: subnet for subnet in own if network.up and policy.has_range(subnet)}
    gateways = (each for each in inventory.gateways if each.network_id == network.id)
    around = policy.surroundings(network, gateways)
    options = {
        subnet.id: policy.subnet_options(
            subnet,
            network,
            rules,
            # The resolver shares the metadata address, so there is always a route to it.
            hop=(None if local_metadata else policy.metadata_hop(subnet, around, None))
            or policy.ON_LINK,
            resolvers=[SERVER_V4, SERVER_V6],
            route_bytes=_ROUTE_BYTES,
        )
        for subnet in subnets.values()
    }
    offer = policy.port_offer(port, by_id, rules.domain)
    return Guest(port, network, offer, subnets, options, rules)
