"""Mistakes that oslo.config would accept in silence."""

import difflib
import re
from collections.abc import Iterable, Mapping

from oslo_config import cfg

from metadata_proxy.config.files import ConfigError, Entry

Known = Mapping[tuple[str, str], cfg.Opt]

_TRAILING_COMMENT = re.compile(r"(^|\s)(#|;|//)")
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d")

# Neutron's own options, which resemble one of ours without being a mistake.
_NEUTRONS = {"metadata_port", "resync_throttle", "rabbit_quorum_queues"}


def warnings(entries: Iterable[Entry], known: Known) -> list[str]:
    """Describe likely mistakes. Raise ConfigError for a value that cannot be meant as it reads."""
    found = []
    for entry in entries:
        option = known.get((entry.section, entry.name))
        if option is None:
            found.append(_misspelling(entry, known))
        elif (doubt := _doubt(entry.value)) and not entry.name.endswith(("_string", "_format")):
            if not option.secret and not entry.name.startswith("logging_"):
                raise ConfigError(f"{entry.place}: the value of {entry.name} {doubt}")
            found.append(f"{entry.place}: the value of {entry.name} {doubt}, unless it is meant")
    return [warning for warning in found if warning]


def _doubt(value: str) -> str | None:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return None
    if _TRAILING_COMMENT.search(value):
        return "includes a comment; move that to a line of its own"
    if value.startswith(_CURLY_QUOTES):
        return "includes curly quotes; remove them"
    return None


def _misspelling(entry: Entry, known: Known) -> str | None:
    if entry.name in _NEUTRONS:
        return None
    names = [name for section, name in known if section == entry.section]
    if close := difflib.get_close_matches(entry.name, names, n=1, cutoff=0.88):
        return f"{entry.place}: {entry.name} is ignored; did you mean {close[0]}?"
    for section, name in known:
        if name == entry.name and name.startswith(("metadata_", "nova_", "report_")):
            return f"{entry.place}: {name} is ignored in [{entry.section}]; move it to [{section}]"
    return None
