"""Tenants' resources: networks, routers and ports through Neutron's API, and Nova instances."""

import base64
import ipaddress
import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request
import uuid
from dataclasses import asdict, dataclass

from tests.lab.layout import AGENT_HOST, INSIDE, LabError

PUBLIC_KEY = "ssh-ed25519 " + base64.b64encode(b"not a real key").decode() + " lab"


@dataclass(frozen=True)
class Network:
    network_id: str
    project_id: str
    router_id: str | None
    cidr: str
    subnet_ids: list[str]


@dataclass(frozen=True)
class Guest:
    """A port, and the instance that it names."""

    instance_id: str
    hostname: str
    host: str
    project_id: str
    network_id: str
    router_id: str | None
    port_id: str
    mac: str
    cidr: str
    ip: str
    ipv6: str | None

    @property
    def user_data(self):
        """What `Cloud.boot` stores unless told otherwise."""
        return f"#cloud-config\nhostname: {self.hostname}\n".encode()

    def via(self, proxy):
        """How a "network" or "router" proxy names this guest's place, as keyword arguments."""
        return {proxy: {"network": self.network_id, "router": self.router_id}[proxy]}


class Cloud:
    def __init__(self, lab):
        self._lab = lab
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, method, path, body=None):
        """Call Neutron's API and return the decoded answer."""
        request = urllib.request.Request(
            f"{self._lab.url('neutron-api')}/v2.0/{path}",
            method=method,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Content-Type": "application/json"},
        )
        try:
            with self._opener.open(request, timeout=300) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise LabError(f"{method} {path}: {error.code} {error.read()!r}") from None

    def create(self, kind, **fields):
        return self.call("POST", f"{kind}s", {kind: fields})[kind]

    def update(self, kind, resource_id, **fields):
        return self.call("PUT", f"{kind}s/{resource_id}", {kind: fields})[kind]

    def agents(self, **filters):
        return self.call("GET", f"agents?{urllib.parse.urlencode(filters)}")["agents"]

    def router(self, project=None, **fields):
        """A router without interfaces, by default in a new project."""
        return self.create("router", project_id=project or uuid.uuid4().hex, **fields)

    def attach(self, router_id, subnet_id):
        self.call("PUT", f"routers/{router_id}/add_router_interface", {"subnet_id": subnet_id})

    def detach(self, router_id, subnet_id):
        self.call("PUT", f"routers/{router_id}/remove_router_interface", {"subnet_id": subnet_id})

    def network(self, cidr, cidr6=None, router=None, project=None, **fields):
        """A network behind `router` and in its project, or else isolated, in any project."""
        project = router["project_id"] if router else project or uuid.uuid4().hex
        network_id = self.create("network", project_id=project, **fields)["id"]
        subnets = [{"ip_version": 4, "cidr": cidr}]
        if cidr6:
            modes = dict.fromkeys(("ipv6_ra_mode", "ipv6_address_mode"), "dhcpv6-stateful")
            subnets.append({"ip_version": 6, "cidr": cidr6, **modes})
        subnet_ids = [
            self.create("subnet", network_id=network_id, project_id=project, **subnet)["id"]
            for subnet in subnets
        ]
        if router:
            for subnet_id in subnet_ids:
                self.attach(router["id"], subnet_id)
        return Network(network_id, project, router["id"] if router else None, cidr, subnet_ids)

    def port(self, network, hostname, ip=None, host=AGENT_HOST, **fields):
        """A port for a new instance, which Nova knows only after `boot`."""
        fields["binding:host_id"] = host
        if ip:
            others = [{"subnet_id": subnet_id} for subnet_id in network.subnet_ids[1:]]
            fields["fixed_ips"] = [{"ip_address": ip}, *others]
        port = self.create(
            "port",
            network_id=network.network_id,
            project_id=network.project_id,
            name=hostname,
            dns_name=hostname,
            device_id=str(uuid.uuid4()),
            device_owner="compute:nova",
            **fields,
        )
        addresses = [fixed["ip_address"] for fixed in port["fixed_ips"]]
        by_version = {ipaddress.ip_address(address).version: address for address in addresses}
        return Guest(
            instance_id=port["device_id"],
            hostname=hostname,
            host=host,
            project_id=network.project_id,
            network_id=network.network_id,
            router_id=network.router_id,
            port_id=port["id"],
            mac=port["mac_address"],
            cidr=network.cidr,
            ip=by_version[4],
            ipv6=by_version.get(6),
        )

    def boot(self, guests, user_data=None):
        """Create the guests' instances; `user_data` maps host names to bytes.

        A call takes seconds however many guests it has, since it imports Nova.
        """
        rows = []
        for guest in guests:
            data = (user_data or {}).get(guest.hostname, guest.user_data)
            encoded = base64.b64encode(data).decode()
            rows.append({**asdict(guest), "public_key": PUBLIC_KEY, "user_data": encoded})
        done = subprocess.run(
            [
                self._lab.nova_venv / "bin/python",
                INSIDE / "lab_instances.py",
                self._lab.etc / "nova.conf",
            ],
            input=json.dumps(rows),
            env=self._lab.environment(),
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode:
            raise LabError(f"Nova refused the instances:\n{done.stderr[-3000:]}")
