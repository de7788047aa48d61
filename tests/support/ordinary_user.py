"""Run the agent as its systemd unit does: as an ordinary user, with sudo and rootwrap."""

import shutil
import sys
from pathlib import Path

from tests.interop import installation
from tests.lab import install
from tests.support import units

PREFIX = Path("/opt/metadata-proxy")
USER = "daemon"


def private_installation(node):
    """Returns a prefix that runs a command as USER, with a /opt and a sudoers of its own."""
    copy, config = node.folder / "copy", node.folder / "rootwrap.conf"
    installation.copy_to(copy)
    for name in "metadata-proxy", "metadata-proxy-ctl", "metadata-proxy-privsep", "oslo-rootwrap":
        script = Path(sys.executable).with_name(name).read_text().partition("\n")[2]
        (copy / "bin" / name).write_text(f"#!{PREFIX}/bin/python\n{script}")
        (copy / "bin" / name).chmod(0o755)
    filters = shutil.copytree(units.ETC / "rootwrap.d", node.folder / "rootwrap.d")
    config.write_text(f"[DEFAULT]\nfilters_path = {filters}\nexec_dirs = /usr/sbin,/usr/bin\n")
    rootwrap = f"{PREFIX}/bin/oslo-rootwrap {config}"
    (sudoers := node.folder / "sudoers").write_text(
        f"Defaults !fqdn, !syslog\n{USER} ALL = (root) NOPASSWD: {rootwrap} *\n"
    )
    sudoers.chmod(0o440)
    # Only the mounts that change are made private: /run/netns must stay shared with the test.
    script = f"""set -e
        for path in /opt /etc/sudoers; do mount --make-private $(findmnt -no TARGET -T $path); done
        mount -t tmpfs -o mode=755 none /opt
        mount --bind --mkdir {copy} {PREFIX}
        mount --bind {sudoers} /etc/sudoers
        exec setpriv --reuid={USER} --regid={USER} --clear-groups "$@"
    """
    return rootwrap, ["unshare", "--mount", "--propagation=unchanged", "sh", "-c", script, "-"]


def start_arguments(site):
    """Prepare a HostDeployment or Node, and return the arguments that start it as USER."""
    install.apt("sudo")
    rootwrap, prefix = private_installation(site)
    for folder in site.folder, site.broker:
        shutil.chown(folder, USER)
    command = PREFIX / "bin" / "metadata-proxy"
    return {"prefix": prefix, "command": command, "sections": f"root_helper = sudo {rootwrap}"}
