"""Mistakes that oslo.config would accept in silence."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from oslo_config import cfg

from metadata_proxy.config import options
from metadata_proxy.config.files import ConfigEntry, ConfigError

KnownOptions = Mapping[tuple[str, str], cfg.Opt]

_TRAILING_COMMENT = re.compile(r"(^|\s)(#|;|//)")
_SECRET_REFERENCE = re.compile(r"\$\{?(DEFAULT\.)?(metadata_proxy_shared_secret|transport_url)\b")
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d")

# Neutron's own options, which resemble one of ours without being a mistake.
_NEUTRONS = {"metadata_port", "resync_throttle", "rabbit_quorum_queues"}

# Names that earlier releases of Neutron had, with the section and name that replaced each.
_RENAMED = {
    "nova_metadata_ip": ("DEFAULT", "nova_metadata_host"),
    "dhcp_domain": ("DEFAULT", "dns_domain"),
    "dhcp_lease_time": ("DEFAULT", "dhcp_lease_duration"),
    "dnsmasq_dns_server": ("DEFAULT", "dnsmasq_dns_servers"),
    "ovs_integration_bridge": ("ovs", "integration_bridge"),
    "ovs_vsctl_timeout": ("ovs", "ovsdb_timeout"),
} | {
    f"rabbit_{part}": ("DEFAULT", "transport_url")
    for part in ("host", "hosts", "port", "userid", "password", "virtual_host")
}

_OURS = {
    option.dest: group or "DEFAULT" for group, listed in options.list_opts() for option in listed
} | {"transport_url": "DEFAULT"}
# Other programs' sections have options of these names too.
_COMMON_WORDS = re.compile(r"host|services|transport_url|availability_zone|(ssl|timeout)_.*")


def warnings(entries: Sequence[ConfigEntry], known: KnownOptions) -> list[str]:
    """Describe likely mistakes. Raise ConfigError for a value that cannot be meant as it reads."""
    found, honoured = [], _older_names(known)
    last = {(entry.section, entry.name): entry for entry in entries}
    for entry in entries:
        key = entry.section, entry.name
        if (option := known.get(key)) is None:
            found.append(None if key in honoured else _misspelling(entry, known))
            continue
        # The swallowed line may hold a secret, which a complaint about the value would quote.
        if swallowed := _option_among(entry.continued):
            raise ConfigError(
                f"{entry.place}: the value of {entry.name} runs on into the indented {swallowed}; "
                f"write that as {swallowed} = value"
            )
        # Messages quote the values of all options but the secret ones.
        if not option.secret and _SECRET_REFERENCE.search(entry.value.replace("$$", "")):
            raise ConfigError(f"{entry.place}: {entry.name} may not refer to a secret")
        if (doubt := _doubt(entry.value)) and not entry.name.endswith(("_string", "_format")):
            if not option.secret and not entry.name.startswith("logging_"):
                raise ConfigError(f"{entry.place}: the value of {entry.name} {doubt}")
            found.append(f"{entry.place}: the value of {entry.name} {doubt}, unless it is meant")
        if entry is not last[key] and not _is_valid(entry, option):
            found.append(
                f"{entry.place}: {entry.name} is not valid, but {last[key].place} overrides it"
            )
    return [warning for warning in found if warning]


def _older_names(known: KnownOptions) -> set[tuple[str, str]]:
    """The libraries still read these."""
    return {
        (old.group or section, (old.name or name).replace("-", "_"))
        for (section, name), option in known.items()
        for old in option.deprecated_opts
    }


def _option_among(lines: Sequence[str]) -> str | None:
    words = (re.split(r"[\s:=]", line)[0].lower() for line in lines)
    return next((word for word in words if "_" in word and word in _OURS), None)


def _is_valid(entry: ConfigEntry, option: cfg.Opt) -> bool:
    try:
        if "$" not in entry.value:
            option.type(entry.value.strip("'\""))
    except ValueError:
        return False
    return True


def _doubt(value: str) -> str | None:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return None
    if _TRAILING_COMMENT.search(value):
        return "includes a comment; move that to a line of its own"
    if value.startswith(_CURLY_QUOTES):
        return "includes curly quotes; remove them"
    return None


def _misspelling(entry: ConfigEntry, known: KnownOptions) -> str | None:
    if entry.name in _NEUTRONS:
        return None
    ignored = f"{entry.place}: {entry.name} is ignored"
    sections = {section.lower(): section for section, _ in known}
    is_foreign = entry.section.lower() not in sections
    if is_foreign and (close := _closest(entry.section, sections, 0.7)):
        meant = sections[close]
        if _closest(entry.name, [name for section, name in known if section == meant]):
            return f"{ignored} in [{entry.header}]; did you mean [{meant}]?"
    if entry.name in _RENAMED and not is_foreign:
        section, name = _RENAMED[entry.name]
        where = "" if section == entry.section else f"[{section}] "
        return f"{ignored}; did you mean {where}{name}? That has replaced it"
    if entry.name in _OURS:
        if is_foreign and _COMMON_WORDS.fullmatch(entry.name):
            return None
        return f"{ignored} in [{entry.header}]; move it to [{_OURS[entry.name]}]"
    if close := _closest(entry.name, [name for section, name in known if section == entry.section]):
        return f"{ignored}; did you mean {close}?"
    if not is_foreign and (close := _closest(entry.name, _OURS)):
        return f"{ignored}; did you mean [{_OURS[close]}] {close}?"
    return None


def _closest(typed: str, names: Collection[str], cutoff: float = 0.88) -> str | None:
    """difflib rates two swapped letters too low in a short name, so those are looked for first."""
    typed = re.sub(r"[-. ]", "_", typed)
    swapped = (typed[:n] + typed[n + 1] + typed[n] + typed[n + 2 :] for n in range(len(typed) - 1))
    close = [name for name in (typed, *swapped) if name in names]
    return next(iter(close or difflib.get_close_matches(typed, names, n=1, cutoff=cutoff)), None)
