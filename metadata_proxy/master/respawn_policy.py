"""Decides which children to start and which to retire. It does no I/O and reads no clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from metadata_proxy.runtime.liveness import Phase


@dataclass(frozen=True)
class ChildSnapshot:
    pid: int
    phase: Phase
    current: bool  # Started under the present config.


@dataclass(frozen=True)
class RespawnStep:
    spawn: int
    retire: tuple[int, ...]


def plan(children: Sequence[ChildSnapshot], wanted: int, *, singleton: bool) -> RespawnStep:
    """One role's next step.

    An outdated child serves until its replacement is ready, but a singleton must exit first.
    """
    staying = [child for child in children if child.phase is not Phase.LEAVING]
    current = [child for child in staying if child.current]
    outdated = [child for child in staying if not child.current]
    if singleton:
        return RespawnStep(0 if children else wanted, tuple(child.pid for child in outdated))
    shortfall = max(0, wanted - sum(child.phase is Phase.READY for child in current))
    # `children` is oldest first. The newest stay, since an older one may have handed over to them.
    kept = [child for child in reversed(outdated) if child.phase is Phase.READY][:shortfall]
    retire = tuple(child.pid for child in outdated if child not in kept)
    # Reloads in quick succession must not pile up children that are still draining.
    capacity = 3 * wanted - len(children)
    return RespawnStep(max(0, min(wanted - len(current), capacity)), retire)


class BackOff:
    """How many seconds the master waits before it replaces a child of one role."""

    FIRST = 0.05
    # Longest delays: a child that crashed is replaced sooner than one that could not start.
    AFTER_A_CRASH = 0.5
    AFTER_A_FAILED_START = 5.0
    HEALTHY_LIFE = 10.0

    def __init__(self) -> None:
        self.until = float("-inf")
        self._delay = 0.0
        self._failed_starts = 0

    def starting_allowance(self) -> int:
        """How long a child may take to start, as a multiple of child_timeout.

        The allowance grows after failed starts, so that a very busy machine starts in the end.
        """
        return 3 << min(self._failed_starts, 2)

    def died(self, now: float, lived: float, *, was_ready: bool) -> None:
        self._failed_starts = 0 if was_ready else self._failed_starts + 1
        if was_ready and lived >= self.HEALTHY_LIFE:
            self._delay = 0.0
        else:
            ceiling = self.AFTER_A_CRASH if was_ready else self.AFTER_A_FAILED_START
            self._delay = min(ceiling, max(self.FIRST, 2 * self._delay))
        self.until = now + self._delay
