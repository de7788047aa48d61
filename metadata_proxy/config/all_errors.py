"""Find every mistake in a config for `check`, whereas the agent stops at the first.

The agent's own parsers find the errors. Each error names a line or an option. That setting is then
removed and the rest is parsed again, until no error is left.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from metadata_proxy.config import files, options
from metadata_proxy.config.files import ConfigEntry, ConfigError, ConfigFile
from metadata_proxy.config.settings import Settings, build

Parser = Callable[[Settings], object]


@dataclass(frozen=True)
class Fault:
    """A config error. `option` is the one that it invalidates; None means possibly any."""

    message: str
    option: str | None


@dataclass(frozen=True)
class Survey:
    """All errors of a config, and the Settings that result from leaving out the invalid lines."""

    settings: Settings | None
    faults: Sequence[Fault]

    def has_invalid(self, pattern: str) -> bool:
        """Whether an error may affect an option whose whole name matches the pattern."""
        return any(not each.option or re.fullmatch(pattern, each.option) for each in self.faults)


def collect(argv: Sequence[str], program: str, parsers: Sequence[Parser]) -> Survey:
    faults: list[Fault] = []

    def note(message: str, option: str | None) -> None:
        faults.append(Fault(message, option))

    paths, flags = files.split_arguments(argv, program, note)
    texts = [files.read(path, note) for path in paths]
    remaining = list(parsers)
    while True:
        parser = None
        try:
            settings = build(texts, flags, program, options.MASTER)
            for parser in remaining:
                parser(settings)
            return Survey(settings, list(dict.fromkeys(faults)))
        except ConfigError as error:
            message = str(error)
        culprit = _culprit(message, texts, flags)
        if isinstance(culprit, ConfigEntry):
            placed = message.startswith(f"{culprit.place}: ")
            # The value's further lines may have been meant as other options.
            name = None if culprit.continued else culprit.name
            note(message if placed else f"{culprit.place}: {message}", name)
            texts = [_without(culprit, text) for text in texts]
        elif culprit:
            note(message, _flag_name(culprit))
            flags.remove(culprit)
        else:
            note(message, None)
            if not parser:
                return Survey(None, faults)
            remaining.remove(parser)


def _culprit(
    message: str, texts: Sequence[ConfigFile], flags: Sequence[str]
) -> ConfigEntry | str | None:
    """The line or flag that caused an error: by its place, or else by the first option named."""
    entries = [entry for text in texts for entry in text.entries]
    if placed := [entry for entry in entries if message.startswith(f"{entry.place}: ")]:
        return placed[0]
    # Other programs' sections have options with the same names, so skip those sections.
    read = {"DEFAULT", "oslo_messaging_rabbit", *(group for group, _ in options.IN_FILES)}
    setters: dict[str, ConfigEntry | str] = {
        each.name: each for each in entries if each.section in read
    }
    setters |= {_flag_name(flag): flag for flag in flags}
    words = (word.lstrip("-").replace("-", "_") for word in re.findall(r"[\w-]+", message))
    return next((setters[word] for word in words if word in setters), None)


def _flag_name(flag: str) -> str:
    return flag.partition("=")[0].lstrip("-").replace("-", "_")


def _without(entry: ConfigEntry, text: ConfigFile) -> ConfigFile:
    return replace(text, entries=tuple(each for each in text.entries if each != entry))
