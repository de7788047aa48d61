"""The interface between the network agent and the servers that answer one network's guests."""

from collections.abc import Mapping
from typing import Protocol

from metadata_proxy.model.guest_status import ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import Port


class NetworkBackend(Protocol):
    """Serves DHCP, DNS and isolated metadata for one network on this host.

    The agent creates a backend for each network that is scheduled here or was found on disk. Each
    pass over a network calls `begin_pass`, then `revive` and `apply`, or else `stop` and `remove`.
    The pass that creates the backend of a newly scheduled network calls only `apply`. Only one
    thread at a time makes a pass, but any thread may call `is_present`, `pids`, `silent_server`,
    `watched_devices` and `last_leases`, and one more thread `newly_leased`.
    A backend never calls Neutron.

    A method that fails raises OSError, and the agent repeats the pass later. The worker may also
    be killed at any point, so a new backend must be able to finish from what is on disk.
    """

    def begin_pass(self, *, review: bool, force_restart: bool) -> None:
        """Start a pass, and note what the operator has asked for since the last one.

        With `review`, `apply` restarts each server whose program or configuration has changed.
        With `force_restart`, it restarts every server. A request lasts until `apply` acts on it.
        """

    def revive(self) -> None:
        """Adopt the servers that an earlier worker left, and start again any that has exited.

        This uses only what was saved, so it works before Neutron has described the network.
        """

    def apply(self, network: Network, ports: Mapping[str, Port], *, verify: bool) -> set[str]:
        """Serve exactly these ports, and return the IDs of the subnets that are now served.

        The agent reports the ports of those subnets as ready, so the backend must have checked
        that its servers answer with the new data. A subnet is left out if its DHCP is off, or if
        `ports` holds no DHCP port of this host with an address in it. With `verify`, the backend
        inspects the host again and does not trust what it remembers from earlier passes.
        """

    def is_healthy(self) -> bool:
        """Return whether the DHCP servers still answer with the data of the last `apply`."""

    def silent_server(self, *, with_proxy: bool) -> str | None:
        """Return the name of a server that does not answer, or "" if all of them do.

        This is the check of `is_healthy`, but a pass may be under way. `with_proxy` also checks the
        metadata proxy. The result is None if no `apply` has set up a server yet.
        """

    def is_restart_deferred(self) -> bool:
        """Return whether a restart waits for those of other networks.

        If so, the backend asks the agent for another pass once the restart may go ahead.
        """

    def finish_restart(self) -> str | None:
        """End a forced restart, and return why it failed.

        The result is empty if the restart worked, and None if no `apply` has attempted it.
        """

    def stop(self) -> None:
        """Stop serving, and remove the servers, the devices and the namespace.

        The record on disk stays, so that after a crash the next worker still knows that it has to
        release the network's DHCP ports. Calling this again does no harm.
        """

    def remove(self) -> None:
        """Delete the record on disk, which is all that is left of the network after `stop`."""

    def is_present(self) -> bool:
        """Return whether the network has a server on this host, whether or not it is running."""

    def pids(self) -> list[int]:
        """Return the process IDs of the network's DHCP servers."""

    def last_leases(self, network: Network, ports: Mapping[str, Port]) -> dict[str, ServiceUse]:
        """Return each port's last lease from this host, by port ID. This never raises OSError.

        A port without a known lease has an empty record. Its `complete_since` must be set if the
        backend could have missed or forgotten a lease, or if another server could have given one.
        """

    def newly_leased(self) -> list[str]:
        """Return the addresses leased or renewed since the last call. This never raises OSError.

        The agent polls this for its DEBUG log, so it must be cheap while nothing changes.
        """

    def watched_devices(self) -> list[tuple[str, str]]:
        """Return the namespace and name of each device that should be attached to the switch."""
