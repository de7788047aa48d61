"""The last good state on disk, from which guests are served until Neutron answers.

Format 1 is one JSON object: `version`, `host`, `epoch`, then `ports`, `gateways` and `networks` in
the shapes of Neutron's API, and `claims`, which hold only while `epoch` is the same.
"""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from metadata_proxy.dhcp import disk, model
from metadata_proxy.dhcp.host import inventory as inventories
from metadata_proxy.dhcp.host.claims import Claim
from metadata_proxy.dhcp.host.inventory import Inventory
from metadata_proxy.dhcp.host.taps import Tap
from metadata_proxy.dhcp.model import Port, Subnet

LOG = logging.getLogger(__name__)

VERSION = 1


class Store:
    def __init__(self, folder: Path, host: str, epoch: str) -> None:
        self._path, self._host, self._epoch = folder / "guests.json", host, epoch
        self._saved = ""

    def load(self, taps: Collection[Tap]) -> tuple[Inventory | None, dict[Tap, Claim]]:
        try:
            self._saved = self._path.read_text(encoding="utf-8")
            return self._parse(json.loads(self._saved), taps)
        except FileNotFoundError:
            pass
        except Exception as error:  # Whatever is in it, it must not keep the worker from starting.
            LOG.error("Cannot use the saved guests.json (%r); rebuilding it from Neutron", error)
        return None, {}

    def _parse(self, raw: Any, taps: Collection[Tap]) -> tuple[Inventory, dict[Tap, Claim]]:
        if raw["version"] != VERSION:
            raise ValueError(f"its format is {raw['version']}, and this release knows {VERSION}")
        if raw["host"] != self._host:
            raise ValueError(f"it is for the host {raw['host']}")
        networks = [
            inventories.network(each, [model.parse_subnet(subnet) for subnet in each["subnets"]])
            for each in raw["networks"]
        ]
        inventory = Inventory(
            {port.id: port for port in map(model.parse_port, raw["ports"])},
            {network.id: network for network in networks},
            tuple(map(model.parse_port, raw["gateways"])),
            frozenset(raw.get("routed_subnets", ())),
        )
        saved = {
            (each["tap"], each["index"]): Claim(each["port"], each["instance"], each["project"])
            for each in (raw["claims"] if raw["epoch"] == self._epoch else ())
        }
        return inventory, {
            tap: claim for tap in taps if (claim := saved.get((tap.name, tap.index)))
        }

    def save(self, inventory: Inventory, claims: Mapping[Tap, Claim]) -> None:
        """A full disk is logged, and stops no guest."""
        networks = [
            {
                "id": n.id,
                "mtu": n.mtu,
                "admin_state_up": n.up,
                "subnets": [*map(_subnet, n.subnets)],
            }
            for n in inventory.networks.values()
        ]
        content = {
            "version": VERSION,
            "host": self._host,
            "epoch": self._epoch,
            "ports": [*map(_port, inventory.ports.values())],
            "gateways": [*map(_port, inventory.gateways)],
            "networks": networks,
            "routed_subnets": sorted(inventory.routed_subnets),
            "claims": [_claim(tap, claims[tap]) for tap in sorted(claims, key=lambda t: t.index)],
        }
        try:
            if (text := json.dumps(content)) != self._saved:
                disk.write(self._path, text, mode=0o600, durable=True)
                self._saved = text
        except OSError as error:
            LOG.error("Cannot save guests.json, so a restart will need Neutron: %s", error)


def _claim(tap: Tap, claim: Claim) -> dict[str, object]:
    whose = {"port": claim.port_id, "instance": claim.instance_id, "project": claim.project_id}
    return {"tap": tap.name, "index": tap.index, **whose}


def _port(port: Port) -> dict[str, object]:
    return {
        "id": port.id,
        "network_id": port.network_id,
        "mac_address": port.mac,
        "device_owner": port.owner,
        "device_id": port.device_id,
        "project_id": port.project_id,
        "admin_state_up": port.admin_state_up,
        "port_security_enabled": port.port_security,
        "allowed_address_pairs": [
            {"mac_address": pair.mac, "ip_address": str(pair.address)}
            for pair in port.address_pairs
        ],
        "fixed_ips": [{"subnet_id": i.subnet_id, "ip_address": i.address} for i in port.fixed_ips],
        "dns_assignment": [
            {"ip_address": ip.address, "hostname": ip.hostname, "fqdn": ip.fqdn}
            for ip in port.fixed_ips
        ],
        "extra_dhcp_opts": [
            {"opt_name": o.name, "opt_value": o.value, "ip_version": o.version}
            for o in port.options
        ],
    }


def _subnet(subnet: Subnet) -> dict[str, object]:
    return {
        "id": subnet.id,
        "cidr": str(subnet.cidr),
        "enable_dhcp": subnet.dhcp,
        "gateway_ip": subnet.gateway,
        "dns_nameservers": subnet.resolvers,
        "host_routes": [
            {"destination": r.destination, "nexthop": r.next_hop} for r in subnet.routes
        ],
        "ipv6_address_mode": subnet.address_mode,
        "ipv6_ra_mode": subnet.ra_mode,
        "segment_id": subnet.segment_id,
    }
