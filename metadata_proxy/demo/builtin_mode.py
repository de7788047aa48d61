"""The demo's second part: a guest takes a lease, and `explain` finds a planted fault.

It uses the built-in mode. dnsmasq mode needs more programs, and host mode's nftables rules rewrite
packets, which recent kernels forbid in a user namespace.

`sandbox.run` runs this module. It makes devices and namespaces, so it refuses to run elsewhere.
"""

import logging
import re
import secrets
import sys
import textwrap
from ipaddress import IPv4Interface

from metadata_proxy.demo import deployment, sandbox
from metadata_proxy.demo.agent import HOST, DemoAgent
from metadata_proxy.demo.dhcp_neutron import DemoDhcpNeutron
from metadata_proxy.demo.guest import DemoTapGuest
from metadata_proxy.demo.neutron import PortDict
from metadata_proxy.demo.nova import DemoInstance, DemoNova
from metadata_proxy.demo.steps import META_DATA, StepFailed, own_data, say
from metadata_proxy.model.constants import METADATA_V4
from metadata_proxy.model.port import DHCP_OWNER
from metadata_proxy.privileged import system

_ADDRESS = IPv4Interface("10.0.0.5/24")
_BRIDGE = "br-demo"
_OPTIONS = {
    "dhcp_mode": "builtin",
    "interface_driver": "linuxbridge",
    "enable_isolated_metadata": True,
    "metadata_workers": 1,
}


def _add_port(neutron: DemoDhcpNeutron, instance: DemoInstance) -> PortDict:
    return neutron.add_port(
        neutron.add_network(_ADDRESS.network),
        str(_ADDRESS.ip),
        device_id=instance.id,
        project_id=instance.project_id,
        **{"binding:host_id": HOST, "binding:vif_type": "bridge"},
    )


def _wait_for_services(agent: DemoAgent, neutron: DemoDhcpNeutron) -> None:
    def both_report() -> bool:
        return len({report.state["agent_type"] for report in neutron.reports}) == 2

    agent.wait_until(both_report, "heartbeats from the DHCP and the metadata service")


def _tap(port: PortDict) -> str:
    return f"tap{port['id'][:11]}"


def _plug(agent: DemoAgent, neutron: DemoDhcpNeutron, port: PortDict, name: str) -> DemoTapGuest:
    """Do the work of Nova and of Neutron's L2 agent."""
    only_dhcp = {"device_owner": [DHCP_OWNER]}
    agent.wait_until(lambda: neutron.get_ports(only_dhcp), "a DHCP port")
    dhcp_tap = _tap(neutron.get_ports(only_dhcp)[0])
    agent.wait_until(lambda: system.has_device(dhcp_tap), "the DHCP port's device")
    guest = DemoTapGuest(name, _tap(port), port["mac_address"])
    attach = [f"link set {tap} master {_BRIDGE} up" for tap in (dhcp_tap, _tap(port))]
    system.ip([f"link add {_BRIDGE} up type bridge", *attach])
    agent.wait_until(lambda: port["id"] in neutron.ready, "the port to be reported as ready")
    say(f"Plugged in {name} as {_tap(port)}. The agent has told Neutron that its port is ready.")
    return guest


def _show_boot(guest: DemoTapGuest, instance: DemoInstance) -> None:
    lease = guest.take_lease(sandbox.FOLDER)
    if lease.address != _ADDRESS:
        raise StepFailed(f"the guest leased {lease.address} instead of {_ADDRESS}")
    say(f"  It leases {lease.address} from {lease.server}, with {lease.client}.")
    say(f"  From {METADATA_V4} it reads {own_data(instance, *guest.get(META_DATA))}")


def _explain(agent: DemoAgent, status: int, *lines: str) -> str:
    """Run `explain`, and check its status and that a line starts with each of these patterns."""
    actual, output = agent.ctl("explain", str(_ADDRESS.ip))
    if actual != status or not all(re.search(f"^{line}", output, re.MULTILINE) for line in lines):
        raise StepFailed(f"explain exited with {actual} and printed {' '.join(output.split())!r}")
    return output


def _show_fault(agent: DemoAgent, nova: DemoNova, guest: DemoTapGuest) -> None:
    _explain(agent, 0, "ok +dhcp ", "ok +metadata ", "ok +nova ")
    say("  `explain` finds nothing broken on its path.")
    nova.secret = secrets.token_hex()
    status, _ = guest.get(META_DATA)
    if status != 403:
        raise StepFailed(f"with a wrong shared secret, the guest got {status} instead of 403")
    say(f"Planted a fault: Nova has another shared secret. The guest now gets {status}. Why?")
    output = _explain(agent, 1, "ok +dhcp ", "broken +nova .*shared secret")
    say(f"\n  $ metadata-proxy-ctl explain {_ADDRESS.ip}\n{textwrap.indent(output, '  ')}")


def _show() -> None:
    if not sandbox.is_sealed():
        raise StepFailed("this runs only in the namespaces that metadata-proxy-demo makes")
    system.ip(["link set lo up"])
    with deployment.cloud(sandbox.FOLDER, DemoDhcpNeutron) as (neutron, nova):
        instance = nova.add_instance("carol-vm")
        port = _add_port(neutron, instance)
        with deployment.agent(sandbox.FOLDER, nova, "metadata,dhcp", **_OPTIONS) as agent:
            say("\nStarted an agent with built-in DHCP, in a user namespace with no route out.")
            _wait_for_services(agent, neutron)
            guest = _plug(agent, neutron, port, instance.name)
            _show_boot(guest, instance)
            _show_fault(agent, nova, guest)


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    try:
        _show()
    except StepFailed as error:
        sys.exit(f"{error.evidence}\n{error}".lstrip())
