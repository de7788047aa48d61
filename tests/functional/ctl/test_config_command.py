"""`metadata-proxy-ctl config`: each value, where it came from, and no secret."""

import pytest

from metadata_proxy.ctl import config
from tests.support import ctl

SECRET = "metadata_proxy_shared_secret"


@pytest.fixture
def argv(tmp_path):
    def argv(text):
        (tmp_path / "a").write_text(f"[DEFAULT]\n{text}\n")
        return [f"--config-file={tmp_path}/a", "--config-dir=/dev/null"]

    return argv


def shown(argv):
    outcome = config.run(argv, "metadata-proxy")
    assert "s3cr" not in f"{outcome}"
    return outcome, {o["name"]: o for o in outcome.data["options"] if o["section"] == "DEFAULT"}


def test_each_source_is_named(argv, tmp_path, monkeypatch):
    monkeypatch.setenv("OS_DEFAULT__METADATA_THREADS", "7")
    (tmp_path / "secret").write_text("s3cr\n")
    words = argv(
        "metadata_workers = 3\nmetadata_workers = 4\nmetadata_threads = 9\ndebug = false\n"
        f"rpc_thread_pool_size = 5\n{SECRET}_file = {tmp_path}/secret\ndns_domain = a.example"
    )
    found = ctl.data("config", "neutron-metadata-agent", *words, "--debug")
    assert "s3cr" not in str(found)
    assert "only after a reload" in found["note"]
    rows = {o["name"]: (o["value"], o["source"], o["place"]) for o in found["options"]}
    expected = {
        "metadata_workers": (4, "file", f"{tmp_path}/a, line 3"),
        "executor_thread_pool_size": (5, "file", f"{tmp_path}/a, line 6"),
        "metadata_threads": (7, "environment", "OS_DEFAULT__METADATA_THREADS"),
        "debug": (True, "command line", "--debug"),
        "nova_metadata_port": (8775, "default", None),
        SECRET: ("***", "secret file", f"{tmp_path}/secret"),
    }
    assert {name: rows[name] for name in expected} == expected
    ignored = {option["name"] for option in found["options"] if option["ignored"]}
    assert ignored & {"dns_domain", "metadata_workers"} == {"dns_domain"}


def test_secrets_are_masked_wherever_they_appear(argv, monkeypatch):
    monkeypatch.setenv("OS_DEFAULT__NOVA_CLIENT_CERT", f"/${SECRET}")
    outcome, rows = shown(
        [
            *argv(
                f"{SECRET} = s3cr$dns_domain\ndns_domain = s3cr\ntransport_url = rabbit://u:s3cr@h\n"
                "nova_client_priv_key = ${nova_client_cert}.key\n"
                "auth_ca_cert = https://u:s3cr@s3cr@h/ca?password=s3cr\n"
                "dnsmasq_dns_servers = a://u:s3cr,s3cr@h\n"
                "[database]\nconnection = mysql://u:s3cr@h"
            ),
            "--log-dir=${transport_url}",
        ]
    )
    assert rows["auth_ca_cert"]["value"] == "https://***@h/ca?password=***"
    assert rows["nova_client_priv_key"]["value"] == rows["log_dir"]["value"] == "***"
    assert "only after a reload" in outcome.lines[0]


@pytest.mark.parametrize("has_credentials", [False, True])
@pytest.mark.parametrize("option", [f"{SECRET}_file", f"{SECRET}_credential"])
def test_a_secret_in_the_wrong_option_is_masked(
    argv, tmp_path, monkeypatch, option, has_credentials
):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path) if has_credentials else "")
    _, rows = shown(argv(f"{option} = s3cr"))
    assert rows[option]["value"] == "***"
    assert option in rows[SECRET]["error"]


def test_a_secret_joined_to_another_line_is_masked(argv):
    _, rows = shown(argv(f"dns_domain = a.example {SECRET} = s3cr"))
    assert rows["dns_domain"]["value"].endswith("secret = ***")


def test_a_credential_is_shown_even_outside_its_unit(argv, tmp_path, monkeypatch):
    words = argv(f"{SECRET}_credential = nova")
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    outcome, rows = shown(words)
    assert (outcome.ok, rows[SECRET]["source"]) == (True, "credential")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    outcome, rows = shown(words)
    assert (outcome.ok, "No such file" in rows[SECRET]["error"]) == (False, True)
    (tmp_path / "nova").write_text("s3cr")
    outcome, rows = shown(words)
    assert (outcome.ok, rows[SECRET]["place"]) == (True, f"{tmp_path}/nova")
