"""The command line, the stock agent's options and reloading."""

import signal
import stat
import subprocess

import pytest

from tests.lab import install
from tests.support import wait
from tests.support.agent import WORKER


def start_without_health(site, *argv):
    agent = site.launch(*argv)
    wait.until(lambda: agent.children() and site.neutron.reports, 60, "the first heartbeat")
    return agent


def test_later_config_files_and_directories_override_earlier_ones(site):
    install.apt("iproute2")
    site.configure(metadata_workers=1, metadata_backlog=16, host="first", stock_only_option=1)
    site.socket = site.folder / "made" / "socket"
    second, directory = site.folder / "second.ini", site.folder / "conf.d"
    second.write_text("[DEFAULT]\nmetadata_workers = 3\nmetadata_backlog = 512\nhost = second\n")
    directory.mkdir()
    (directory / "a.conf").write_text(
        "[DEFAULT]\nhost = third\nmetadata_proxy_socket = $state_path/made/socket\n"
    )
    agent = start_without_health(
        site, "--config-file", second, "--config-dir", directory, "--services", "metadata"
    )
    site.boot().assert_served()
    assert site.neutron.reports[0].state["host"] == "third"
    assert len(agent.children(WORKER)) == 3
    listener = subprocess.check_output(["ss", "-xlH", "src", site.socket], text=True)
    assert listener.split()[3] == "512"
    assert stat.S_IMODE(site.socket.stat().st_mode) == 0o644
    assert stat.S_IMODE(site.socket.parent.stat().st_mode) == 0o755
    assert agent.master.net_connections("tcp") == [], "the health listener is off by default"


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({"metadata_proxy_socket_mode": "group"}, 0o664),
        ({"metadata_proxy_socket_mode": "all"}, 0o666),
    ],
)
def test_socket_mode_follows_the_options(site, options, mode):
    site.socket.write_text("left by another program")
    site.start(**options)
    assert site.socket.stat().st_mode == stat.S_IFSOCK | mode
    private = site.folder / "metadata-proxy.metadata"
    assert private.stat().st_mode & 0o066 == 0


@pytest.mark.parametrize(
    ("argv", "options", "named"),
    [
        (["--services", "dns"], {}, "dns"),
        (["--health-bind", "nowhere"], {}, "nowhere"),
        (["--config-file", "/nonexistent.ini"], {}, "/nonexistent.ini"),
        (["--config-file"], {}, "--config-file: expected one argument"),
        ([], {"logging_default_format_string": "%(mesage)s"}, "logging_default_format_string"),
        ([], {"metadata_workers": "many"}, "metadata_workers"),
        ([], {"metadata_proxy_user": "no-such-user"}, "no-such-user"),
        ([], {"nova_metadata_protocol": "https", "auth_ca_cert": "/no/ca.pem"}, "/no/ca.pem"),
    ],
)
def test_bad_settings_get_a_clear_error(site, argv, options, named):
    site.configure(**options)
    agent = site.launch(*argv)
    assert agent.popen.wait(30) == 78
    assert named in agent.output
    assert "Traceback" not in agent.output
    assert agent.session() == []


def test_workers_that_change_user_need_not_read_the_installation(site, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "private"))
    site.broker.chmod(0o777)
    site.start(metadata_proxy_user="nobody")
    site.boot().assert_served()


def test_a_second_master_leaves_the_first_alone(site):
    first = site.start()
    second = site.launch()
    assert second.popen.wait(30) != 0
    assert "Traceback" not in second.output
    site.boot().assert_served()
    assert site.health("/livez")[0] == 200
    assert first.stop() == 0


def test_sighup_applies_a_good_config_and_survives_a_bad_one(site):
    agent = site.start()
    vm = site.boot()
    site.configure(metadata_workers="many")
    agent.signal(signal.SIGHUP)
    wait.until(lambda: "many" in agent.output, what="the complaint")
    # Children started from now on must get the old settings too.
    victims = agent.children()
    for victim in victims:
        victim.kill()
    agent.child(WORKER, other_than=victims)
    vm.assert_served()
    site.heartbeats(2)

    site.nova.secret = "rotated"
    site.configure(metadata_workers=2)
    old = agent.child(WORKER)
    agent.signal(signal.SIGHUP)
    wait.until(lambda: old not in agent.children(), what="the old worker to end")
    wait.until(lambda: len(agent.children(WORKER)) == 2, what="two workers")
    vm.assert_served()
    assert agent.master.num_threads() == 1
