"""Runs Debian's cloud-init OpenStack reader in a guest's namespace, and nowhere else.

The package is unpacked rather than installed, so nothing of it can start on this machine.
"""

import json
import subprocess

from tests.interop import wiring
from tests.lab import install

URLS = {
    "ipv4": f"http://{wiring.METADATA_V4}",
    "ipv6": f"http://[{wiring.METADATA_V6}%25{wiring.GUEST_DEVICE}]",
}
LIBRARIES = (
    "python3-configobj",
    "python3-jinja2",
    "python3-jsonpatch",
    "python3-jsonschema",
    "python3-netifaces",
    "python3-oauthlib",
    "python3-requests",
    "python3-serial",
    "python3-yaml",
)
# No retries: they would hide a failed request.
PROGRAM = """
import json, sys
from cloudinit.sources.DataSourceOpenStack import read_metadata_service
json.dump(read_metadata_service(sys.argv[1], timeout=10, retries=0), sys.stdout, default=bytes.hex)
"""


class CloudInit:
    def __init__(self, lab):
        install.apt("procps", *LIBRARIES)
        self._modules = install.unpack(lab, "cloud-init") / "usr/lib/python3/dist-packages"

    def read(self, namespace, family="ipv4"):
        """Everything the reader found, with `userdata` as bytes."""
        namespace.assert_sealed(wiring.GUEST_DEVICE)
        # An environment of its own, so that no proxy setting applies.
        python = ["env", "-i", f"PYTHONPATH={self._modules}", "/usr/bin/python3", "-P"]
        command = [*namespace.prefix, *python, "-c", PROGRAM, URLS[family]]
        found = json.loads(subprocess.check_output(command, timeout=120))
        return found | {"userdata": bytes.fromhex(found["userdata"])}
