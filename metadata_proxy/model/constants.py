"""The addresses, and the forms of ids, that all parts must agree on."""

import re

METADATA_V4, METADATA_V6 = "169.254.169.254", "fe80::a9fe:a9fe"

# As Neutron writes them. They become parts of paths, commands and rules.
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
