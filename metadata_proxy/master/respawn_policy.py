"""Compare the children that are wanted with those that exist. No I/O or clocks."""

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
    """One role's next step. An outdated child serves until a current one is ready in its place."""
    staying = [child for child in children if child.phase is not Phase.LEAVING]
    current = [child for child in staying if child.current]
    outdated = [child for child in staying if not child.current]
    if singleton:
        return RespawnStep(0 if children else wanted, tuple(child.pid for child in outdated))
    stand_ins = max(0, wanted - sum(child.phase is Phase.READY for child in current))
    kept = [child for child in outdated if child.phase is Phase.READY][:stand_ins]
    retire = tuple(child.pid for child in outdated if child not in kept)
    # Reloads in quick succession must not pile up children that are still draining.
    room = 3 * wanted - len(children)
    return RespawnStep(max(0, min(wanted - len(current), room)), retire)


class BackOff:
    """How long a role waits before its next child."""

    FIRST = 0.05
    # A child that was killed while serving is worth replacing soon; one that cannot start is not.
    AFTER_A_CRASH = 0.5
    AFTER_A_FAILED_START = 5.0
    HEALTHY_LIFE = 10.0

    def __init__(self) -> None:
        self.until = float("-inf")
        self._delay = 0.0
        self._failed_starts = 0

    def starting_allowance(self) -> int:
        """In child_timeouts. It grows, or a machine too busy to start in time would never start."""
        return 3 << min(self._failed_starts, 2)

    def died(self, now: float, lived: float, *, was_ready: bool) -> None:
        self._failed_starts = 0 if was_ready else self._failed_starts + 1
        if was_ready and lived >= self.HEALTHY_LIFE:
            self._delay = 0.0
        else:
            ceiling = self.AFTER_A_CRASH if was_ready else self.AFTER_A_FAILED_START
            self._delay = min(ceiling, max(self.FIRST, 2 * self._delay))
        self.until = now + self._delay
