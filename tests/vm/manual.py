"""The blocks of docs/install.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/install.md"


def block(heading, language="sh"):
    """The one block in that language between this heading and the next."""
    parts = re.split(r"^#+ (.+)\n", PAGE.read_text(), flags=re.MULTILINE)
    section = parts[parts.index(heading) + 1]
    [found] = re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    return found
