"""Find each option's effective value and where it was set, with secrets masked."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from oslo_config import cfg

from metadata_proxy.config import files, options, scopes, shared_secret
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import Settings, known_options

MASK = "***"

_URL_CREDENTIALS = re.compile(r"://.*@", re.DOTALL)
_PASSWORD_PARAMETER = re.compile(r"((?:password|passwd|secret|token)\s*=\s*)[^&\s]+", re.I)


@dataclass(frozen=True)
class EffectiveOption:
    """An option's value. `place` is the file and line, flag, variable or path behind `source`.

    `ignored` says why the option has no effect, and `error` why its value cannot be read.
    """

    section: str
    name: str
    value: object
    source: str
    place: str | None
    ignored: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class _Origin:
    source: str
    place: str | None
    text: str  # The value as it was written, before $ references were replaced.


def effective(settings: Settings, flags: Sequence[str]) -> list[EffectiveOption]:
    """List all options. `flags` is the command line, with each flag and its value as one word."""
    conf, used = settings.conf, scopes.in_use(settings)
    known = known_options(options.MASTER, with_broker=settings.uses_broker)
    origins = {key: _origin(settings, flags, key[0], option) for key, option in known.items()}
    masked = _masked_names(
        [(name, origin.text) for (_, name), origin in origins.items()],
        {option.dest for option in known.values() if option.secret},
    )
    found = {}
    for (section, name), origin in origins.items():
        value = (conf if section == "DEFAULT" else conf[section])[name]
        shown = MASK if name in masked and value not in (None, "") else _without_passwords(value)
        why = scopes.why_ignored(section, name, used)
        found[section, name] = EffectiveOption(
            section, name, shown, origin.source, origin.place, why
        )
    for entry in (entry for file in settings.files for entry in file.entries):
        key = entry.section, entry.name
        if key not in known and (why := scopes.why_ignored(*key, used)):
            found[key] = EffectiveOption(*key, None, "file", entry.place, why)
    key = "DEFAULT", shared_secret.OPTION
    if not found[key].ignored:
        found[key] = _with_secret_file(found[key], conf)
    for name in shared_secret.FILE_OPTION, shared_secret.CREDENTIAL_OPTION:
        if conf[name] and not _names_a_file(conf):
            found["DEFAULT", name] = replace(found["DEFAULT", name], value=MASK)
    return sorted(found.values(), key=lambda o: (o.section != "DEFAULT", o.section, o.name))


def _origin(settings: Settings, flags: Sequence[str], section: str, option: cfg.Opt) -> _Origin:
    location = settings.conf.get_location(option.dest, None if section == "DEFAULT" else section)
    if location and location.location is cfg.Locations.environment:
        return _Origin("environment", location.detail, os.environ[location.detail])
    names = [(section, option.dest)] + [
        (old.group or section, (old.name or option.dest).replace("-", "_"))
        for old in option.deprecated_opts
    ]
    # oslo.config attributes a flag to the file if a file sets the option too.
    spellings = {no + name for _, name in names for no in ("", "no")} | {option.short}
    for flag, _, text in (word.partition("=") for word in reversed(flags)):
        if section == "DEFAULT" and flag.lstrip("-").replace("-", "_") in spellings:
            return _Origin("command line", flag, text)
    entries = [entry for file in settings.files for entry in file.entries]
    for key in names:  # The current name overrides a deprecated one, wherever each is.
        if setting := [entry for entry in entries if (entry.section, entry.name) == key]:
            setting = setting if option.multi else setting[-1:]
            text = " ".join(line for each in setting for line in (each.value, *each.continued))
            return _Origin("file", "; ".join(each.place for each in setting), text)
    return _Origin("default", None, str(option.default))


def _masked_names(texts: Sequence[tuple[str, str]], secrets: set[str]) -> set[str]:
    """The secret options, those from which a secret is built, and those that refer to either."""
    masked = set(secrets)
    for name, text in texts:
        if name in secrets:
            parts = re.findall(r":[^:@/]*@", text) if "://" in text else [text]
            masked |= files.references(" ".join(parts))
    while more := {name for name, text in texts if files.references(text) & masked} - masked:
        masked |= more
    return masked


def _without_passwords(value: object) -> object:
    if isinstance(value, str):
        return _PASSWORD_PARAMETER.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(f"://{MASK}@", value))
    if isinstance(value, list):
        # A comma in a password splits its URL over several items.
        joined = ",".join(map(str, value))
        shown = str(_without_passwords(joined))
        return value if shown == joined else shown.split(",")
    if isinstance(value, Mapping):
        return {key: _without_passwords(each) for key, each in value.items()}
    return value


def _names_a_file(conf: cfg.ConfigOpts) -> bool:
    """If not, the option for the secret's file or credential may hold the secret by mistake."""
    try:
        return bool((stored := shared_secret.locate(conf)) and stored.is_safe_to_show())
    except ConfigError:
        return False


def _with_secret_file(option: EffectiveOption, conf: cfg.ConfigOpts) -> EffectiveOption:
    try:
        if stored := shared_secret.locate(conf):
            place = str(stored.path) if stored.is_safe_to_show() else None
            option = replace(option, value=MASK, source=stored.kind, place=place)
            shared_secret.read(conf)
    except ConfigError as error:
        return replace(option, error=str(error))
    return option
