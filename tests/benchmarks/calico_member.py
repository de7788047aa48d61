"""Many Calico hosts in one process: each has a real source, with its own threads and connections.

`calico` runs this as a program. Its arguments are the source's settings as JSON, then the hosts.
It prints each port's id when its host first knows it, with the time. It ends when its input does.
"""

import json
import logging
import os
import sys
import threading
import time

from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.sources.calico.client import EtcdClient
from metadata_proxy.sources.calico.keys import Keys
from metadata_proxy.sources.calico.settings import EtcdSettings
from metadata_proxy.sources.calico.source import CalicoSource
from tests.support.observer import Observer


class Host(Observer):
    def on_change(self, inventory):
        for key in inventory.ports.keys() - self.latest.ports.keys():
            os.write(1, f"{key} {time.monotonic()}\n".encode())
        self.latest = inventory


def main(options, *hosts):
    logging.disable(logging.ERROR)  # Every host would log each outage.
    threading.stack_size(2**19)
    settings, threads = EtcdSettings(("127.0.0.1",), **json.loads(options)), ThreadGroup()
    os.write(1, f"member-{os.getpid()} 0\n".encode())
    sys.stdin.readline()
    for host in hosts:
        CalicoSource(EtcdClient(settings), Keys(host), threads).watch(Host())
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
