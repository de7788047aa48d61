"""Deployers' files, command lines and probes, unchanged, and the request id in the peers' logs."""

import contextlib
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import trustme

from tests.interop import deployers, installation
from tests.interop.node import instance_of
from tests.lab import broker, config, install, services
from tests.lab.layout import QUORUM_VHOST
from tests.support import guest as guests
from tests.support import wait
from tests.support.agent import Agent, title

STOCK_NAME = "neutron-metadata-agent"
UID = 42424


@pytest.fixture(scope="module")
def peers(lab):
    """A Neutron that uses quorum queues, and a Nova; both log at debug level."""
    with contextlib.ExitStack() as stack:
        for name in "quorum-rpc", "debug-nova":
            stack.callback(services.stop, lab, name)
        services.start(lab, "quorum-rpc", "debug-nova")
        yield


@pytest.fixture(scope="module")
def link():
    install.apt("mount", "python3-venv")
    with tempfile.TemporaryDirectory(prefix="installation-") as folder:
        command = installation.copy_to(Path(folder))
        command.with_name(STOCK_NAME).symlink_to(command)
        yield command.with_name(STOCK_NAME)


@pytest.fixture
def site(lab, node):
    yield deployers.ConfigFolder(lab, node.dir, node.host)
    for leftover in Path("/dev/shm").glob(f"*{node.host}_*"):
        leftover.unlink()


@contextlib.contextmanager
def deployed(site, link, arguments):
    """Run the agent as helm's user, with a private /run so that the test receives its journal."""
    prefix = [
        *("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /run && exec "$@"'),
        site.folder("run"),
        *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "env", "-i"),
    ]
    subprocess.run(["chown", "-R", f"{UID}:{UID}", site.dir], check=True)
    with Agent(*arguments, prefix=prefix, command=link, cwd="/", umask=0o022) as agent:
        yield agent


@contextlib.contextmanager
def journal_of(site):
    """Yield a growing list of what is sent to journald's socket."""

    def receive():
        with contextlib.suppress(TimeoutError):
            return journal.recv(2**16).decode("latin-1")
        return ""

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(str(site.folder("run/systemd/journal") / "socket"))
        journal.settimeout(0.1)
        with guests.Load(receive, threads=1, pause=0) as reader:
            yield reader.outcomes


def tcp_connections(process):
    """Return the process's connections, or none if it was a short command that has ended."""
    try:
        return process.net_connections("tcp")
    except psutil.NoSuchProcess:
        return []


def broker_ports(agent):
    """Return the ports that stock-named processes connect to, as kolla's and helm's probes do."""
    return {
        connection.raddr.port
        for process in agent.session()
        if STOCK_NAME in title(process)
        for connection in tcp_connections(process)
        if connection.status == psutil.CONN_ESTABLISHED
    }


def ask_as_helm(node):
    return guests.fetch(
        node.socket, "169.254.169.254", "/", router="pod-health-probe-check-ignore-errors"
    )


@pytest.mark.parametrize(
    ("deployer", "listener", "quorum"),
    [
        (deployers.kolla, "amqps", True),
        (deployers.helm, "rabbitmq", True),
        (deployers.rdo, "rabbitmq", False),
        (deployers.debian, "rabbitmq", False),
        (deployers.openstack_ansible, "amqps", True),
    ],
)
@pytest.mark.usefixtures("peers")
def test_a_deployers_setup_works_unchanged(
    lab, cloud, node, site, link, twins, deployer, listener, quorum
):
    arguments, place = deployer(site)
    with journal_of(site) as journal, deployed(site, link, arguments) as agent:

        def log():
            streams = {"stdout": agent.output, "journal": "".join(journal)}
            return streams[place] if place in streams else place.read_text()

        wait.until(lambda: broker_ports(agent), what="a connection before any guest asks")
        assert broker_ports(agent) == {lab.port(listener)}
        assert ask_as_helm(node).status == 404
        node.wait_until_served(twins.red, timeout=30)
        [row] = wait.until(
            lambda: cloud.agents(host=node.host), what="the agent entry", interval=0.2
        )
        assert (row["binary"], row["alive"]) == (STOCK_NAME, True)
        assert {process.uids().effective for process in agent.session()} == {UID}
        if quorum:
            queues = broker.queue_types(lab, QUORUM_VHOST).items()
            assert [kind for name, kind in queues if node.host in name] == ["quorum"] * 3
        wait.until(lambda: f"instance={twins.red.instance_id}" in log(), what="the access line")
        assert agent.stop() == 0
        assert not re.findall(".*(?:is ignored|Traceback| ERROR ).*", log() + agent.output)
        assert lab.secret not in log() + agent.output


def test_one_master_takes_both_agents_files(node, site, link, twins):
    arguments, log = deployers.debian(site)
    dhcp = site.write("dhcp_agent.ini", deployers.DHCP_AGENT)
    typo = site.write("typo.ini", "[DEFAULT]\nmetadata_wokers = 2\n")
    with deployed(site, link, [*arguments, "--config-file", dhcp, "--config-file", typo]) as agent:
        node.wait_until_served(twins.red, timeout=30)
        assert agent.stop() == 0
    assert re.findall(r"(\w+) is ignored", log.read_text()) == ["metadata_wokers"]


def test_a_broker_with_an_unknown_certificate_is_refused(lab, node, twins):
    trustme.CA().cert_pem.write_to_path(node.dir / "ca.pem")
    agent = node.start(
        {
            "transport_url": lab.broker_url("amqps"),
            "metadata_request_deadline": 1,
            "oslo_messaging_rabbit.ssl": True,
            "oslo_messaging_rabbit.ssl_ca_file": node.dir / "ca.pem",
        }
    )
    wait.until(lambda: "certificate verify failed" in agent.output, what="the reason in the log")
    assert node.fetch(twins.red).status == 503


@pytest.mark.usefixtures("peers")
def test_the_request_id_shows_in_the_debug_logs_of_neutron_and_nova(lab, node, twins):
    agent = node.start(
        {
            "transport_url": lab.broker_url(vhost=QUORUM_VHOST),
            "nova_metadata_port": lab.port("debug-nova"),
            **config.QUORUM_QUEUES,
        }
    )
    node.wait_until_served(twins.red)
    with guests.Load(lambda: instance_of(node.fetch(twins.red)), threads=8) as load:
        wait.until(lambda: len(load.outcomes) >= 40, what="40 answers")
    assert agent.stop() == 0
    ids = re.findall(r"(req-[-\w]+).* status=200 .* lookup=(req-[-\w]+)", agent.output)
    assert len(ids) > 40
    assert {own == lookup for own, lookup in ids} == {True, False}, "some lookups are shared"
    neutron, nova = services.log(lab, "quorum-rpc"), services.log(lab, "debug-nova")
    event = "sending reply" if lab.neutron_release.startswith("24.") else "get_ports"
    for own, lookup in ids:
        assert re.search(f"DEBUG .*{lookup}.*{event}", neutron)
        assert re.search(f"DEBUG .*Metadata request headers.*{own}", nova)
