"""Find and read the config files, and hand their text to oslo.config.

oslo.config's parser takes a byte order mark for part of a name, takes an indented option for
the rest of the value above it, and quotes the offending line, secret or not, in its errors.
So the text is tidied and checked here first. It then reaches oslo.config through files in
memory, which also lets a reporter started later see the very text its master accepted.
"""

import argparse
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from oslo_config import cfg

from metadata_proxy import kernel

_SECTION = re.compile(r"\[\s*([^\]]*[^\]\s])\s*\]\s*([#;].*)?")
_OPTION = re.compile(r"([^=:\[][^=:]*?)\s*[=:]\s*(.*)")
_PLAIN_OPTION = re.compile(r"\w+\s*=")
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(?:\w+\.)?(\w+)\})")


class ConfigError(Exception):
    """A message for the operator that names what to fix, and holds no secret."""


@dataclass(frozen=True)
class Entry:
    place: str
    section: str
    name: str
    value: str


@dataclass(frozen=True)
class ConfigFile:
    source: str
    text: str
    entries: tuple[Entry, ...]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def split_arguments(argv: Sequence[str], program: str) -> tuple[list[Path], list[str]]:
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
        paths += _files_in(path) if is_folder else [path]
    return paths, rest


def _files_in(folder: Path) -> list[Path]:
    if folder == Path(os.devnull):
        return []  # Stands for "none", since naming no folder means the usual ones.
    try:
        return sorted(p for p in folder.iterdir() if p.suffix == ".conf" and p.name[0] != ".")
    except OSError as error:
        raise ConfigError(f"cannot read --config-dir {folder}: {error.strerror}") from None


def read(path: Path) -> ConfigFile:
    return tidy(_text(path), str(path))


def read_only(paths: Iterable[Path], names: Collection[str]) -> tuple[ConfigFile, ...]:
    """These options and those they refer to, whatever is wrong with the others."""
    texts, wanted = [(_text(path), str(path)) for path in paths], set(names)
    while True:
        found = tuple(tidy(text, source, wanted) for text, source in texts)
        values = [entry.value for file in found for entry in file.entries if "$" in entry.value]
        referred = {word for each in _REFERENCE.findall(" ".join(values)) for word in each if word}
        if referred <= wanted:
            return found
        wanted |= referred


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


def tidy(text: str, source: str, only: Collection[str] | None = None) -> ConfigFile:
    lines: list[str] = []
    entries: list[Entry] = []
    section = None
    previous, skipping = "", False
    option_indent = None  # Of the option that a deeper line may continue.
    for number, raw in enumerate(text.split("\n"), 1):
        line, place = raw.strip(), f"{source}, line {number}"
        indent = len(raw) - len(raw.lstrip())
        if not line:
            option_indent = None
        elif line[0] in "#;":
            continue
        elif option_indent is not None and indent > option_indent and _continues(previous, line):
            if not skipping:
                lines.append(f" {line}")
        elif header := _SECTION.fullmatch(line):
            section = "DEFAULT" if header[1].upper() == "DEFAULT" else header[1].lower()
            lines.append(f"[{section}]")
            option_indent = None
        elif only is not None and line[0] != "[" and re.split(r"\W", line)[0].lower() not in only:
            option_indent, skipping = indent, True
        elif not (option := _OPTION.fullmatch(line)):
            raise ConfigError(f"{place}: expected [section], name = value or a # comment")
        elif section is None:
            raise ConfigError(f"{place}: an option needs a section above it, such as [DEFAULT]")
        else:
            entries.append(Entry(place, section, option[1].lower(), option[2]))
            lines.append(f"{option[1].lower()} = {option[2]}")
            option_indent, skipping = indent, False
        previous = line
    return ConfigFile(source, "\n".join([*lines, ""]), tuple(entries))


def _continues(previous: str, line: str) -> bool:
    return previous.endswith(",") or not (_PLAIN_OPTION.match(line) or _SECTION.fullmatch(line))


def in_memory(files: Iterable[ConfigFile]) -> int:
    """A descriptor of all the files' text. Later values win, as later files do."""
    descriptor = kernel.memory_file("config")
    with open(descriptor, "w", encoding="utf-8", closefd=False) as memory:
        memory.writelines(file.text for file in files)
    return descriptor
