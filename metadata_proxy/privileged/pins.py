"""What host mode asks of the helper in order to know which instance holds a tap."""

from collections.abc import Callable

ENTRY_POINTS: tuple[Callable[..., object], ...] = ()
