"""What every subcommand returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """A subcommand's result: `data` for --json, `lines` for people, `ok` for the exit status."""

    ok: bool
    data: Mapping[str, object]
    lines: Sequence[str]


class Failure(Exception):
    """The subcommand could not be carried out. The message tells the operator what to do."""


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]
