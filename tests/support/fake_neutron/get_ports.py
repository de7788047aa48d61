"""The demo's stand-in Neutron, made to record its lookups and to fail on demand."""

import contextlib

from metadata_proxy.demo import neutron
from tests.support.held_replies import HeldReplies


class Neutron(neutron.DemoNeutron):
    def __init__(self, transport_url):
        super().__init__(transport_url)
        self.lookups = []
        self.widen = False
        self._fault = None

    def get_ports(self, filters):
        self.lookups.append(filters)
        ports = super().get_ports({} if self.widen else filters)
        if fault := self._fault:
            fault(filters)
        return ports

    def lookups_of(self, text):
        """The lookups that name this id or address; health probes make others."""
        return [filters for filters in self.lookups if text in str(filters)]

    @contextlib.contextmanager
    def fault(self, function):
        """Call `function(filters)` after each lookup has read the ports, before it replies."""
        self._fault = function
        try:
            yield
        finally:
            self._fault = None

    @contextlib.contextmanager
    def holding(self, text=""):
        """Delay the replies to lookups that name `text` until the block ends."""
        held = HeldReplies()
        try:
            with self.fault(lambda filters: text in str(filters) and held.hold(filters)):
                yield held
        finally:
            held.release()
