"""Guests that renew every few seconds, and ask for their names and their metadata in between."""

import contextlib
import time

from tests.lab.running_guest import RunningGuest
from tests.support import wait
from tests.support.guest import Load


class BusyGuest(contextlib.ExitStack):
    """A guest that tries each query and request once. `failures` lists failures by service."""

    def __init__(self, server, running):
        super().__init__()
        self._server, self.running = server, running
        self.failures = {"dns": [], "metadata": []}
        self._rounds = self.enter_context(Load(self._ask, 1, pause=0.5, limit=900)).outcomes

    def _ask(self):
        guest = self._server.guest
        if (answer := self.running.resolve(self._server.name)) != [guest.ip]:
            self.failures["dns"].append((time.strftime("%X"), answer))
        if (answer := self.running.instance_id()) != guest.instance_id:
            self.failures["metadata"].append((time.strftime("%X"), answer))

    def progress(self):
        return len(self.running.leases()), len(self._rounds)

    def has_gone_on(self, since):
        """Whether the guest has renewed and finished a whole round since that `progress()`."""
        leases, rounds = self.progress()
        return leases > since[0] and rounds > since[1] + 1

    def all_failures(self):
        rebinds = [lease for lease in self.running.leases()[1:] if lease.reason != "RENEW"]
        found = self.failures | {"dhcp": self.running.unanswered() + rebinds}
        return {service: each for service, each in found.items() if each}


class BusyGuests(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._guests = {}

    def add(self, server, **how):
        """Start the server's DHCP client, and return it once the guest is served."""
        running = self.enter_context(RunningGuest(server.vm, **how))
        server.assert_answered(running)
        self._guests[server.guest.hostname] = self.enter_context(BusyGuest(server, running))
        return running

    @contextlib.contextmanager
    def changing_servers(self):
        """Allow each guest one broken connection in the block, since TCP cannot change servers."""
        self._assert_no_failures()
        yield
        self._wait_for_more()
        for guest in self._guests.values():
            failures = guest.failures["metadata"]
            if len(failures) == 1 and isinstance(
                failures[0][1], ConnectionResetError | TimeoutError
            ):
                print("A connection broke:", failures.pop())
        self._assert_no_failures()

    def assert_undisturbed(self):
        """Check that every guest is still served after it has flushed its neighbour cache."""
        for guest in self._guests.values():
            guest.running.forget_neighbours()
        self._wait_for_more()
        self._assert_no_failures()

    def _assert_no_failures(self):
        failures = {name: guest.all_failures() for name, guest in self._guests.items()}
        assert not any(failures.values()), str(failures)

    def _wait_for_more(self):
        before = [(guest, guest.progress()) for guest in self._guests.values()]

        def have_gone_on():
            return all(guest.has_gone_on(since) for guest, since in before)

        wait.until(have_gone_on, 120, "each guest to renew and ask again", interval=0.2)
