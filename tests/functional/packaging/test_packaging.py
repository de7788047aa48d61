"""The project installed outside the checkout, including tests that run it as another user.

They use the system's Python, since the one that runs the tests may be in a private home.
"""

import json
import pwd
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.lab.install import apt
from tests.support import demo, units, wait
from tests.support.agent import WORKER
from tests.support.privileges import assert_unprivileged, kernel_status

CHECKOUT = Path(__file__).parents[3]
NOBODY = pwd.getpwnam("nobody")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
FILTER, LOGROTATE = (
    "etc/neutron/rootwrap.d/metadata-proxy.filters",
    "etc/logrotate.d/metadata-proxy",
)


@pytest.fixture(scope="module", autouse=True)
def _tools():
    apt("git", "python3-venv")


def run(*command, **options):
    subprocess.run(command, check=True, umask=0o022, **options)


def copy_checkout(target):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(CHECKOUT, target, ignore=ignored)


def install(venv, requirement):
    run("/usr/bin/python3", "-m", "venv", "--without-pip", venv)
    run(*PIP, "--python", venv / "bin/python", "install", "--no-compile", requirement)
    return venv / "bin"


@pytest.fixture(scope="module")
def from_wheel():
    with tempfile.TemporaryDirectory(prefix="mp-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, copy_checkout(folder / "source"))
        shutil.rmtree(folder / "source")
        (wheel,) = folder.glob("*.whl")
        scripts = install(folder / "venv", wheel)
        # Other users cannot save bytecode there, and compiling all of it takes a minute.
        modules = "metadata_proxy.demo.main, metadata_proxy.master.main, reporter.main"
        run(scripts / "python", "-I", "-c", f"import {modules}")
        yield scripts


def test_the_wheels_demo_passes_without_root(from_wheel):
    demo.assert_passes(
        from_wheel / "metadata-proxy-demo", user=NOBODY.pw_uid, group=NOBODY.pw_gid, extra_groups=[]
    )


def test_workers_change_to_the_configured_user(from_wheel, site):
    site.broker.chmod(0o777)
    agent = site.start(
        command=from_wheel / "metadata-proxy",
        metadata_proxy_user="nobody",
        metadata_proxy_group=NOBODY.pw_gid,
    )
    site.boot().assert_served()
    site.heartbeats(2)
    assert site.health("/readyz")[0] == 200
    worker = agent.child(WORKER)
    status = kernel_status(worker)
    assert set(status["Uid"]) == {str(NOBODY.pw_uid)}
    assert set(status["Gid"] + status["Groups"]) == {str(NOBODY.pw_gid)}
    assert_unprivileged(worker)
    # haproxy runs as that user too, and must be able to connect.
    connect = f"import socket; socket.socket(socket.AF_UNIX).connect({str(site.socket)!r})"
    run(from_wheel / "python", "-c", connect, user=NOBODY.pw_uid, group=NOBODY.pw_gid, cwd="/")
    # A change of user clears the kernel's parent-death signal, so check that it was set again.
    worker.suspend()
    agent.master.kill()
    wait.until(lambda: not agent.session(), 5, "the children to end")


def test_check_passes_in_a_folder_that_its_user_may_not_enter(from_wheel, tmp_path):
    """`sudo -u neutron` keeps root's working folder, which is usually /root."""
    apt("dnsmasq-base", "haproxy", "iproute2")
    tmp_path.chmod(0o700)
    (config := from_wheel.parent.with_name("dhcp.ini")).write_text(
        "[DEFAULT]\ntransport_url = rabbit://neutron:secret@192.0.2.1/\n"
        "interface_driver = linuxbridge\nforce_metadata = true\n"
    )
    command = [from_wheel / "metadata-proxy-ctl", "check", "--offline", "--services=dhcp"]
    as_nobody = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "cwd": tmp_path}
    done = subprocess.run([*command, f"--config-file={config}"], capture_output=True, **as_nobody)
    assert (done.returncode, b"ok       haproxy" in done.stdout) == (0, True), done


def install_files(scripts, root, **options):
    """Return the exit status, and each path's result or else the error."""
    command = [scripts / "metadata-proxy-ctl", "install-files", "--json", "--root", root]
    done = subprocess.run(command, capture_output=True, text=True, cwd="/", **options)
    data = json.loads(done.stdout)
    results = {
        each["path"].removeprefix(f"{root}/"): each["result"] for each in data.get("files", ())
    }
    return done.returncode, results or data["error"]


