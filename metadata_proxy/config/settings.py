"""Turn a command line into Settings, or into a ConfigError that says what to fix."""

import contextlib
import io
import locale
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oslo_config import cfg
from oslo_log import _options as log_options
from oslo_log import log
from oslo_reports import opts as report_options

from metadata_proxy import __version__
from metadata_proxy.config import files, lint, options, ovn_options
from metadata_proxy.config.files import ConfigEntry, ConfigError, ConfigFile
from metadata_proxy.model.constants import CALICO, CALICO_AGENT, OVN_SERVICE, STOCK_NAMES

_BAD_REFERENCE = cfg.NoSuchOptError, cfg.TemplateSubstitutionError, RecursionError
_PLAIN_DOLLAR = "refers to no other option; write $$ for a plain $"
_NUMBER_WORDS = {
    "invalid literal for int() with base 10:": "expected a whole number, not",
    "could not convert string to float:": "expected a number, not",
}

HOST_AGENT = "Host DHCP agent"


@dataclass(frozen=True)
class Settings:
    """The settings that all services share. Libraries and each service's parser read `conf`."""

    conf: cfg.ConfigOpts
    files: tuple[ConfigFile, ...]
    warnings: tuple[str, ...]
    services: tuple[str, ...]
    host: str
    state_path: Path
    child_timeout: float
    report_interval: float

    def private_folder(self, service: str) -> Path:
        return self.state_path / f"metadata-proxy.{service}"

    @property
    def host_mode(self) -> bool:
        return bool(self.conf.dhcp_mode == "host")

    @property
    def uses_broker(self) -> bool:
        return self.mode not in (OVN_SERVICE, CALICO)

    @property
    def mode(self) -> str:
        """The DHCP service's `dhcp_mode`, or else the one service that runs."""
        return str(self.conf.dhcp_mode) if "dhcp" in self.services else self.services[0]

    @property
    def worker_services(self) -> tuple[str, ...]:
        """The services that have their own workers, private folder and heartbeat.

        In host mode the DHCP worker gives guests their metadata, so only routers need more workers.
        Calico has no routers.
        """
        is_lean = self.mode == CALICO or (self.mode == "host" and not self.conf.serve_routers)
        return ("dhcp",) if is_lean else self.services

    def stock_name(self, service: str) -> str:
        """The program that the service replaces."""
        return CALICO_AGENT if self.mode == CALICO else STOCK_NAMES[service]

    def is_set(self, name: str, section: str | None = None) -> bool:
        """Whether a file, a flag or the environment gives the option, even with its default."""
        found = self.conf.get_location(name, section)
        defaults = cfg.Locations.opt_default, cfg.Locations.set_default
        return bool(found and found.location not in defaults)

    def agent_type(self, service: str) -> str:
        """The agent_type that, together with `host`, identifies the service's agent in Neutron."""
        if service == "metadata":
            return "Metadata agent"
        if service == OVN_SERVICE:
            return "OVN Metadata agent"
        return HOST_AGENT if self.conf.dhcp_mode in ("host", CALICO) else "DHCP agent"


def load(
    argv: Sequence[str], program: str, flags: Sequence[cfg.Opt] = (), only: Sequence[str] = ()
) -> Settings:
    """Parse a command line and its config files into new, independent Settings.

    `flags` are the program's own command-line options. If `only` names options, the files' other
    options are not read, and keep their defaults.
    """
    paths, rest = files.split_arguments(argv, program)
    texts = files.read_only(paths, only) if only else tuple(map(files.read, paths))
    return build(texts, rest, program, flags)


def build(
    texts: Sequence[ConfigFile], rest: Sequence[str], program: str, flags: Sequence[cfg.Opt]
) -> Settings:
    """Make Settings from files already read. `rest` is the command line without the file flags."""
    # The messaging libraries take 12 MiB in each interpreter, so load them only if they are needed.
    named = [e.value for text in texts for e in text.entries if e.name in ("services", "dhcp_mode")]
    words = program, *rest, *named, os.environ.get("OS_DEFAULT__DHCP_MODE", "")
    if any(OVN_SERVICE in each or CALICO in each for each in words):
        settings = _build(texts, rest, program, flags, with_broker=False)
        if not settings.uses_broker:
            return settings
    return _build(texts, rest, program, flags, with_broker=True)


def _build(
    texts: Sequence[ConfigFile],
    rest: Sequence[str],
    program: str,
    flags: Sequence[cfg.Opt],
    *,
    with_broker: bool,
) -> Settings:
    conf = cfg.ConfigOpts()
    known = _register(conf, flags, with_broker=with_broker)
    for service, stock_name in STOCK_NAMES.items():
        if program == stock_name:
            conf.set_default("services", [service])
    if program == CALICO_AGENT:
        conf.set_default("services", ["dhcp"])
        conf.set_default("dhcp_mode", CALICO)
    entries = [entry for text in texts for entry in text.entries]
    warnings = lint.warnings(entries, known)
    try:
        _parse(conf, program, texts, rest)
    except _BAD_REFERENCE as error:
        raise _bad_reference_in_flag(error, entries, flags) from None
    places = {(entry.section, entry.name): entry.place for entry in entries}
    for key, option in known.items():
        _check_value(conf, key[0], option, places.get(key, "the config"))
    if OVN_SERVICE in (services := _services(conf.services)):
        conf.set_default("ovsdb_connection", ovn_options.LOCAL_SWITCH, "ovs")
    settings = Settings(
        conf=conf,
        files=tuple(texts),
        warnings=tuple(warnings),
        services=services,
        host=required(conf, "host"),
        state_path=Path(required(conf, "state_path")).absolute(),
        child_timeout=required_number(conf, "child_timeout"),
        report_interval=required_number(conf.agent, "report_interval"),
    )
    if with_broker and settings.uses_broker:
        from metadata_proxy.config import broker

        broker.check(conf, known)
    # Under Calico, Neutron keeps no list of DHCP agents.
    return replace(settings, report_interval=0) if settings.mode == CALICO else settings


