"""How long to wait before trying again. No clocks."""

import random


def back_off(failures: int, first: float, ceiling: float) -> float:
    """Doubles with each failure. The jitter keeps hosts that failed together from staying so."""
    return min(ceiling, first * 2.0 ** min(failures - 1, 32)) * random.uniform(0.5, 1)
