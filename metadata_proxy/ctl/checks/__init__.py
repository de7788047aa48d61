"""The checks that `metadata-proxy-ctl check` runs, one module per subject. All are read-only.

They may import any package but `demo`, so that they can use the agent's own parsers.
"""

from dataclasses import dataclass
from typing import Literal

# How long one upstream service or program may take to answer.
SECONDS = 5

Level = Literal["ok", "note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """One line of output. An error breaks the agent or guests; a note could not be verified."""

    part: str
    level: Level
    message: str