def logging_flags() -> list[cfg.Opt]:
    """The flags that oslo.log adds to a command line, the stock agents' included."""
    return [*log_options.common_cli_opts, *log_options.logging_cli_opts]


def required(conf: cfg.ConfigOpts, name: str) -> str:
    """The option's value, which must not be empty. `name =` does not select the default."""
    if conf[name] in (None, ""):
        raise ConfigError(f"{name} is empty; give it a value, or remove the line for its default")
    return str(conf[name])


def required_number(conf: cfg.ConfigOpts, name: str) -> float:
    if (text := required(conf, name)) == "nan":
        raise ConfigError(f"{name} must be a number")
    return float(text)


def known_options(flags: Sequence[cfg.Opt], *, with_broker: bool) -> lint.KnownOptions:
    """The agent's and its libraries' options, by section and name."""
    return _register(cfg.ConfigOpts(), flags, with_broker=with_broker)


def _register(
    conf: cfg.ConfigOpts, flags: Sequence[cfg.Opt], *, with_broker: bool
) -> lint.KnownOptions:
    conf.register_cli_opts([options.SERVICES, *flags])
    log.register_options(conf)
    groups: list[tuple[str | None, list[cfg.Opt]]] = []
    if with_broker:
        from metadata_proxy.config import broker

        groups += broker.register(conf)
    groups += report_options.list_opts()
    # A library registers its options again when used, and accepts no definition but its own.
    library_options = {(group, opt.dest) for group, opts in groups for opt in opts}
    groups += [
        (g, [o for o in opts if (g, o.dest) not in library_options]) for g, opts in options.IN_FILES
    ]
    for group, opts in groups:
        conf.register_opts(opts, group)
    logging = [opt for _, opts in log_options.list_opts() for opt in opts if opt.dest in conf]
    groups.append((None, [options.SERVICES, *logging]))
    groups.append((None, [flag for flag in flags if flag in options.MASTER]))
    return {(group or "DEFAULT", opt.dest): opt for group, opts in groups for opt in opts}


def _parse(
    conf: cfg.ConfigOpts, program: str, texts: Sequence[ConfigFile], rest: Sequence[str]
) -> None:
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")  # oslo.config reads in the locale's encoding.
    descriptor = files.in_memory(texts)
    try:
        with _complaints_as_errors():
            conf(
                ["--config-file", f"/proc/self/fd/{descriptor}", *rest],
                project="neutron",
                prog=program,
                version=__version__,
                default_config_files=[],
                default_config_dirs=[],
            )
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _complaints_as_errors() -> Iterator[None]:
    """Raise ConfigError where oslo.config would print and exit, ending a reloading master."""
    complaints = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaints):
            yield
    except _BAD_REFERENCE:
        raise
    except cfg.Error as error:
        raise ConfigError(str(error)) from None
    except SystemExit as exiting:
        if not complaints.getvalue():
            raise
        last_line = complaints.getvalue().strip().splitlines()[-1]
        raise ConfigError(re.sub(r"^\S+: error: ", "", last_line)) from exiting


def _check_value(conf: cfg.ConfigOpts, section: str, option: cfg.Opt, place: str) -> None:
    """oslo.config converts a value only when it is first used; do that now."""
    try:
        (conf if section == "DEFAULT" else conf[section])[option.dest]
    except _BAD_REFERENCE:
        raise ConfigError(f"{place}: a $ in {option.dest} {_PLAIN_DOLLAR}") from None
    except (cfg.Error, ValueError) as error:
        # The files may not refer to a secret, but the environment may.
        variable = os.environ.get(f"OS_{section}__{option.dest}".upper(), "")
        detail = (
            ""
            if option.secret or "$" in variable
            else f": {str(error).partition('is not valid: ')[2] or error}"
        )
        for python_wording, plain_wording in _NUMBER_WORDS.items():
            detail = detail.replace(python_wording, plain_wording)
        # A URL may have been pasted where a host belongs.
        detail = re.sub(r"://\S*@", "://***@", detail)
        raise ConfigError(f"{place}: {option.dest} is not valid{detail}") from None


def _bad_reference_in_flag(
    error: BaseException, entries: Sequence[ConfigEntry], flags: Sequence[cfg.Opt]
) -> ConfigError:
    """Find the flag with the bad $ reference, since oslo.config's error does not name it."""
    names = {option.dest for option in (options.SERVICES, *flags, *logging_flags())}
    suspects = [each for each in entries if each.name in names and "$" in each.value]
    missing = getattr(error, "opt_name", "")
    if found := [each for each in suspects if missing in each.value] or suspects:
        return ConfigError(f"{found[-1].place}: a $ in {found[-1].name} {_PLAIN_DOLLAR}")
    return ConfigError(f"a $ on the command line {_PLAIN_DOLLAR}")


def _services(names: Sequence[str]) -> tuple[str, ...]:
    if not names or not set(names) <= STOCK_NAMES.keys():
        raise ConfigError(f"--services {','.join(names)}: choose from {', '.join(STOCK_NAMES)}")
    if OVN_SERVICE in names and len({*names}) > 1:
        raise ConfigError(f"--services {','.join(names)}: {OVN_SERVICE} must run alone")
    return tuple(name for name in STOCK_NAMES if name in names)
