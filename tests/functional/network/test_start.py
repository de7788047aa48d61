"""What keeps the DHCP service from starting on a node, and what must not."""

import contextlib
import os
import subprocess
import sys

import pytest

from metadata_proxy.agents.network import stock_agent
from tests.support import wait
from tests.support.agent import COMMAND
from tests.support.dhcp_clients import Namespace

# The titles of Neutron 29's agent and of Neutron 24's. The interop tests use the real agent.
MASTER = """import setproctitle, sys
setproctitle.setproctitle(f"neutron-dhcp-agent: master process [{' '.join(sys.argv)}]")
"""
RETITLED = """import setproctitle
setproctitle.setproctitle(f"neutron-dhcp-agent ({setproctitle.getproctitle()})")
"""


@contextlib.contextmanager
def look_alike(script, *argv, prefix=(), text=MASTER, **popen):
    script.write_text(f"{text}import sys\nprint(flush=True)\nsys.stdin.read()\n")
    command = [*prefix, sys.executable, script, *argv]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **popen) as it:
        it.stdout.readline()
        yield it.pid


def config(path, **options):
    path.write_text("[DEFAULT]\n" + "".join(f"{k} = {v}\n" for k, v in options.items()))
    return path


def test_agent_refuses_to_start_beside_the_stock_agent(node):
    theirs = config(node.folder / "stock.conf", state_path=node.folder)
    script, prefix = node.bin / stock_agent.NAME, node.namespace.prefix
    with look_alike(script, "--config-file", theirs, prefix=prefix) as pid:
        assert node.start().popen.wait(60) == 1
        assert f"neutron-dhcp-agent is running as pid {pid}" in node.agent.output
        node.start(dhcp_mode="host")
        wait.until(lambda: node.agent.children("metadata-proxy: dhcp worker"), what="host mode")


def test_agent_starts_under_the_stock_name(node):
    (link := node.bin / stock_agent.NAME).symlink_to(COMMAND)
    node.start(command=link)
    node.wait_synced()


def test_only_a_stock_agent_on_the_same_files_conflicts(tmp_path):
    script, confs, other = tmp_path / stock_agent.NAME, tmp_path / "dhcp", tmp_path / "other"
    for folder in confs, other:
        folder.mkdir()
    same = config(tmp_path / "same.conf", state_path=tmp_path)
    apart = config(other / "apart.conf", state_path=other)
    shared = config(tmp_path / "shared.ini", state_path=other, dhcp_confs="$state_path/../dhcp")

    def conflicts(*argv, program=script, **how):
        with look_alike(program, *argv, **how) as pid:
            return stock_agent.conflicting(tmp_path, confs) == [pid]

    assert conflicts("--config-file", same)
    assert conflicts("--config-file", same, text=RETITLED)
    assert conflicts(f"--config-file={same}", text=""), "before it has set its title"
    assert conflicts("--config-file", apart, "--config-dir", ".", cwd=tmp_path)
    assert conflicts("--config-file", shared, "--config-file", "/nonexistent")
    assert conflicts("--config-file", apart, "--state_path", tmp_path)
    assert not conflicts("--config-file", same, "--config-file", apart)
    assert not conflicts(stock_agent.NAME, "--config-file", same, program=other / "less", text="")
    with Namespace() as elsewhere:
        assert not conflicts("--config-file", same, prefix=elsewhere.prefix)
    own_volume = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs none {confs} && exec "$@"',
        "-",
    ]
    assert not conflicts("--config-file", shared, prefix=own_volume)
    script.unlink()
    script.symlink_to(tmp_path / "metadata-proxy")
    assert not conflicts("--config-file", same, text="")


@pytest.mark.parametrize("mode", ["dnsmasq", "host"])
def test_an_old_kernel_is_refused(node, mode):
    agent = node.start(prefix=["setarch", "--uname-2.6"], dhcp_mode=mode)
    assert agent.popen.wait(60) == os.EX_CONFIG
    assert "is too old; the DHCP service needs 5.3 or later" in agent.output
