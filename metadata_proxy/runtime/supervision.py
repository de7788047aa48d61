"""What the master and a reporter that it executes agree on."""

import os
import signal
from dataclasses import astuple, dataclass

# "Finish your work and go; another takes your place", where SIGTERM means "all is ending".
RETIRE = signal.SIGRTMIN

_VARIABLE = "METADATA_PROXY_INHERITANCE"


@dataclass(frozen=True)
class InheritedFds:
    """Three descriptors and a scoreboard row, passed through the environment."""

    log: int
    pulse: int
    scoreboard: int
    row: int

    def export(self) -> None:
        for descriptor in self.log, self.pulse, self.scoreboard:
            os.set_inheritable(descriptor, True)
        os.environ[_VARIABLE] = ",".join(map(str, astuple(self)))


def inherited_fds() -> InheritedFds | None:
    """None unless a master started this process."""
    text = os.environ.pop(_VARIABLE, None)
    return InheritedFds(*map(int, text.split(","))) if text else None
