"""Options that a library would refuse only when it first uses them."""

import pytest

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import load
from metadata_proxy.monitoring.logs import writer

RABBIT = "[oslo_messaging_rabbit]\n"
STREAMS = RABBIT + "rabbit_stream_fanout = true\n"
QUORUM = "rabbit_transient_quorum_queue = true\n"
TLS = RABBIT + "ssl = true\n"


@pytest.fixture
def read(tmp_path):
    def read(text, only=()):
        (tmp_path / "a.ini").write_text(f"[DEFAULT]\n{text}\n")
        settings = load(["--config-file", str(tmp_path / "a.ini")], "metadata-proxy", only=only)
        writer.check(settings.conf)
        return settings

    return read


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (STREAMS, "needs rabbit_transient_quorum_queue"),
        (STREAMS + QUORUM, "needs rabbit_qos_prefetch_count"),
        (RABBIT + QUORUM + "rabbit_ha_queues = true", "exclude each other"),
        (RABBIT + "rpc_conn_pool_size = 1", "at least conn_pool_min_size"),
        (RABBIT + "rpc_conn_pool_size =", "rpc_conn_pool_size is empty"),
        (RABBIT + "heartbeat_rate = 0", "heartbeat_rate"),
        (RABBIT + "kombu_compression = tight", "kombu_compression"),
        (TLS + "ssl_ca_file = /no/ca.pem", "ssl_ca_file /no/ca.pem"),
        (TLS + "ssl_cert_file = /dev/null", "ssl_cert_file /dev/null"),
        (TLS + "ssl_version = newest", "ssl_version"),
        ("transport_url = rabbit://u:pa55@h/?ssl=true&ssl_ca_file=/no/ca.pem", "/no/ca.pem"),
        ("transport_url = rabbit://u:p@h/?pa55=1", "after the ?"),
        ("logging_default_format_string = %(mesage)s", "default_format_string .* 'mesage'"),
        ("logging_default_format_string = %(name)s", "leaves out the message"),
        ("logging_context_format_string = %(name)d %(message)s", "context_format_string"),
        ("logging_user_identity_format = %(user", "user_identity_format"),
        ("logging_debug_format_suffix = %(line)s", "debug_format_suffix"),
        ("logging_exception_prefix = %(when)s", "exception_prefix"),
    ],
)
def test_invalid_library_option_is_refused_at_startup(read, text, complaint):
    with pytest.raises(ConfigError, match=complaint) as refusal:
        read(text)
    assert "pa55" not in str(refusal.value)


def test_typical_deployment_config_is_accepted(read):
    conf = read(
        "logging_context_format_string = %(color)s%(levelname)s [%(global_request_id)s "
        "%(request_id)s %(project_name)s %(user_name)s] %(instance)s%(message)s\n"
        "logging_debug_format_suffix = {{(pid=%(process)d) %(funcName)s %(pathname)s}}\n"
        f"{STREAMS}{QUORUM}rabbit_qos_prefetch_count = 1\nssl_ca_file = /unused/without/ssl"
    ).conf
    assert conf.oslo_messaging_rabbit.rabbit_stream_fanout


def test_reading_only_some_options_follows_references_and_skips_the_rest(read):
    settings = read(
        "host = node-1\nstate_path = /srv/${host}/state\nmetadata_workers = many,\n  more\n"
        "services = metadata,\n  dhcp\nno option at all\n[agent]\nreport_interval = $nothing",
        only=["state_path", "services"],
    )
    assert str(settings.state_path) == "/srv/node-1/state"
    assert settings.services == ("metadata", "dhcp")
