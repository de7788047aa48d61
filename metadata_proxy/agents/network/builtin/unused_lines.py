"""Find the lines of `dnsmasq_config_file` that ask for something that this mode does not do."""

import logging
from collections.abc import Iterator

from metadata_proxy.agents.network.builtin.settings import BuiltinSettings
from metadata_proxy.agents.network.dnsmasq import conffile
from metadata_proxy.protocols.dhcp.codes import CODES
from metadata_proxy.protocols.dns.settings import read_forwarder

LOG = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 120
# What this mode does whatever its options are. The lines have no spaces or quotes.
_ALWAYS_SO = {
    *("no-hosts", "no-poll", "no-ping", "no-ident", "bind-dynamic", "except-interface=lo"),
    *("local-service", "local-service=net", "port=53", "local-ttl=0", "dhcp-ttl=0"),
    *("quiet-dhcp", "quiet-dhcp6", "quiet-ra"),
    *(f"dhcp-ignore={tag}" for tag in ("tag:!known", "!known", "#known", "net:#known")),
    *("dhcp-match=set:ipxe,175", "dhcp-match=ipxe,175", "dhcp-userclass=set:ipxe6,iPXE"),
}
_PORT_OPTIONS = "set the ports' extra_dhcp_opts"
_ADVICE = {
    "server": "use dnsmasq_dns_servers",
    "servers-file": "use dnsmasq_dns_servers",
    "resolv-file": "use dnsmasq_dns_servers",
    "no-resolv": "turn dnsmasq_local_resolv off",
    "domain": "use dns_domain",
    "txt-record": "for one record, use dnsmasq_txt_record",
    "dhcp-broadcast": "use dhcp_broadcast_reply",
    "dhcp-boot": _PORT_OPTIONS,
    "dhcp-optsfile": _PORT_OPTIONS,
    "log-dhcp": "use debug = true",
    "log-facility": "use log_file or use_syslog",
}
# By IP version and option code.
_OPTION_ADVICE = {
    (4, 3): "set the subnet's gateway_ip",
    (4, 15): "use dns_domain",
    (4, 26): "set the network's mtu",
    (4, 51): "use dhcp_lease_duration",
    (4, 58): "use dhcp_renewal_time",
    (4, 59): "use dhcp_rebinding_time",
    **dict.fromkeys([(4, 6), (6, 23)], "set the subnet's dns_nameservers"),
    **dict.fromkeys([(4, 121), (4, 249)], "set the subnet's host_routes"),
}


def find(config: conffile.DnsmasqConfig, settings: BuiltinSettings) -> Iterator[str]:
    """Describe each such line, with its place and with the setting that replaces it, if any."""
    for place, line in zip(config.places, config.lines, strict=True):
        name, value = conffile.split(line)
        if not _is_so_anyway(name, value, settings):
            shown = ascii(line[:_SHOWN_CHARACTERS])[1:-1] + "..." * (len(line) > _SHOWN_CHARACTERS)
            text = f"{place}: `{shown}` has no effect in the built-in mode"
            yield f"{text}; {advice} instead" if (advice := _advice(name, value)) else text


def warn(settings: BuiltinSettings) -> None:
    config = conffile.read(settings.network.dnsmasq.config_file)
    if found := [*find(config, settings)]:
        text = "%s. `metadata-proxy-ctl check` lists all such lines of dnsmasq_config_file (%d)"
        LOG.warning(text, found[0], len(found))


def _is_so_anyway(name: str, value: str, settings: BuiltinSettings) -> bool:
    options, offer = settings.network.dnsmasq, settings.network.dhcp_settings
    match name:
        case "server":
            named = {*read_forwarder(value)}
            return bool(named) and named <= {*settings.dns.forwarders}
        case "no-resolv":
            return bool(options.forwarders) or not options.local_resolv
        case "domain":
            return value.lower().rstrip(".") == offer.domain.lower().rstrip(".")
        case "txt-record":
            return value == options.txt_record
        case "dhcp-broadcast":
            return offer.broadcast
    return (f"{name}={value}" if value else name).replace(" ", "") in _ALWAYS_SO


def _advice(name: str, value: str) -> str | None:
    if name == "server" and not read_forwarder(value):
        return None  # dnsmasq_dns_servers does not take this form in the built-in mode.
    if name not in ("dhcp-option", "dhcp-option-force"):
        return _ADVICE.get(name)
    fields = (each.strip() for each in value.split(","))
    option = next((each for each in fields if not each.startswith(("tag:", "net:"))), "")
    kind, _, key = option.lower().rpartition(":")
    if not (version := {"": 4, "option": 4, "option6": 6}.get(kind)):
        return None  # A port cannot have a vendor's or an encapsulated option.
    code = int(key) if key.isdecimal() and len(key) <= 5 else CODES.get((version, key), 0)
    return _OPTION_ADVICE.get((version, code), _PORT_OPTIONS)
