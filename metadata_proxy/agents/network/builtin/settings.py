"""Parse and validate the built-in mode's options."""

import contextlib
import re
from dataclasses import dataclass

from oslo_config import cfg

from metadata_proxy.agents import settings as shared
from metadata_proxy.agents.network import settings as network_settings
from metadata_proxy.agents.network.settings import DnsmasqSettings
from metadata_proxy.config.files import ConfigError
from metadata_proxy.privileged import network_limits
from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.settings import DnsSettings

# About twice the 150 answers that dnsmasq keeps for a network.
_CACHE_BYTES = 128 * 1024
_NAME = re.compile(r"[\w.-]+", re.ASCII)
_MAX_STRING_BYTES = 255
# With its length bytes, the record must fit in a DNS message of 64 KiB.
_MAX_RECORD_BYTES = 60_000


@dataclass(frozen=True)
class BuiltinSettings:
    """The rates are each network's. `txt_record` is a name and its record's data."""

    network: DnsmasqSettings
    dns: DnsSettings
    dhcp_rate: int
    dns_rate: int
    txt_record: tuple[bytes, bytes] | None


def parse(conf: cfg.ConfigOpts) -> BuiltinSettings:
    return BuiltinSettings(
        network=network_settings.parse(conf),
        dns=DnsSettings(
            forwarders=shared.parse_forwarders(conf, "the built-in mode"),
            queries_per_second=network_limits.CLIENT_DNS,
            cache_bytes=_CACHE_BYTES,
        ),
        dhcp_rate=shared.required_int(conf, "builtin_dhcp_requests_per_second"),
        dns_rate=shared.required_int(conf, "builtin_dns_queries_per_second"),
        txt_record=_txt_record(conf.dnsmasq_txt_record) if conf.dnsmasq_txt_record else None,
    )


def _txt_record(text: str) -> tuple[bytes, bytes]:
    """As on dnsmasq's command line, each comma starts a new string, and quotes are plain text."""
    if len(text.encode()) > _MAX_RECORD_BYTES:
        raise ConfigError(f"dnsmasq_txt_record is longer than {_MAX_RECORD_BYTES} bytes")
    name, _, strings = text.partition(",")
    parts = [
        data[at : at + _MAX_STRING_BYTES]
        for data in strings.lstrip(" ").encode().split(b",")
        for at in range(0, len(data) or 1, _MAX_STRING_BYTES)
    ]
    with contextlib.suppress(ValueError):
        if _NAME.fullmatch(name := name.strip()):
            return packet.name_from_text(name), b"".join(bytes([len(p)]) + p for p in parts)
    raise ConfigError("dnsmasq_txt_record must be NAME,TEXT with a valid DNS name in ASCII")
