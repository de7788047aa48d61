"""A real dnsmasq, set up as Calico's own DHCP agent sets it up for one network."""

import contextlib
import ipaddress
import subprocess
import tempfile
from pathlib import Path

from tests.support import wait

PACKAGES = ("dnsmasq-base",)


@contextlib.contextmanager
def serving(host, subnet, vms, renewal_seconds=3):
    """Its `ns-` device, which has the gateway's address, stays behind afterwards."""
    device, cidr = f"ns-{subnet['network_id'][:11]}", ipaddress.ip_network(subnet["cidr"])
    if device not in host.devices():
        # Not every kernel has dummy devices. A bridge without ports does the same.
        host.ip(f"link add {device} up type bridge")
        host.ip(f"address add {subnet['gateway_ip']}/{cidr.prefixlen} dev {device}")
    taps = [vm.outer for vm in vms]
    with tempfile.TemporaryDirectory(prefix="mp-") as name:
        (folder := Path(name)).chmod(0o755)
        (log := folder / "log").touch()
        argv = ["dnsmasq", "--keep-in-foreground", "--user=root", f"--log-facility={log}"]
        argv += ["--no-hosts", "--no-resolv", "--except-interface=lo", "--bind-dynamic"]
        argv += ["--conf-file=", "--pid-file=", f"--dhcp-leasefile={folder}/leases", "--enable-ra"]
        argv += [f"--interface={each}" for each in (device, *taps)]
        argv += [f"--bridge-interface={device},{','.join(taps)}", "--domain=openstacklocal"]
        argv += [f"--dhcp-range=set:own,{cidr[0]},static,{cidr.netmask},86400s"]
        argv += [f"--dhcp-option=tag:own,option:router,{subnet['gateway_ip']}"]
        argv += [f"--dhcp-option-force=option:T1,{renewal_seconds}", "--dhcp-authoritative"]
        for vm in vms:
            address = vm.port["fixed_ips"][0]["ip_address"]
            own = f"host-{address.replace('.', '-')}"
            argv += [f"--dhcp-host={vm.mac},{own}.openstacklocal,{address}"]
            argv += [f"--host-record={own}.openstacklocal,{own},{address}"]
        process = subprocess.Popen([*host.prefix, *argv])
        try:
            wait.until(lambda: "cleared cache" in log.read_text(), what="dnsmasq to start")
            yield log
        finally:
            process.kill()
            process.wait()
