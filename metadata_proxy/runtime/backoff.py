"""How long to wait before trying again. No clocks."""

import random

_FIRST_REST, _LONGEST_REST = 0.05, 0.5


def back_off(failures: int, first: float, ceiling: float) -> float:
    """Doubles with each failure. The jitter keeps hosts that failed together from staying so."""
    return min(ceiling, first * 2.0 ** min(failures - 1, 32)) * random.uniform(0.5, 1)


def call_timeout(failures: int, usual: float, ceiling: float) -> float:
    """A call that is given up still costs Neutron its work, so waiting longer is kinder."""
    return max(usual, min(ceiling, usual * 2.0 ** min(failures, 16)))


def debounce(last: float, idle: float) -> float:
    """The pause after a run that began `idle` seconds later than it could have.

    Runs that follow each other rest ever longer, so a burst shares a few and cannot be a flood.
    """
    return min(_LONGEST_REST, max(_FIRST_REST, 2 * last if idle < _LONGEST_REST else 0))
