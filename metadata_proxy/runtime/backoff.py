"""How long to wait before trying again."""

import random

# A number of failures that gives the longest delay, for loops that poll slowly while all is well.
AT_CEILING = 99
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


def back_off(failures: int, first: float, ceiling: float) -> float:
    """A delay that doubles with each failure. Jitter spreads out hosts that failed together."""
    return min(ceiling, first * 2.0 ** min(failures - 1, 32)) * random.uniform(0.5, 1)


def call_timeout(failures: int, usual: float, ceiling: float) -> float:
    """A timeout that doubles with each failure, since an abandoned call still loads Neutron."""
    return max(usual, min(ceiling, usual * 2.0 ** min(failures, 16)))


def debounce(last: float, idle: float) -> float:
    """The pause after a run, given the `last` pause and the seconds `idle` since it ended.

    The pause doubles while runs follow each other closely, so a burst of events causes few runs.
    """
    return min(_LONGEST_PAUSE, max(_FIRST_PAUSE, 2 * last if idle < _LONGEST_PAUSE else 0))
