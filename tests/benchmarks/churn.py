"""What tenants and guests do to a fleet, through Neutron's real API."""

import collections
import itertools
import random
import time

from tests.lab.cloud import Cloud

SECONDS_PER_EVENT = 2


class Churn:
    """Each `step` changes one port, and has one unchanged guest renew its lease."""

    def __init__(self, lab, fleet, networks):
        self._cloud, self._fleet, self._networks = Cloud(lab), fleet, networks
        self._names = list(fleet.hosts)
        self._unhinted = sorted(fleet.hosts.keys() - set(fleet.hinted))
        self._random, self._booted = random.Random(1), collections.deque()
        self._events = itertools.cycle(
            [self._boot, self._change_with_hint, self._change_without_hint, self._delete]
        )
        self._changes = itertools.count()
        self._unasked = collections.deque()

    def step(self):
        began = time.monotonic()
        next(self._events)()
        self._fleet.tell("ask_dhcp", *self._guest(self._names))
        # A reply may rest on data that is 5 s old, so a changed guest asks after that time.
        while self._unasked and self._unasked[0][0] < began - 5:
            _, host, port_id, revision = self._unasked.popleft()
            self._fleet.tell("ask_dhcp", host, port_id)
            self._fleet.tell("expect", host, port_id, revision)
        time.sleep(max(0, began + SECONDS_PER_EVENT - time.monotonic()))

    def _guest(self, names):
        host = self._random.choice(names)
        return host, self._random.choice(self._fleet.hosts[host]).id

    def _boot(self):
        host, network = self._random.choice(self._names), self._random.choice(self._networks)
        port_id = self._cloud.port(network, "new", host=host).port_id
        self._fleet.tell("plug", host, port_id)
        self._booted.append((host, port_id))

    def _delete(self):
        if len(self._booted) > 3:
            host, port_id = self._booted.popleft()
            self._fleet.tell("unplug", host, port_id)
            self._cloud.call("DELETE", f"ports/{port_id}")

    def _change(self, names):
        host, port_id = self._guest(names)
        option = {"opt_name": "bootfile-name", "opt_value": f"{next(self._changes)}.efi"}
        port = self._cloud.update("port", port_id, extra_dhcp_opts=[option])
        return host, port_id, port["revision_number"]

    def _change_with_hint(self):
        self._fleet.tell("expect", *self._change(self._fleet.hinted))

    def _change_without_hint(self):
        change = self._change(self._unhinted)
        self._unasked.append((time.monotonic(), *change))
