"""The image of tools/packaging/Containerfile, built as its page says and then run.

Needs root, but no registry: the base is a Debian tree, laid out as the deployers' images are.
`buildah run` keeps /proc/sys read-only, so the DHCP service can start there but serve no network.
"""

import contextlib
import json
import os
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest

from metadata_proxy.model.constants import STOCK_PROGRAMS
from tests.lab import install
from tests.lab.layout import Lab
from tests.support import manual, wait
from tests.support.agent import DHCP_WORKER, HELPER, MASTER, WORKER, Agent, title
from tests.support.network_node import DAEMONS, Node
from tests.support.privileges import kernel_status
from tests.vm import image as debian

CHECKOUT = Path(__file__).parents[2]
STOCK, IMAGE = "localhost/stock", "localhost/metadata-proxy"
UID = 42424
STOCK_BIN = "/var/lib/openstack/bin"
STOCK_PATH = f"{STOCK_BIN}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ROOTWRAP = "neutron-rootwrap /etc/neutron/rootwrap.conf"
MAKE_STOCK = f"""
dpkg --purge nftables python3-venv
useradd --uid {UID} --user-group neutron
mkdir -p {STOCK_BIN} /etc/neutron/rootwrap.d /run/netns
for name in {" ".join(STOCK_PROGRAMS)}; do ln -s /bin/false {STOCK_BIN}/$name; done
ln -s /usr/bin/python3 {STOCK_BIN}/python
cp /usr/bin/oslo-rootwrap {STOCK_BIN}/neutron-rootwrap
cat >/etc/neutron/rootwrap.conf <<END
[DEFAULT]
filters_path = /etc/neutron/rootwrap.d
exec_dirs = {STOCK_BIN},/usr/sbin,/usr/bin
END
cat >/etc/sudoers.d/neutron <<END
Defaults !fqdn, !syslog, secure_path="{STOCK_PATH}"
neutron ALL = (root) NOPASSWD: {STOCK_BIN}/{ROOTWRAP} *
END
printf '[global]\\ncert = /etc/host-ca.pem\\n' >/etc/pip.conf
"""
# What the helper needs besides a container's default capabilities.
PRIVILEGED = "--cap-add=CAP_NET_ADMIN,CAP_NET_RAW,CAP_SYS_ADMIN,CAP_SYS_PTRACE"
# `buildah run` has no option for a read-only root. The mounts are the container's own.
AS_HELM = f"""
mount -t tmpfs none /run/netns
mount -o remount,bind,ro /
test ! -w /opt
exec setpriv --reuid={UID} --regid={UID} --clear-groups "$@"
"""