def assert_installs_every_shipped_file(scripts, root):
    status, results = install_files(scripts, root, umask=0o077)
    assert (status, set(results.values())) == (0, {"written"})
    for source in filter(Path.is_file, (CHECKOUT / "etc").rglob("*")):
        if source.name not in ("oslo-config-generator.conf", "metadata-proxy-cleanup"):
            text = source.read_text().replace("/opt/metadata-proxy", str(scripts.parent))
            assert {each.read_text() for each in root.rglob(source.name) if each.is_file()} == {
                text
            }
    assert {each.stat().st_mode & 0o777 for each in root.rglob("*")} == {0o644, 0o755}
    assert (root / "usr/local/bin/metadata-proxy-ctl").resolve() == scripts / "metadata-proxy-ctl"
    assert {FILTER, LOGROTATE, "usr/share/metadata-proxy/metadata-proxy.conf.sample"} < set(results)
    # This fails if a unit names a command that the wheel lacks.
    apt("systemd")
    verify = ["systemd-analyze", "verify", *root.glob("etc/systemd/system/*")]
    assert subprocess.check_output(verify, stderr=subprocess.STDOUT) == b""
    assert units.enabled_by_presets(root) == []


def test_one_command_installs_every_shipped_file(from_wheel, tmp_path):
    assert_installs_every_shipped_file(from_wheel, tmp_path)
    assert set(install_files(from_wheel, tmp_path)[1].values()) == {"unchanged"}


def test_installing_the_files_loses_none_of_an_operators_own(from_wheel, tmp_path):
    masked, neutrons = "etc/systemd/system/metadata-proxy-ovn.service", "etc/logrotate.d/neutron"
    for path in FILTER, masked, neutrons:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / masked).symlink_to("/dev/null")
    (tmp_path / neutrons).write_text("/var/log/neutron/*.log {\n}\n")
    for edit in "first", "second":
        (tmp_path / FILTER).write_text(edit)
        _, results = install_files(from_wheel, tmp_path)
        assert [results[each] for each in (FILTER, masked, LOGROTATE)] == [
            "replaced",
            "skipped",
            "skipped",
        ]
    backups = sorted(tmp_path.glob(f"var/backups/metadata-proxy/{FILTER}*"))
    assert [each.read_text() for each in backups] == ["first", "second"]
    assert ((tmp_path / masked).is_symlink(), (tmp_path / LOGROTATE).exists()) == (True, False)


def test_installing_the_files_needs_root_and_an_installation_of_roots(from_wheel, tmp_path):
    status, error = install_files(from_wheel, tmp_path, user=NOBODY.pw_uid)
    assert (status, error.endswith("run this as root")) == (1, True)
    [module] = from_wheel.parent.glob("lib/*/site-packages/six.py")
    for spoil in partial(module.chmod, 0o664), partial(shutil.chown, module, "nobody"):
        spoil()
        status, error = install_files(from_wheel, tmp_path)
        module.chmod(0o644)
        shutil.chown(module, "root")
        assert (status, f"other than root can change {module}," in error) == (1, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_an_installation_from_a_git_url_is_whole(tmp_path):
    source = copy_checkout(tmp_path / "source")
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Test"]:
        run(*git, *arguments)
    scripts = install(tmp_path / "venv", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    demo.assert_passes(scripts / "metadata-proxy-demo")
    assert_installs_every_shipped_file(scripts, tmp_path / "root")


@pytest.mark.long
def test_the_demo_script_sets_itself_up(tmp_path):
    demo.assert_passes(copy_checkout(tmp_path / "source") / "tools/demo", timeout=240)


@pytest.mark.parametrize("script", [["demo"], ["test", "-e", "unit"]], ids=" ".join)
def test_scripts_explain_how_to_fix_folders_owned_by_root(script):
    with tempfile.TemporaryDirectory(prefix="mp-") as name:
        Path(name).chmod(0o755)
        source = copy_checkout(Path(name, "source"))
        (source / "metadata_proxy.egg-info").mkdir()
        command = [source / "tools" / script[0], *script[1:]]
        as_nobody = {"user": NOBODY.pw_uid, "env": {"PATH": "/usr/bin:/bin"}, "cwd": "/"}
        done = subprocess.run(command, capture_output=True, text=True, **as_nobody)
    assert (done.returncode, f"sudo chown -R nobody {source}" in done.stderr) == (1, True), done
