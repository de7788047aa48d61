"""The task pages' blocks that need no cloud, and the guard that every block is run by some test."""

import ast
import re
import subprocess
from pathlib import Path

from tests.lab import config, install
from tests.support import manual

TESTS = Path(__file__).parents[2]
ETC = TESTS.parent / "etc"
NEUTRON_CONF = {"transport_url": "rabbit://neutron:secret@192.0.2.1/"}


def followed_in(paths):
    """The headings that these files pass to a `follow` method."""
    return {
        node.args[0].value
        for path in paths
        if ".follow(" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "follow"
        if node.args and isinstance(node.args[0], ast.Constant)
    }


def headings(language):
    return [block.heading for block in manual.blocks() if block.language == language]


def test_every_shell_block_is_run_by_some_test():
    assert sorted(headings("sh")) == sorted(followed_in(TESTS.rglob("*.py")))
    # A shell block under another label would escape this test.
    labels = {"sh", "text", "ini", "yaml", "dockerfile", ""}
    assert {block.language for block in manual.blocks()} <= labels


def test_every_output_is_compared_outside_the_vm_tests():
    paths = [path for path in TESTS.rglob("*.py") if not path.is_relative_to(TESTS / "vm")]
    assert set(headings("text")) <= followed_in(paths)


def test_the_blocks_of_the_vm_tests_parse_and_name_files_that_exist():
    """Those tests are outside CI, so they would not notice a renamed file."""
    scripts = [manual.block(heading) for heading in followed_in(TESTS.glob("vm/*.py"))]
    for script in scripts:
        subprocess.run(["bash", "-nc", script], check=True)
    named = set(re.findall(r"/usr/share/metadata-proxy/(\S+)", "".join(scripts)))
    assert "systemd/external-reporter.conf" in named
    assert [name for name in named if not any(ETC.glob(name))] == []


def test_the_readme_shows_the_manuals_commands():
    def commands(text):
        return [line.partition("#")[0].strip() for line in text.splitlines()]

    shown = commands((manual.DOCS.parent / "README.md").read_text())
    for heading in "Build the packages", "Install the Debian package", "Swap in":
        assert [line for line in commands(manual.block(heading)) if line not in shown] == []


def test_outputs_may_differ_only_in_ids_pids_ages_and_padding():
    shown = manual.normalised("master  812  ready  9 s\nport  5798419f-71aa-4bc7-acab-8c88940cc6f5")
    real = "master 31337 ready 75 s\nport 93ce1a30-db80-44cc-8468-ad509d28c3db\n"
    assert manual.normalised(real) == shown
    assert manual.normalised(real.replace("ready", "leaving")) != shown


def test_the_selinux_module_compiles(tmp_path):
    install.apt("checkpolicy", "semodule-utils")
    # The test machines have no SELinux, so only see that the file to be loaded exists.
    manual.Shell(tmp_path, names={"semodule -i": "test -s"}).follow("SELinux")
    module, rules = tmp_path / "metadata_proxy.mod", tmp_path / "metadata_proxy.cil"
    subprocess.run(["checkmodule", "-M", "-b", "-C", "-o", rules, module], check=True)
    allowed = "(allow haproxy_t unconfined_service_t (unix_stream_socket (connectto)))"
    assert [line for line in rules.read_text().splitlines() if "allow" in line] == [allowed]


def test_an_offline_check_names_each_mistake(tmp_path):
    install.apt("dnsmasq-base", "haproxy", "iproute2")
    config.write_ini(tmp_path / "neutron.conf", NEUTRON_CONF)
    (tmp_path / "dhcp_agent.ini").write_text(manual.block("In a deployer's CI", "ini"))
    manual.Shell(tmp_path).follow("In a deployer's CI", fails=True)


def test_a_job_can_fail_on_warnings(tmp_path):
    install.apt("jq")
    shell, ini = manual.Shell(tmp_path), tmp_path / "metadata_agent.ini"
    config.write_ini(tmp_path / "neutron.conf", NEUTRON_CONF)
    config.write_ini(ini, {"metadata_proxy_shared_secret": "secret"})
    shell.follow("Fail a job on warnings")
    config.write_ini(ini, {"metadata_proxy_shared_secret": ""})
    assert shell.follow("Fail a job on warnings", fails=True) == "false\n"
