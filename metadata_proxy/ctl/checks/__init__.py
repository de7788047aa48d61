"""The parts of `check`, one module for each thing that can be wrong. None changes anything."""

from dataclasses import dataclass
from typing import Literal

# How long one peer or program may take to answer.
SECONDS = 5

Level = Literal["ok", "note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """An error would keep the agent or guests from working. A note is what we cannot tell."""

    part: str
    level: Level
    message: str
