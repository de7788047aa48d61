"""Where host mode sends the queries that it cannot answer."""

import pytest

from metadata_proxy.agents.compute import settings
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import load
from metadata_proxy.protocols.dns.settings import Forwarder

LOCAL = "dnsmasq_local_resolv = true"
RESOLV_CONF = """search example.net
nameserver 192.0.2.1  # The first.
#nameserver 192.0.2.2
nameserver
nameserver ns.example.net
nameserver 2001:db8::1
"""


@pytest.fixture
def forwarders(tmp_path, monkeypatch):
    def read(options, resolv_conf):
        (hosts_own := tmp_path / "resolv.conf").write_text(resolv_conf)
        monkeypatch.setattr("metadata_proxy.protocols.dns.settings.RESOLV_CONF", hosts_own)
        (config := tmp_path / "conf").write_text(f"[DEFAULT]\ndhcp_mode = host\n{options}\n")
        argv = ["--config-file", str(config), "--config-dir", "/dev/null"]
        return settings.parse(load(argv, "metadata-proxy").conf).dns.forwarders

    return read


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ()),
        (LOCAL, (Forwarder("192.0.2.1"), Forwarder("2001:db8::1"))),
        (f"{LOCAL}\ndnsmasq_dns_servers = 192.0.2.9#54", (Forwarder("192.0.2.9", 54),)),
    ],
)
def test_hosts_resolvers_are_used_if_allowed_and_no_others_are_named(forwarders, options, expected):
    assert forwarders(options, RESOLV_CONF) == expected


def test_host_without_resolvers_is_refused(forwarders):
    with pytest.raises(ConfigError, match="names no server"):
        forwarders(LOCAL, "search example.net\n")
