"""Import in the master what the messaging libraries import only on first use.

Workers then share that memory, start faster, and need not be able to read our installation
once they have changed user. Nothing here connects or starts a thread.
"""

import importlib

import oslo_messaging
import stevedore
from oslo_config import cfg

_LATE_IMPORTS = (
    "concurrent.futures.thread",
    "encodings.idna",
    "encodings.latin_1",
    "kombu.transport.pyamqp",
    "kombu.connection",
    "kombu.messaging",
)


def driver(conf: cfg.ConfigOpts) -> None:
    scheme = oslo_messaging.TransportURL.parse(conf).transport.split("+")[0]
    stevedore.DriverManager("oslo.messaging.drivers", scheme)
    for module in _LATE_IMPORTS:
        importlib.import_module(module)
