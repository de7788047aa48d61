"""The real networking-calico writes what the tests' own writer does, and the agent serves it."""

import json
import subprocess

from tests.lab import install
from tests.lab.layout import INSIDE
from tests.support import etcd
from tests.support.calico_deployment import CalicoDeployment, ack, set_up
from tests.support.deployment import ini, owner, past_503
from tests.support.fake_neutron.calico_driver import HOST

REGION = "east-1"
PROJECT = "projectcalico.org/openstack-project-id"


def write_with_real_driver(lab, site, network_id):
    options = {"calico.etcd_port": site.etcd.port, "calico.openstack_region": REGION}
    (own := site.folder / "calico.conf").write_text(ini(options))
    files = lab.neutron_conf, lab.etc / "server.ini", own
    environment = lab.environment()
    environment["PYTHONPATH"] += f":{install.calico_driver(lab)}"
    command = [lab.python, INSIDE / "lab_calico.py", network_id]
    command += [f"--config-file={each}" for each in files]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr[-3000:]


def comparable(value):
    """Leave out what the agent does not read, and the IPv6 modes, which came after this driver."""
    found = json.loads(value)
    if "spec" not in found:
        return {key: each for key, each in found.items() if not key.startswith("ipv6_")}
    own, spec = found["metadata"], found["spec"]
    lists = {name: sorted(spec[name]) for name in ("ipNetworks", "allowedIps")}
    return own["name"], own["namespace"], own["annotations"], own["labels"][PROJECT], spec | lists


def test_the_real_driver_and_our_writer_agree(lab, cloud):
    install.apt(*etcd.PACKAGES)
    network = cloud.network("10.77.0.0/24", "fd00:77::/64")
    route = {"destination": "198.51.100.0/24", "nexthop": "10.77.0.9"}
    cloud.update(
        "subnet", network.subnet_ids[0], host_routes=[route], dns_nameservers=["192.0.2.53"]
    )
    cloud.update("subnet", network.subnet_ids[1], gateway_ip=None)
    pairs = [{"ip_address": each} for each in ("10.77.0.3", "203.0.113.0/28", "fd00:78::/64")]
    guest = cloud.port(network, "web", "10.77.0.41", HOST, allowed_address_pairs=pairs)
    port = cloud.call("GET", f"ports/{guest.port_id}")["port"]
    subnets = cloud.call("GET", f"subnets?network_id={network.network_id}")["subnets"]

    with CalicoDeployment(REGION) as site:
        write_with_real_driver(lab, site, network.network_id)
        writer = site.neutron
        writer.subnets = {each["id"]: each for each in subnets}
        ours = {writer.subnet_key(each): writer.subnet_value(each) for each in subnets}
        ours[writer.endpoint_key(port)] = writer.endpoint_value(port)
        real = {key: comparable(value) for key, value in site.etcd.read("/calico/").items()}
        assert real == {key: comparable(value) for key, value in ours.items()}

        cloud.boot([guest])
        site.host.relay(lab.port("nova"))
        options = {
            "metadata_proxy_shared_secret": lab.secret,
            "nova_metadata_port": lab.port("nova"),
        }
        site.start("metadata,dhcp", **options | {"calico.openstack_region": REGION})
        vm = site.plug(port)
        assert (ack(vm)["address"], ack(vm)[12]) == ("10.77.0.41", b"web")
        assert vm.lease("dhclient", 6).address == guest.ipv6
        vm.port["fixed_ips"].sort(key=lambda each: ":" in each["ip_address"])
        assert owner(past_503(set_up(vm).fetch)) == guest.instance_id
