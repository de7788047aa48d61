"""The shared secret from a file or a systemd credential, and the list of Nova's hosts."""

import os

import pytest

from metadata_proxy.agents import metadata_settings
from metadata_proxy.agents.metadata.agent import agent_state
from metadata_proxy.config import shared_secret
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import load
from metadata_proxy.config.shared_secret import CREDENTIAL_OPTION, FILE_OPTION, OPTION
from metadata_proxy.ctl import check
from metadata_proxy.privileged import system


@pytest.fixture
def argv(tmp_path, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", "")  # Has the variable restored afterwards.
    monkeypatch.delenv("CREDENTIALS_DIRECTORY")

    def argv(text):
        (tmp_path / "conf").write_text(f"[DEFAULT]\n{text}\n")
        return [f"--config-file={tmp_path}/conf", "--config-dir=/dev/null"]

    return argv


def nova(argv):
    return metadata_settings.parse(load(argv, "metadata-proxy").conf).nova


def refusal(argv):
    with pytest.raises(ConfigError) as raised:
        nova(argv)
    assert "s3cr" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", "\n {} \n\n"])
def test_a_file_gives_the_same_secret_however_it_is_saved(argv, tmp_path, form):
    (tmp_path / "secret").write_bytes(form.format("s3cr $é#").encode())
    assert nova(argv(f"{FILE_OPTION} = {tmp_path}/secret")).secret == "s3cr $é#"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        ("s3cr".encode("utf-16"), "UTF-16"),
        ("s3cr".encode("utf-16-le"), "UTF-16"),
        (b"s3cr\xe9", "not UTF-8"),
        (b"s3cr\ns3cr\n", "several lines"),
        (b"s3cr\rs3cr", "several lines"),
        (b"s3cr" * 2000, "larger than"),
        ("s3cr\u200b".encode(), "invisible"),
        (b"metadata_proxy_shared_secret = s3cr", "option's name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(argv, tmp_path, content, cause):
    (tmp_path / "secret").write_bytes(content)
    assert cause in refusal(argv(f"{FILE_OPTION} = {tmp_path}/secret"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{FILE_OPTION} = DIR/missing", "No such file"),
        (f"{FILE_OPTION} = DIR", "Is a directory"),
        (f"{FILE_OPTION} = DIR/fifo", "not a regular file"),
        (f"{FILE_OPTION} = s3cr", "absolute path"),
        (f"{FILE_OPTION} = $CREDENTIALS_DIRECTORY/a", CREDENTIAL_OPTION),
        (f"{FILE_OPTION} = /a\n{OPTION} = s3cr", "keep only one"),
        (f"{FILE_OPTION} = /a\n{CREDENTIAL_OPTION} = a", "keep only one"),
        (f"{CREDENTIAL_OPTION} = a:/b", "only the ID"),
        (f"{CREDENTIAL_OPTION} = s3cr", "LoadCredential=ID:PATH"),
        ("nova_metadata_host = a, b:8775", "b:8775 is not a valid host"),
        ("nova_metadata_host = ,", "names no host"),
        ("nova_metadata_host = a, http://u:s3cr,s3cr@b", "not a valid host"),
    ],
)
def test_a_bad_setting_is_refused_with_the_cause(argv, tmp_path, text, cause):
    os.mkfifo(tmp_path / "fifo")
    assert cause in refusal(argv(text.replace("= DIR", f"= {tmp_path}")))


def test_a_credential_is_found_from_outside_its_unit(argv, tmp_path):
    (folder := tmp_path / "metadata-proxy.service").mkdir()
    (folder / "nova").write_text("s3cr\n")
    shared_secret.use_running_units_credentials(tmp_path)
    assert os.environ["CREDENTIALS_DIRECTORY"] == str(folder)
    assert nova(argv(f"{CREDENTIAL_OPTION} = nova")).secret == "s3cr"


@pytest.mark.parametrize("text", [f"{CREDENTIAL_OPTION} = a", f"{FILE_OPTION} = /missing/a"])
def test_check_only_notes_a_secret_that_is_kept_elsewhere(argv, text):
    outcome = check.run(argv(text), "metadata-proxy", offline=True)
    about = [each["level"] for each in outcome.data["findings"] if OPTION in each["message"]]
    assert (outcome.ok, about) == (True, ["note"])


def test_programs_do_not_inherit_the_secret(monkeypatch):
    monkeypatch.setenv(f"OS_DEFAULT__{OPTION.upper()}", "s3cr")
    assert "SHARED_SECRET" not in system.run("env")


@pytest.mark.parametrize(
    ("value", "hosts", "authority"),
    [
        ("nova.example", "nova.example", "nova.example:8775"),
        ("fd00::1", "fd00::1", "[fd00::1]:8775"),
        ("a, fd00::1,\n  a,", "a,fd00::1", "a:8775, [fd00::1]:8775"),
    ],
)
def test_hosts_and_their_heartbeat(argv, value, hosts, authority):
    settings = load(argv(f"nova_metadata_host = {value}"), "metadata-proxy")
    metadata = metadata_settings.parse(settings.conf)
    assert metadata.nova.authority == authority
    assert agent_state(settings, metadata)["configurations"]["nova_metadata_host"] == hosts
