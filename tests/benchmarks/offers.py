"""How long after an event a port is offered its address."""

import time

from tests.lab.layout import LabError
from tests.support import dhcp_probe


def milliseconds_after(event, wire, port, resend):
    with wire.probe(port["mac_address"], seconds=60, resend=resend) as probe:
        began = time.monotonic()
        event()
        offer = probe.ask4(dhcp_probe.DISCOVER)
        seconds = time.monotonic() - began
    if not offer or offer["address"] != port["fixed_ips"][0]["ip_address"]:
        raise LabError(f"port {port['id']} was not served")
    return 1000 * seconds
