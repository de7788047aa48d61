"""Find mistakes in config files that oslo.config would silently accept or ignore."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from oslo_config import cfg

from metadata_proxy.config import options, shared_secret
from metadata_proxy.config.files import ConfigEntry, ConfigError

KnownOptions = Mapping[tuple[str, str], cfg.Opt]

_TRAILING_COMMENT = re.compile(r"(^|\s)(#|;|//)")
_SECRET_REFERENCE = re.compile(
    r"\$\{?((DEFAULT\.)?(metadata_proxy_shared_secret|transport_url)|(calico\.)?etcd_password)\b"
)
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d")

# Valid Neutron options that look like misspellings of this agent's options.
_NEUTRON_OPTIONS = {
    *("metadata_port", "resync_throttle", "rabbit_quorum_queues", "rpc_response_timeout"),
    *(f"ovn_nb_{part}" for part in ("connection", "private_key", "certificate", "ca_cert")),
}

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

_OUR_SECTIONS = {
    option.dest: group or "DEFAULT" for group, listed in options.list_opts() for option in listed
} | {"transport_url": "DEFAULT"}
# Other programs' sections have options of these names too.
_COMMON_WORDS = re.compile(r"host|services|transport_url|availability_zone|(ssl|timeout|etcd)_.*")


def warnings(entries: Sequence[ConfigEntry], known: KnownOptions) -> list[str]:
    """Return warnings about likely mistakes. Raises ConfigError for a certain mistake."""
    found, deprecated = [], _deprecated_names(known)
    last = {(entry.section, entry.name): entry for entry in entries}
    for entry in entries:
        key = entry.section, entry.name
        if (option := known.get(key)) is None:
            found.append(None if key in deprecated else _misspelling(entry, known))
            continue
        # Check this first: the indented line may hold a secret, which a later message would quote.
        if swallowed := _option_among(entry.continued):
            raise ConfigError(
                f"{entry.place}: the value of {entry.name} runs on into the indented {swallowed}; "
                f"write that as {swallowed} = value"
            )
        # Messages quote the values of all options but the secret ones.
        if not option.secret and _SECRET_REFERENCE.search(entry.value.replace("$$", "")):
            raise ConfigError(f"{entry.place}: {entry.name} may not refer to a secret")
        if entry.name == shared_secret.FILE_OPTION and "CREDENTIALS_DIRECTORY" in entry.value:
            raise ConfigError(
                f"{entry.place}: $ does not refer to environment variables; "
                f"set {shared_secret.CREDENTIAL_OPTION} to the credential's ID instead"
            )
        if (problem := _stray_text(entry.value)) and not entry.name.endswith(
            ("_string", "_format")
        ):
            if not option.secret and not entry.name.startswith("logging_"):
                raise ConfigError(f"{entry.place}: the value of {entry.name} {problem}")
            found.append(
                f"{entry.place}: the value of {entry.name} {problem}, unless that is intended"
            )
        if entry is not last[key] and not _is_valid(entry, option):
            found.append(
                f"{entry.place}: {entry.name} is not valid, but {last[key].place} overrides it"
            )
    return [warning for warning in found if warning]


def _deprecated_names(known: KnownOptions) -> set[tuple[str, str]]:
    """The options' deprecated sections and names, which oslo.config still reads."""
    return {
        (old.group or section, (old.name or name).replace("-", "_"))
        for (section, name), option in known.items()
        for old in option.deprecated_opts
    }


def _option_among(lines: Sequence[str]) -> str | None:
    words = (re.split(r"[\s:=]", line)[0].lower() for line in lines)
    return next((word for word in words if "_" in word and word in _OUR_SECTIONS), None)


def _is_valid(entry: ConfigEntry, option: cfg.Opt) -> bool:
    try:
        if "$" not in entry.value:
            option.type(entry.value.strip("'\""))
    except ValueError:
        return False
    return True


def _stray_text(value: str) -> str | None:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return None
    if _TRAILING_COMMENT.search(value):
        return "includes a comment; move that to a line of its own"
    if value.startswith(_CURLY_QUOTES):
        return "includes curly quotes; remove them"
    return None


def _misspelling(entry: ConfigEntry, known: KnownOptions) -> str | None:
    # The second is true of the broker's options in a service that has no broker.
    if entry.name in _NEUTRON_OPTIONS or _OUR_SECTIONS.get(entry.name) == entry.section:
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
        return f"{ignored}; did you mean {where}{name}? The option was renamed"
    if entry.name in _OUR_SECTIONS:
        if is_foreign and _COMMON_WORDS.fullmatch(entry.name):
            return None
        return f"{ignored} in [{entry.header}]; move it to [{_OUR_SECTIONS[entry.name]}]"
    if close := _closest(entry.name, [name for section, name in known if section == entry.section]):
        return f"{ignored}; did you mean {close}?"
    if not is_foreign and (close := _closest(entry.name, _OUR_SECTIONS)):
        return f"{ignored}; did you mean [{_OUR_SECTIONS[close]}] {close}?"
    return None


def _closest(typed: str, names: Collection[str], cutoff: float = 0.88) -> str | None:
    """The most similar name. Swapped letters are tried first, since difflib underrates them."""
    typed = re.sub(r"[-. ]", "_", typed)
    swapped = (typed[:n] + typed[n + 1] + typed[n] + typed[n + 2 :] for n in range(len(typed) - 1))
    close = [name for name in (typed, *swapped) if name in names]
    return next(iter(close or difflib.get_close_matches(typed, names, n=1, cutoff=cutoff)), None)
