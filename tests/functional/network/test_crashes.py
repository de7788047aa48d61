"""A daemon that ends is started again, whatever else is wrong."""

import contextlib
import subprocess

import psutil
import pytest

from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.agent import running as is_running
from tests.support.network_node import DAEMONS, qdhcp

OPTIONS = {"enable_isolated_metadata": True}
# Shorter than the timeout of a start, and than the interval of the audit.
PATIENCE = 15


def served(node):
    network = node.network("10.0.0.0/24")
    port = node.port(network, "10.0.0.5")
    wait.until(lambda: node.states()[network] == "served")
    return network, port


def kill(daemons):
    for each in daemons:
        each.kill()
    wait.until(lambda: not any(map(is_running, daemons)))


def wait_back(node, port, old):
    """Returns the new daemons, once they serve."""
    network = port["network_id"]

    def are_back():
        sockets = qdhcp(network).run("ss", "-Hlntu")
        new = node.daemons(network)
        return ":67 " in sockets and ":80 " in sockets and len(new - old) == len(new) == 2 and new

    new = wait.until(are_back, PATIENCE, "new daemons")
    node.assert_offered(port)
    return new


@pytest.mark.parametrize("program", DAEMONS)
def test_daemon_that_exits_just_after_writing_its_pid_file_is_restarted(running, program):
    network, port = served(running)
    pid_file, done = running.pid_file(network, program), running.folder / f"{program}.killed"
    running.wrap(
        program,
        f'if mkdir {done}; then /usr/sbin/{program} "$@"; kill -9 $(< {pid_file}); exit; fi',
    )
    kill(old := running.daemons(network))
    wait.until(done.exists)
    wait.until(lambda: running.states()[network] == "served", PATIENCE)
    wait_back(running, port, old)
    ends = f"Network {network}: {program} "
    wait.until(lambda: running.agent.output.count(ends) == 2, what="both ends in the log")
    (running.bin / program).unlink()


@pytest.mark.long
def test_crash_looping_daemon_is_restarted_with_pauses(running):
    network, port = served(running)

    def is_paused():
        with contextlib.suppress(OSError, ValueError, psutil.NoSuchProcess):
            psutil.Process(int(running.file(network, "pid").read_text())).kill()
        return f"Network {network}: dnsmasq keeps ending" in running.agent.output

    wait.until(is_paused, 120)
    wait.until(lambda: running.states()[network] == "failing")
    assert not qdhcp(network).processes("dnsmasq")
    wait.until(lambda: running.states()[network] == "served", 90)
    running.assert_offered(port)


def test_daemons_are_revived_before_the_first_sync_and_while_held(node):
    node.start(**OPTIONS)
    network, port = served(node)
    assert node.agent.stop() == 0
    kill(old := node.daemons(network))
    with node.neutron.delaying("get_active_networks_info"):
        node.start(**OPTIONS, host="node-9")
        kill(old := wait_back(node, port, old))
        old = wait_back(node, port, old)
    wait.until(lambda: "host = node-9 may be wrong" in node.agent.output)
    kill(old)
    wait_back(node, port, old)
    assert node.states() == {network: "held"}
    assert "dnsmasq ended while no worker ran" in node.agent.output


@pytest.mark.parametrize("fault", ["read-only", pytest.param("full", marks=pytest.mark.long)])
def test_daemons_are_revived_without_a_writable_disk(node, fault):
    (disk := node.folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", disk], check=True)
    node.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    options = OPTIONS | {name: disk / name for name in ("dhcp_confs", "external_pids")}
    node.start(**options, dnsmasq_base_log_dir=disk / "logs")
    network, port = served(node)
    (worker := node.agent.child(DHCP_WORKER)).suspend()
    kill(old := node.daemons(network))
    if fault == "full":
        for pid_file in [*disk.rglob("*pid"), *disk.rglob("*.haproxy")]:
            pid_file.unlink()  # Otherwise the old files' space could hold the new pid files.
        with contextlib.suppress(OSError):
            (disk / "filler").write_bytes(bytes(2**20))
    else:
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    worker.resume()
    kill(old := wait_back(node, port, old))
    diskless = wait_back(node, port, old)

    # The next worker adopts the daemons without pid files, and leaves them running.
    worker.kill()
    node.agent.child(DHCP_WORKER, other_than=[worker])
    node.wait_synced()
    assert "cannot write in" in node.ctl("restart")["networks"][0]["error"]
    assert node.daemons(network) == diskless
    wait.until(lambda: "dnsmasq is not restarted: cannot write" in node.agent.output)

    subprocess.run(["mount", "-o", "remount,rw,size=4m", disk], check=True)
    node.assert_offered(node.port(network, "10.0.0.6"))
    pid_files = [*disk.rglob("pid"), *disk.rglob("*.haproxy")]
    assert {int(each.read_text()) for each in pid_files} == {p.pid for p in node.daemons(network)}
