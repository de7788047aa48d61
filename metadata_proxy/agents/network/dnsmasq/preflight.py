"""Find out whether dnsmasq and haproxy can work with the operator's settings.

Nothing here changes anything or needs privileges. Each problem is one sentence for the operator.
"""

import fnmatch
import grp
import os
import pwd
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import conffile, haproxy
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.privileged import system
from metadata_proxy.runtime import disk

OLDEST_DNSMASQ = 2, 81

# Runs `dnsmasq --test` as root with these arguments. Raises OSError.
TestAsRoot = Callable[[Sequence[str]], None]

_ANY_ID = "00000000-0000-0000-0000-000000000000"
# Tags that dnsmasq itself or our arguments and files set, and tags named after a device.
_USUAL_TAG = re.compile(r"known(-othernet)?|bootp|dhcpv6|ipxe6?|(subnet-|port-|tap|ns-).*")
_IN_FOREGROUND = "keeps dnsmasq in the foreground, so its start never ends"
# Options that pass `dnsmasq --test` but break the agent.
_UNUSABLE = {
    "no-daemon": _IN_FOREGROUND,
    "keep-in-foreground": _IN_FOREGROUND,
    "bind-interfaces": "cannot be combined with the agent's --bind-dynamic",
    "pid-file": "gives every network's dnsmasq the same pid file",
    "dhcp-leasefile": "gives every network's dnsmasq the same lease file",
}


def problems(settings: DnsmasqSettings, as_root: TestAsRoot | None = None) -> list[str]:
    """List all problems. A file that only root can read is tested only if `as_root` is given."""
    return dnsmasq_problems(settings, as_root) + haproxy_problems(settings)


def dnsmasq_problems(settings: DnsmasqSettings, as_root: TestAsRoot | None = None) -> list[str]:
    try:
        found = list(version_problems(system.run("dnsmasq", "--version")))
    except OSError as error:
        return [str(error)]
    path = settings.dnsmasq.config_file
    config = conffile.read(path)
    for name, arguments in _arguments(settings).items():
        try:
            if name != "dnsmasq_config_file" or not config.is_private or os.geteuid() == 0:
                system.run("dnsmasq", "--test", *arguments)
            elif as_root:
                as_root(arguments)
        except OSError as error:
            found.append(f"dnsmasq refuses {name}: {_complaint(error)}")
    options, device = config.options(), settings.driver.device(_ANY_ID)
    for each in (
        *_start_problems(options),
        *_answer_problems(options, device),
        *_tag_problems(config),
    ):
        found.append(f"dnsmasq_config_file {path}: {each}")
    if (folder := settings.dnsmasq.log_folder) and _has_file_on_path(Path(folder)):
        found.append(f"dnsmasq_base_log_dir {folder} is not a folder, and cannot be made one")
    return found


def version_problems(output: str) -> Iterator[str]:
    """Report a dnsmasq that is too old. A build that states no version is accepted."""
    match = re.search(r"version (\d+)\.(\d+)", output)
    if match and (int(match[1]), int(match[2])) < OLDEST_DNSMASQ:
        oldest = ".".join(map(str, OLDEST_DNSMASQ))
        yield f"dnsmasq {match[1]}.{match[2]} is too old; install {oldest} or later"


def _arguments(settings: DnsmasqSettings) -> dict[str, list[str]]:
    """Group the arguments by option, since dnsmasq does not say which argument it refuses."""
    dnsmasq = settings.dnsmasq
    options = {
        "dnsmasq_dns_servers": [f"--server={server}" for server in dnsmasq.forwarders],
        "dnsmasq_txt_record": [f"--txt-record={dnsmasq.txt_record}"] if dnsmasq.txt_record else [],
        "dns_domain": [f"--domain={settings.dhcp_settings.domain}"]
        if settings.dhcp_settings.domain
        else [],
    }
    found = {name: ["--conf-file=/dev/null", *words] for name, words in options.items() if words}
    if dnsmasq.config_file:
        found["dnsmasq_config_file"] = [f"--conf-file={dnsmasq.config_file}"]
    return found


def _complaint(error: OSError) -> str:
    return system.complaint(error).removeprefix("dnsmasq: ")


