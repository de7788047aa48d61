"""Find and read the config files, and hand their text to oslo.config.

oslo.config's parser treats a byte order mark as part of a name, treats an indented option as a
continuation of the value above it, and quotes the offending line, secret or not, in its errors. So
the text is normalised and checked here first. It then reaches oslo.config through an in-memory
file, which also lets a reporter that starts later read exactly the text that its master accepted.
"""

import argparse
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from oslo_config import cfg

from metadata_proxy.runtime import kernel

_SECTION = re.compile(r"\[\s*([^\]]*[^\]\s])\s*\]\s*([#;].*)?")
_OPTION = re.compile(r"([^=:\[][^=:]*?)\s*[=:]\s*(.*)")
_PLAIN_OPTION = re.compile(r"\w+\s*=")
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(?:\w+\.)?(\w+)\})")


class ConfigError(Exception):
    """A message for the operator that names what to fix, and holds no secret."""


@dataclass(frozen=True)
class ConfigEntry:
    """One option in a file. `header` is its section as typed; `continued` has further lines."""

    place: str
    header: str
    name: str
    value: str
    continued: tuple[str, ...] = ()

    @property
    def section(self) -> str:
        return "DEFAULT" if self.header.upper() == "DEFAULT" else self.header.lower()


@dataclass(frozen=True)
class ConfigFile:
    source: str
    entries: tuple[ConfigEntry, ...]

    @property
    def text(self) -> str:
        return "".join(
            "\n ".join([f"[{each.section}]\n{each.name} = {each.value}", *each.continued]) + "\n"
            for each in self.entries
        )


# Called for each unreadable file or line, with a message and the affected option (None: any).
OnFault = Callable[[str, str | None], None]


def refuse(message: str, name: str | None) -> NoReturn:
    raise ConfigError(message)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def split_arguments(
    argv: Sequence[str], program: str, on_fault: OnFault = refuse
) -> tuple[list[Path], list[str]]:
    """The files to read, in oslo.config's order, and the remaining arguments."""
    parser = _Parser(prog=program, add_help=False)
    parser.add_argument("--config-file", dest="named", action="append", type=lambda p: (False, p))
    parser.add_argument("--config-dir", dest="named", action="append", type=lambda p: (True, p))
    known, rest = parser.parse_known_args(argv)
    named: list[tuple[bool, str]] = known.named or []
    usual = [(False, path) for path in cfg.find_config_files("neutron", program)]
    usual += [(True, path) for path in cfg.find_config_dirs("neutron", program)]
    kinds_named = {is_folder for is_folder, _ in named}
    paths = []
    for is_folder, name in [each for each in usual if each[0] not in kinds_named] + named:
        path = Path(name).expanduser()
        paths += _files_in(path, on_fault) if is_folder else [path]
    return paths, rest


def _files_in(folder: Path, on_fault: OnFault) -> list[Path]:
    if folder == Path(os.devnull):
        return []  # /dev/null means no folder; omitting the flag means the default folders.
    try:
        return sorted(p for p in folder.iterdir() if p.suffix == ".conf" and p.name[0] != ".")
    except OSError as error:
        on_fault(f"cannot read --config-dir {folder}: {error.strerror}", None)
        return []


def read(path: Path, on_fault: OnFault = refuse) -> ConfigFile:
    try:
        text = _text(path)
    except ConfigError as error:
        on_fault(str(error), None)
        text = ""
    return tidy(text, str(path), on_fault=on_fault)


def read_only(paths: Iterable[Path], names: Collection[str]) -> tuple[ConfigFile, ...]:
    """Read only these options and those that they refer to, ignoring errors in all others."""
    texts, wanted = [(_text(path), str(path)) for path in paths], set(names)
    while True:
        found = tuple(tidy(text, source, wanted) for text, source in texts)
        values = [entry.value for file in found for entry in file.entries if "$" in entry.value]
        referred = references(" ".join(values))
        if referred <= wanted:
            return found
        wanted |= referred


def references(value: str) -> set[str]:
    """The names of the options that a value refers to with $, without their sections."""
    return {word for each in _REFERENCE.findall(value) for word in each if word}


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


def tidy(
    text: str, source: str, only: Collection[str] | None = None, on_fault: OnFault = refuse
) -> ConfigFile:
    entries: list[ConfigEntry] = []
    section = None
    previous, skipping = "", False
    option_indent = None  # The indent of the option that a deeper line may continue.
    for number, raw in enumerate(text.split("\n"), 1):
        line, place = raw.strip(), f"{source}, line {number}"
        indent, word = len(raw) - len(raw.lstrip()), re.split(r"\W", line)[0].lower()
        if not line:
            option_indent = None
        elif line[0] in "#;":
            continue
        elif option_indent is not None and indent > option_indent and _continues(previous, line):
            if not skipping:
                entries[-1] = replace(entries[-1], continued=(*entries[-1].continued, line))
        elif header := _SECTION.fullmatch(line):
            section, option_indent = header[1], None
        elif only is not None and line[0] != "[" and word not in only:
            option_indent, skipping = indent, True
        elif not (option := _OPTION.fullmatch(line)):
            on_fault(f"{place}: expected [section], name = value or a # comment", word or None)
            # What follows a broken header belongs to no section that we know.
            section, option_indent = "unreadable" if line[0] == "[" else section, None
        elif section is None:
            on_fault(f"{place}: an option needs a section above it, such as [DEFAULT]", None)
            section = "DEFAULT"
        else:
            entries.append(ConfigEntry(place, section, option[1].lower(), option[2]))
            option_indent, skipping = indent, False
        previous = line
    return ConfigFile(source, tuple(entries))


def _continues(previous: str, line: str) -> bool:
    return previous.endswith(",") or not (_PLAIN_OPTION.match(line) or _SECTION.fullmatch(line))


def in_memory(files: Iterable[ConfigFile]) -> int:
    """Write all the files to one in-memory file, in order, and return its descriptor."""
    descriptor = kernel.memory_file("config")
    with open(descriptor, "w", encoding="utf-8", closefd=False) as memory:
        memory.writelines(file.text for file in files)
    return descriptor
