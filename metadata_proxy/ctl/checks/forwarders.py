"""Check that DNS forwarders are configured for guests' external queries, and that they answer."""

import contextlib
import ipaddress
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dns.exception
import dns.message
import dns.query
import dns.rcode

from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import Finding, Level
from metadata_proxy.model.constants import CALICO
from metadata_proxy.protocols.dns.settings import Forwarder, host_resolvers, read_forwarder

_TRIES, _TRY_SECONDS = 2, 1.5
_FORWARDER_SETTING = re.compile(r"^\s*(server|servers-file|conf-file|conf-dir)\s*=", re.MULTILINE)


def configured(settings: Settings) -> Iterator[Finding]:
    conf = settings.conf
    if any(conf.dnsmasq_dns_servers) or conf.dnsmasq_local_resolv:
        return
    if settings.mode == "dnsmasq" and conf.dnsmasq_config_file:
        with contextlib.suppress(OSError):  # The dnsmasq check reports an unreadable file.
            text = Path(conf.dnsmasq_config_file.strip()).read_text(errors="replace")
            if _FORWARDER_SETTING.search(text):
                return
    message = (
        "there are no DNS forwarders, so guests resolve outside names only where their subnet has "
        "dns_nameservers; set dnsmasq_dns_servers or dnsmasq_local_resolv"
    )
    yield Finding("dns", "warning", message)


def answering(settings: Settings) -> Iterator[Finding]:
    yield from configured(settings)
    listed = list(dict.fromkeys(_forwarders(settings)))
    asks_from_host = settings.mode in ("host", CALICO)
    if not asks_from_host:
        for each in [f for f in listed if ipaddress.ip_address(f.address).is_loopback]:
            listed.remove(each)
            message = "is on loopback, which cannot be reached from a network's namespace"
            yield Finding("dns", "warning", f"the forwarder {_name(each)} {message}")
    with ThreadPoolExecutor() as pool:
        faults = dict(zip(listed, pool.map(_fault, listed), strict=True))
    served = {each.domain for each, fault in faults.items() if not fault}
    for each, fault in faults.items():
        # The other modes ask from a tenant's network, which may reach what this host cannot.
        level: Level = "error" if asks_from_host and each.domain not in served else "warning"
        if fault:
            option = "dnsmasq_dns_servers" if any(settings.conf.dnsmasq_dns_servers) else None
            advice = f"check {option or '/etc/resolv.conf'}"
            yield Finding("dns", level, f"the forwarder {_name(each)} {fault}; {advice}")
        else:
            yield Finding("dns", "ok", f"the forwarder {_name(each)} answers")


def _forwarders(settings: Settings) -> Iterator[Forwarder]:
    conf = settings.conf
    for text in filter(None, conf.dnsmasq_dns_servers):
        yield from read_forwarder(text)  # dnsmasq accepts further forms, which are not probed.
    if conf.dnsmasq_local_resolv and not any(conf.dnsmasq_dns_servers):
        yield from host_resolvers()


def _name(forwarder: Forwarder) -> str:
    port = "" if forwarder.port == 53 else f"#{forwarder.port}"
    return forwarder.address + port + (f" for {forwarder.domain}" if forwarder.domain else "")


def _fault(forwarder: Forwarder) -> str | None:
    for _ in range(_TRIES):
        try:
            query = dns.message.make_query(forwarder.domain or ".", "NS")
            code = dns.query.udp(query, forwarder.address, _TRY_SECONDS, forwarder.port).rcode()
        except dns.exception.Timeout:
            continue
        except (OSError, dns.exception.DNSException) as error:
            return f"does not answer this host: {error}"
        # A forwarder that knows only a private cloud's names fails a query for the root.
        return "refuses this host's queries" if code == dns.rcode.REFUSED else None
    return "does not answer this host"