def _answer_problems(options: Mapping[str, Sequence[str]], device: str) -> Iterator[str]:
    """Find options with which dnsmasq starts but does not answer guests or the reload check."""
    if "dhcp-alternate-port" in options:
        yield "dhcp-alternate-port moves DHCP to a port that no guest uses; remove it"
    for name in "except-interface", "no-dhcp-interface", "no-dhcpv4-interface":
        for pattern in ",".join(options.get(name, ())).split(","):
            if fnmatch.fnmatchcase(device, pattern.strip()):
                yield f"{name}={pattern} covers every network's device; remove it"
    ignored = {value.replace(" ", "") for value in options.get("dhcp-ignore", ())}
    if ignored & {"tag:known", "known", "net:known"}:
        yield "dhcp-ignore=tag:known ignores every port that Neutron has; remove it"
    port = options.get("port", ["53"])[-1]
    if port != "53" and ignored & {"tag:!known", "#known", "!known", "tag:#known", "net:#known"}:
        yield (
            f"with both port={port} and dhcp-ignore, dnsmasq cannot confirm that it serves a port, "
            "so none would become ready; remove one of them"
        )


def _tag_problems(config: conffile.DnsmasqConfig) -> Iterator[str]:
    """Find a mistyped `dhcp-ignore=tag:!known`, which makes dnsmasq ignore every guest."""
    options = config.options()
    if config.unread or options.keys() & {"conf-script", "dhcp-hostsfile", "dhcp-hostsdir"}:
        return  # A file that we do not read may set the tag.
    ignore_rules = options.pop("dhcp-ignore", ())
    named = {word for each in options.values() for word in re.findall(r"[\w-]+", ",".join(each))}
    for rule in ignore_rules:
        match = re.fullmatch(r"tag:!([\w-]+)", rule)
        if match and match[1] not in named and not _USUAL_TAG.fullmatch(match[1]):
            yield f"dhcp-ignore={rule} ignores every guest, since nothing sets that tag; correct it"


def _start_problems(options: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Find options that pass `dnsmasq --test` but make a real start fail."""
    yield from (f"{name} {why}; remove it" for name, why in _UNUSABLE.items() if name in options)
    if options.get("port") != ["0"] and "dnssec" in options and "trust-anchor" not in options:
        yield "dnssec needs a trust-anchor"
    for kind, look_up in ("user", pwd.getpwnam), ("group", grp.getgrnam):
        for name in filter(None, options.get(kind, ())):
            try:
                look_up(name)
            except KeyError:
                yield f"the {kind} {name} does not exist"
    for log in options.get("log-facility", ()):
        if "/" in log and disk.is_missing(folder := os.path.dirname(log)):
            yield f"the folder {folder} of log-facility does not exist"
    if "enable-tftp" in options and "tftp-no-fail" not in options:
        for root in (value.partition(",")[0] for value in options.get("tftp-root", ())):
            if disk.is_missing(root):
                yield f"the tftp-root {root} does not exist"


def _has_file_on_path(folder: Path) -> bool:
    return any(map(os.path.isfile, (folder, *folder.parents)))


def haproxy_problems(settings: DnsmasqSettings) -> list[str]:
    if not (settings.dhcp_settings.force_metadata or settings.dhcp_settings.isolated_metadata):
        return []
    options = settings.haproxy
    text = haproxy.config(
        options, _ANY_ID, ("Network", _ANY_ID), options.pid_folder / _ANY_ID, None
    )
    try:
        # haproxy fails in a folder that it may not enter, such as /root after `sudo -u neutron`.
        system.run("haproxy", "-c", "-f", "/dev/stdin", text=text, cwd="/")
    except OSError as error:
        if (complaint := _complaint(error)) == str(error):
            return [complaint]
        # The first alert has the cause. Notices come before it, and summaries after.
        alert = re.search(
            r"\[ALERT\].*?: (?:config : )?(?:.*?stdin:\d+\] : )?(.*?)(?= \[|$)", complaint
        )
        return [
            f"haproxy refuses its settings: {alert[1] if alert else complaint}; check "
            "metadata_proxy_user, metadata_proxy_group, metadata_proxy_socket, "
            "[metadata_haproxy] and [metadata_rate_limiting]"
        ]
    return []
