"""A Debian guest is set up by its own cloud-init, with real Neutron and Nova behind us."""

import contextlib
import gzip
import json
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from tests.lab import config, fabric, install
from tests.lab.cloud import PUBLIC_KEY
from tests.lab.dhcp_node import DhcpNode
from tests.support import compute_host, wait
from tests.support.agent import DHCP_WORKER, WORKER, Agent
from tests.support.dhcp_clients import Namespace
from tests.support.guest import Load
from tests.vm import machine
from tests.vm.host import remove_rows

pytestmark = pytest.mark.timeout(1200)


def new_guest(cloud, network, host):
    guest = cloud.port(network, f"vm-{uuid.uuid4().hex[:8]}", host=host)
    user_data = {
        "write_files": [{"path": "/root/mine", "content": guest.instance_id}],
        "ssh_genkeytypes": ["ed25519"],  # An RSA key takes an emulator minutes.
        "locale": False,  # The image has none.
    }
    text = f"#cloud-config\n{json.dumps(user_data)}"
    cloud.boot([guest], {guest.hostname: gzip.compress(text.encode())})
    return guest


def assert_boots(lab, guest, namespace, bridge):
    device = compute_host.tap_name({"id": guest.port_id})
    as_nova_does = ("-smbios", f"type=1,product=OpenStack Nova,uuid={guest.instance_id}")
    with (
        machine.tap(namespace, device, bridge),
        machine.booted(lab, namespace, device, guest.mac, *as_nova_does) as shell,
    ):
        shell.attempt("systemctl is-system-running --wait", machine.BOOT_SECONDS)
        shell.run("systemctl start cloud-final", machine.BOOT_SECONDS)
        print(shell.run("grep -E 'WARN|ERROR|Read from' /var/log/cloud-init.log | tail -n 60"))
        result = json.loads(shell.run("cat /run/cloud-init/result.json"))["v1"]
        assert result["errors"] == []
        assert result["datasource"].startswith("DataSourceOpenStack")
        assert shell.run("cat /var/lib/cloud/data/instance-id") == guest.instance_id
        # The lease is for reaching us. Nova's network data may then set the address statically.
        leases = shell.run("grep 'Received dhcp lease' /var/log/cloud-init.log")
        assert f"on eth0 for {guest.ip}/" in leases
        [link] = json.loads(shell.run("ip -json -4 address show eth0"))
        assert [each["local"] for each in link["addr_info"]] == [guest.ip]
        assert shell.run("hostname") == guest.hostname
        assert shell.run("cat /home/debian/.ssh/authorized_keys") == PUBLIC_KEY
        assert shell.run("cat /root/mine") == guest.instance_id


@contextlib.contextmanager
def on_network_node(lab):
    """Yield the agent, and a function that boots a guest of an isolated network."""
    with DhcpNode(lab) as node:
        agent = node.start(options={"enable_isolated_metadata": True}, services="metadata,dhcp")
        network = node.cloud.network("10.40.0.0/24", **node.zone)
        node.wait_until_plugged(network.network_id)
        guest = new_guest(node.cloud, network, node.host)
        node.wait_until_active(guest.port_id)
        bridge = fabric.bridge(network.network_id)
        yield agent, lambda: assert_boots(lab, guest, Namespace(lab.fabric), bridge)


def test_a_guest_boots_in_dnsmasq_mode(lab):
    with on_network_node(lab) as (_, boot):
        boot()


def test_a_guest_boots_while_workers_are_being_killed(lab):
    with on_network_node(lab) as (agent, boot):
        kills = []

        def kill_once_the_guest_has_advanced():
            """Kill by progress, since at a fixed rate no worker would live long enough on a slow
            VM.
            """
            if agent.output.count(" status=") > 3 * len(kills):
                kills.append(agent.children(WORKER)[:1] + agent.children(DHCP_WORKER))
                for worker in kills[-1]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        worker.kill()

        with Load(kill_once_the_guest_has_advanced, threads=1, pause=0.2, limit=900):
            boot()
        assert sum(map(len, kills)) > 5


def test_a_guest_boots_in_host_mode(lab, cloud):
    install.apt(*compute_host.PACKAGES)
    name = f"compute-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        stack.callback(remove_rows, cloud, name)
        state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
        host = stack.enter_context(compute_host.ComputeHost())
        for listener in "rabbitmq", "nova":
            host.relay(lab.port(listener))
        own = {
            "host": name,
            "dhcp_mode": "host",
            "state_path": state,
            "metadata_proxy_socket": state / "metadata_proxy",
        }
        files = lab.neutron_conf, lab.metadata_ini, config.write_ini(state / "node.ini", own)
        argv = ["--services=metadata,dhcp", *(f"--config-file={file}" for file in files)]
        stack.enter_context(Agent(*argv, prefix=host.prefix))
        wait.until(lambda: len(cloud.agents(host=name)) == 2, 120, "the agents' rows", 0.5)
        guest = new_guest(cloud, cloud.network("10.41.0.0/24"), name)
        assert_boots(lab, guest, host, host.bridge(guest.network_id))
