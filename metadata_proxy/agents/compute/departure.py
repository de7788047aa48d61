"""What each part of a compute worker does when the worker hands over to the next one."""

import threading
from dataclasses import dataclass, field

from metadata_proxy.agents.compute.drop_poller import DropPoller
from metadata_proxy.agents.compute.packet_loop import PacketLoop
from metadata_proxy.agents.compute.rule_sync import RuleSync
from metadata_proxy.agents.compute.state_store import StateStore
from metadata_proxy.agents.compute.succession import Succession
from metadata_proxy.agents.compute.tap_pinner import TapPinner
from metadata_proxy.protocols.dns.resolver import Resolver

# How long a worker waits for the answers to its open DNS queries before it exits. The second limit
# holds if no successor runs yet, so that new requests wait meanwhile.
_DRAIN_SECONDS, _DRAIN_ALONE_SECONDS = 10, 2


@dataclass(frozen=True)
class Departure:
    succession: Succession
    store: StateStore
    rules: RuleSync
    packet_loop: PacketLoop
    resolver: Resolver | None
    drop_poller: DropPoller
    pinner: TapPinner
    _frames_done: threading.Event = field(default_factory=threading.Event)

    def serve_frames(self) -> None:
        """Run the packet loop, and note when it has ended."""
        try:
            self.packet_loop.run()
        except OSError:
            if not self.rules.closed:  # A stop deletes the device that the loop reads.
                raise
        finally:
            self._frames_done.set()

    def run(self) -> None:
        """The thread that answers a successor. It ends once the successor owns the namespace."""
        self.succession.run(self._freeze, self._thaw, self._retire)

    def finish(self) -> None:
        """Answer what has been read, and leave the state if no successor has taken it."""
        if self.resolver:
            has_successor = self.succession.is_replaced
            self.resolver.drain(_DRAIN_SECONDS if has_successor else _DRAIN_ALONE_SECONDS)
        self.packet_loop.stop()
        self._frames_done.wait(_DRAIN_ALONE_SECONDS)
        self.succession.leave_state(self._freeze)

    def _freeze(self) -> bytes:
        self.drop_poller.refresh()
        self.succession.pause()
        return self.store.export()

    def _thaw(self) -> None:
        self.succession.is_owner.set()
        self.store.thaw()
        self.pinner.changed.set()
        self.rules.changed.set()

    def _retire(self) -> None:
        if self.resolver:
            self.resolver.stop_reading()
        self.packet_loop.stop()
        self._frames_done.wait()
        self.rules.release()
