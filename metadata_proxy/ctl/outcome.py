"""What every subcommand returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """`data` is for --json and `lines` for people. `ok` decides the exit status."""

    ok: bool
    data: Mapping[str, object]
    lines: Sequence[str]


class Failure(Exception):
    """The subcommand has no outcome. The message says what to do."""


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]
