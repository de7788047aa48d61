"""Import in the master what the messaging libraries import only on first use.

Workers then share that memory, start faster, and need not be able to read our installation
once they have changed user. Nothing here connects or starts a thread.
"""

import importlib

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
    from metadata_proxy.config import broker  # The OVN service loads no messaging library.

    stevedore.DriverManager("oslo.messaging.drivers", broker.driver_name(conf))
    for module in _LATE_IMPORTS:
        importlib.import_module(module)
