"""What tools/package builds. tests/vm installs the Debian package under real systemd."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from metadata_proxy.ctl.main import build_parser
from tests.lab import install
from tests.support import demo, manual, packages, units

pytestmark = pytest.mark.timeout(1200)

PREFIX = "usr/lib/metadata-proxy"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(target):
    """A clone, with the changes that are not committed yet."""
    output("git", "-c", "safe.directory=*", "clone", "-q", packages.CHECKOUT, target)
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(packages.CHECKOUT, target, ignore=ignored, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def checkout():
    """A checkout in which the manual's commands have built the packages."""
    packages.install_build_tools()
    with tempfile.TemporaryDirectory(prefix="mp-") as folder:
        Path(folder).chmod(0o755)
        source = copy_checkout(Path(folder, "source"))
        # pip warns of this machine's settings on standard error.
        names = {"sudo apt-get install -y": "dpkg-query -W", "tools/package": "tools/package 2>&1"}
        manual.Shell(source, names=names).follow("Build the packages")
        yield source


@pytest.fixture(scope="module")
def deb(checkout):
    [package] = checkout.glob("dist/*.deb")
    return package


@pytest.fixture(scope="module")
def files(checkout, deb):
    output("dpkg-deb", "--extract", deb, root := checkout.with_name("files"))
    # The environment's link to Python is relative.
    (root / "usr/bin/python3").symlink_to("/usr/bin/python3")
    return root


def subcommands():
    return re.search(r"\{(.*?)\}", build_parser().format_usage())[1].split(",")


def test_lintian_finds_no_error_and_none_is_overridden(deb, files):
    install.apt("lintian")
    assert "E: " not in output("lintian", "--fail-on", "error", deb)
    assert not (files / "usr/share/lintian").exists()


def test_the_package_has_exactly_the_locked_libraries_and_needs_none_of_debians(deb, files):
    lock = (packages.CHECKOUT / "tools/packaging/requirements.txt").read_text()
    pins = re.findall(r"^([\w-]+)==(\S+) (?!; python_full_version >=)", lock, re.MULTILINE)
    found = {each.stem.lower() for each in (files / PREFIX).glob("lib/*/*/*.dist-info")}
    found = {each for each in found if not each.startswith("metadata_proxy-")}
    assert {re.sub(r"[._]", "-", each) for each in found} == {
        f"{name}-{version}".replace(".", "-") for name, version in pins
    }
    assert "include-system-site-packages = false" in (files / PREFIX / "pyvenv.cfg").read_text()
    assert "python3-" not in output("dpkg-deb", "--field", deb, "Depends")
    assert not list(files.glob("usr/lib/python*")) + list(files.glob("etc"))


def test_the_packaged_demo_passes(files):
    """The build removes parts of the libraries, and this shows that the agent needs none."""
    script = files.with_name("demo")
    script.write_text(
        f"#!/bin/sh\nexec {files}/{PREFIX}/bin/python {files}/{PREFIX}/bin/metadata-proxy-demo\n"
    )
    script.chmod(0o755)
    demo.assert_passes(script)


def test_the_units_and_the_filter_name_files_of_the_package(files):
    shipped = [*files.glob("lib/systemd/system/*"), *files.glob("usr/share/neutron/rootwrap/*")]
    named = set(
        re.findall(r"/(\w[\w/-]*/bin/metadata-proxy[\w-]*)", "".join(map(Path.read_text, shipped)))
    )
    assert len(named) == 4
    assert [each for each in named if not (files / each).is_file()] == []


def test_an_images_first_boot_enables_no_unit(files, tmp_path):
    install.apt("systemd")
    shutil.copytree(files / "lib", tmp_path / "lib")
    assert units.enabled_by_presets(tmp_path) == []


def test_each_command_has_a_man_page_and_completion(files):
    install.apt("man-db")
    commands = [each.name for each in files.glob("usr/bin/metadata-proxy*")]
    assert len(commands) == 4
    for command in commands:
        page = output("man", "--local-file", files / f"usr/share/man/man8/{command}.8.gz")
        assert ("SYNOPSIS" in page, "--help" in page or "[-h]" in page) == (True, True)
        assert (files / "usr/share/bash-completion/completions" / command).is_file()


def test_bash_completes_subcommands_and_their_flags(files):
    def completions(*words):
        script = f"""source {files}/usr/share/bash-completion/completions/metadata-proxy-ctl
            COMP_WORDS=(metadata-proxy-ctl "$@") COMP_CWORD=$#
            $(complete -p metadata-proxy-ctl | grep -oP '(?<=-F )\\S+')
            echo "${{COMPREPLY[@]}}" """
        return output("bash", "-c", script, "-", *words).split()

    assert sorted(completions("")) == sorted(subcommands())
    assert completions("check", "--off") == ["--offline"]


def test_the_wheel_installs_as_the_manual_says(checkout):
    prefix, root = checkout.with_name("venv"), checkout.with_name("root")
    names = {
        "/opt/metadata-proxy": prefix,
        "install -q": "install 2>&1 -q",
        "install-files": f"install-files --root {root}",
    }
    manual.Shell(checkout, names=names).follow("Install the wheel")
    assert (
        f"ExecStart={prefix}/bin/"
        in (root / "etc/systemd/system/metadata-proxy.service").read_text()
    )
    output(prefix / "bin/pip", "check")


def test_a_download_with_another_hash_ends_the_build(tmp_path):
    source = copy_checkout(tmp_path / "source")
    lock = source / "tools/packaging/build-requirements.txt"
    lock.write_text(re.sub(r"(?<=sha256:)\w{8}", "00000000", lock.read_text()))
    done = subprocess.run([source / "tools/package"], capture_output=True, text=True)
    assert (done.returncode, "DO NOT MATCH THE HASHES" in done.stderr) == (1, True)
    assert not (source / "dist").exists()