class Buildah:
    """buildah, with all its images and containers in `folder`."""

    def __init__(self, folder):
        storage = folder / "storage.conf"
        storage.write_text(
            '[storage]\ndriver = "overlay"\n'
            f'graphroot = "{folder}/root"\nrunroot = "{folder}/run"\n'
        )
        self.environment = os.environ | {
            "CONTAINERS_STORAGE_CONF": str(storage),
            "BUILDAH_ISOLATION": "chroot",
        }

    def __call__(self, *argv):
        done = subprocess.run(
            ["buildah", *map(str, argv)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    @contextlib.contextmanager
    def container(self, image):
        name = self("from", "--pull-never", image)
        try:
            yield name
        finally:
            self("rm", name)

    def config(self, image):
        return json.loads(self("inspect", "--type=image", image))["OCIv1"]["config"]


def make_stock_image(buildah):
    tree = debian.tree(Lab.from_environment())
    with buildah.container("scratch") as container:
        root = Path(buildah("mount", container))
        copy = 'tar -cC "$1" --exclude=./boot --exclude=./usr/lib/modules . | tar -xC "$2"'
        subprocess.run(["bash", "-eo", "pipefail", "-c", copy, "-", tree, root], check=True)
        # pip must trust what this machine trusts, which may be a package cache.
        trusted = Path(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile)
        (root / "etc/host-ca.pem").write_bytes(trusted.read_bytes())
        buildah("config", "--env", f"PATH={STOCK_PATH}", container)
        buildah("run", container, "sh", "-ec", MAKE_STOCK)
        as_kolla = "--user", "neutron", "--entrypoint", '["env"]', "--cmd", "stock_start"
        buildah("config", *as_kolla, container)
        buildah("commit", container, STOCK)


@pytest.fixture(scope="module")
def buildah():
    install.apt("buildah")
    with tempfile.TemporaryDirectory(prefix="mp-images-", dir="/var/tmp") as folder:
        buildah = Buildah(Path(folder))
        try:
            make_stock_image(buildah)
            # buildah reports its progress on standard error.
            shell = manual.Shell(CHECKOUT, buildah.environment, {"buildah ": "2>&1 buildah "})
            shell.follow("Build the image", stock=STOCK, image=IMAGE)
            yield buildah
        finally:
            buildah("rm", "--all")
            buildah("rmi", "--all", "--force")
            # The overlay driver can leave its folder mounted on itself.
            subprocess.run(["umount", "--quiet", f"{folder}/root/overlay"])


@pytest.fixture
def container(buildah):
    with buildah.container(IMAGE) as name:
        yield name


@pytest.fixture
def node(container):
    """A sealed network node. It asks for `container`, so that it is closed first."""
    with Node() as node:
        for folder in node.folder, node.broker:
            os.chown(folder, UID, UID)
        yield node


def launch(buildah, container, node, name, options, through=()):
    """Start an agent by its bare name, as both deployers do."""
    mounts = []
    for path in "/tmp", "/dev/shm":
        (source := node.folder / Path(path).name).mkdir()
        source.chmod(0o1777)
        mounts.append(f"--volume={source}:{path}")
    mounts.append(f"--volume={node.folder}:{node.folder}")
    run = "run", *mounts, *options, container, *through, "sh", "-c", 'exec "$@"', "-"
    agent = name, "--config-file", node.config, f"--health-bind=127.0.0.1:{node.health_port}"
    how = {"prefix": node.namespace.prefix, "command": "buildah", "env": buildah.environment}
    node.agent = node.enter_context(Agent(*run, *agent, **how))


def launch_dhcp(buildah, container, node, mode):
    node.configure(dhcp_mode=mode, interface_driver="linuxbridge", enable_isolated_metadata=True)
    with node.config.open("a") as file:
        file.write(f"root_helper = sudo {ROOTWRAP}\n")
    options, through = (PRIVILEGED, "--user=root"), ("sh", "-ec", AS_HELM, "-")
    launch(buildah, container, node, "neutron-dhcp-agent", options, through)


def add_failing_wrappers(buildah, container):
    """kolla's wrappers fail like this when `neutron` runs them, since they start containers."""
    root = Path(buildah("mount", container))
    for name in DAEMONS:
        wrapper = root / "usr/local/bin" / name
        wrapper.write_text("#!/bin/sh\necho no access to the engine >&2\nexit 1\n")
        wrapper.chmod(0o755)


def process(node, role):
    def find():
        return next(
            (each for each in node.namespace.processes() if title(each).startswith(role)), None
        )

    return wait.until(find, what=role)


def stop(node):
    process(node, MASTER).terminate()
    assert node.agent.popen.wait(30) == 0


def test_the_stock_image_is_changed_only_by_the_links_on_its_path(buildah):
    stock, ours = buildah.config(STOCK), buildah.config(IMAGE)
    assert ours == stock | {"Env": [f"PATH=/opt/metadata-proxy/stock-names:{STOCK_PATH}"]}


def test_the_stock_names_are_ours_and_python_is_not(buildah, container):
    script = 'for name; do command -v "$name"; done'
    names = *STOCK_PROGRAMS, "python", "nft", "metadata-proxy-ctl"
    assert buildah("run", container, "sh", "-ec", script, "-", *names).split() == [
        *(f"/opt/metadata-proxy/stock-names/{name}" for name in STOCK_PROGRAMS),
        f"{STOCK_BIN}/python",
        "/usr/sbin/nft",
        "/usr/local/bin/metadata-proxy-ctl",
    ]


def test_the_agents_user_cannot_change_what_runs_as_root(buildah, container):
    paths = "/opt/metadata-proxy", "/etc/neutron/rootwrap.d"
    assert buildah("run", container, "find", *paths, "-writable", "-o", "!", "-user", "root") == ""


def test_the_metadata_service_answers_without_capabilities(buildah, container, node):
    node.configure()
    launch(buildah, container, node, "neutron-metadata-agent", ["--cap-drop=ALL"])
    node.wait_synced()
    node.boot().wait_served()
    worker = process(node, WORKER)
    assert (worker.uids().effective, int(kernel_status(worker)["CapPrm"][0], 16)) == (UID, 0)
    stop(node)


@pytest.mark.parametrize("mode", ["dnsmasq", "builtin"])
def test_the_helper_starts_through_rootwrap_on_a_read_only_root(buildah, container, node, mode):
    if mode == "builtin":
        add_failing_wrappers(buildah, container)
    launch_dhcp(buildah, container, node, mode)
    node.wait_synced()
    assert process(node, DHCP_WORKER).uids().effective == UID
    assert process(node, HELPER).uids().effective == 0
    stop(node)


def test_dnsmasq_mode_does_not_start_with_wrappers_that_fail(buildah, container, node):
    add_failing_wrappers(buildah, container)
    launch_dhcp(buildah, container, node, "dnsmasq")
    assert node.agent.popen.wait(60) != 0
    assert "`dnsmasq --version` failed: no access to the engine" in node.agent.output
