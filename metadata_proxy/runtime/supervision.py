"""What the master and the reporter that it executes agree on: a signal and inherited files."""

import os
import signal
from dataclasses import astuple, dataclass

# Tells a child to finish its work and exit, to be replaced. SIGTERM means the whole agent stops.
RETIRE = signal.SIGRTMIN
# Tells a worker that has a hand-over to exit soon, and to leave its state for the next master.
RESTART = signal.SIGRTMIN + 1

_VARIABLE = "METADATA_PROXY_INHERITANCE"


@dataclass(frozen=True)
class InheritedFds:
    """Three descriptors and a scoreboard row, passed through the environment."""

    log: int
    liveness: int
    scoreboard: int
    row: int

    def export(self) -> None:
        for descriptor in self.log, self.liveness, self.scoreboard:
            os.set_inheritable(descriptor, True)
        os.environ[_VARIABLE] = ",".join(map(str, astuple(self)))


def inherited_fds() -> InheritedFds | None:
    """None unless a master started this process."""
    text = os.environ.pop(_VARIABLE, None)
    return InheritedFds(*map(int, text.split(","))) if text else None
