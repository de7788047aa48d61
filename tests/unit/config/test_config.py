"""Config files as people really save and type them."""

import os

import pytest

from metadata_proxy.agents import metadata_settings as metadata
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import load
from metadata_proxy.model.account import Account

CLEAN = """\
[DEFAULT]
host = node-1
metadata_proxy_shared_secret = s3cr\u00e9t
metadata_workers = 3
service_plugins = router,
    segments

[agent]
report_interval = 7
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *argv):
        path = tmp_path / "agent.ini"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = load(["--config-file", str(path), *argv], "metadata-proxy")
        return settings, metadata.parse(settings.conf)

    return read


HABITS = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "trailing blanks": CLEAN.replace("\n", " \t\n"),
    "all indented": "".join(f"  {line}" for line in CLEAN.splitlines(keepends=True)),
    "one indented": CLEAN.replace("metadata_workers", " metadata_workers"),
    "indented comment": CLEAN.replace("node-1\n", "node-1\n  # as in Nova\n"),
    "no-break spaces": CLEAN.replace(" = ", "\u00a0=\u00a0"),
    "section case": CLEAN.replace("DEFAULT", "default").replace("agent", "AGENT"),
    "section padding": CLEAN.replace("[agent]", "[ agent ]  # heartbeats"),
    "name case": CLEAN.replace("host", "Host"),
    "quotes": CLEAN.replace("node-1", '"node-1"'),
    "repeated sections": CLEAN + "[AGENT]\n[DEFAULT]\n[database]\nconnection = a$b # c\n",
}


@pytest.mark.parametrize("content", HABITS.values(), ids=HABITS)
def test_untidy_file_parses_like_a_clean_one(read, content):
    settings, own = read(content)
    found = (settings.host, own.nova.secret, own.workers, settings.report_interval)
    assert found == ("node-1", "s3cr\u00e9t", 3, 7)
    assert settings.warnings == ()


REFUSED = {
    "UTF-16": (CLEAN.encode("utf-16"), "save it as UTF-8"),
    "UTF-16 without a mark": (CLEAN.replace("\u00e9", "e").encode("utf-16-le"), "UTF-16"),
    "Latin-1": (CLEAN.encode("latin-1"), "save it as UTF-8"),
    "no section": (CLEAN.removeprefix("[DEFAULT]\n"), "line 1: an option needs a section"),
    "no equals sign": (CLEAN.replace("secret =", "secret"), "line 3: expected"),
    "comment": (CLEAN.replace("node-1", "node-1 # mine"), "line 2: the value of host includes"),
    "curly quotes": (CLEAN.replace("node-1", "\u201cnode-1\u201d"), "curly quotes"),
    "dollar": (CLEAN.replace("= s3", "= $s3"), "line 3: a $ in metadata_proxy_shared_secret"),
    "empty": (CLEAN.replace("= 3", "="), "metadata_workers is empty"),
    "range": (CLEAN.replace("= 3", "= -1"), "line 4: metadata_workers is not valid"),
    "a secret by reference": (CLEAN.replace("= 3", "= $metadata_proxy_shared_secret"), "line 4"),
    "a secret as a user": (CLEAN + "[DEFAULT]\nmetadata_proxy_user = ${transport_url}", "secret"),
    "nan": (CLEAN.replace("= 7", "= nan"), "report_interval must be a number"),
    "flag in a file": (CLEAN + "[DEFAULT]\ndebug = maybe", "maybe"),
    "library option": (CLEAN + "[oslo_messaging_rabbit]\nssl = maybe", "line 11: ssl is not"),
    "URL": (CLEAN + "[DEFAULT]\ntransport_url = //u:s3cr@h", "transport_url is not valid"),
    "driver": (CLEAN + "[DEFAULT]\ntransport_url = rabit://u:s3cr@h", "unknown driver"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_the_message_names_the_cause_and_no_secret(read, content, cause):
    with pytest.raises(ConfigError) as refusal:
        read(content)
    assert cause in str(refusal.value)
    assert "s3cr" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("metadata_worker = 2", "did you mean metadata_workers?"),
        ("Nova-Metadata_Host = a", "did you mean nova_metadata_host?"),
        ("report_interval = 2", "move it to [agent]"),
        ("metadata_proxy_shared_secret = s3cr # note", "includes a comment"),
    ],
)
def test_likely_mistakes_are_warned_of(read, line, warning):
    (found,) = read(f"[DEFAULT]\n{line}\n")[0].warnings
    assert warning in found
    assert "s3cr" not in found


def test_neutrons_exchange_is_only_a_default(read):
    assert read("")[0].conf.control_exchange == "neutron"
    assert read("[DEFAULT]\ncontrol_exchange = own")[0].conf.control_exchange == "own"


def test_files_and_folders_count_in_the_order_given(read, tmp_path):
    folder = tmp_path / "conf.d"
    folder.mkdir()
    for name in "b.conf", "a.conf", "c.conf.bak", ".d.conf":
        (folder / name).write_text(f"[DEFAULT]\nhost = {name.strip('.')}")
    assert read(CLEAN, f"--config-dir={folder}")[0].host == "b.conf"
    last = ["--config-dir", str(folder), "--config-file", str(tmp_path / "agent.ini")]
    assert read(CLEAN, *last)[0].host == "node-1"


def test_reading_leaks_no_descriptor(read):
    read(CLEAN)
    before = os.listdir("/proc/self/fd")
    read(CLEAN)
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize(
    ("haproxy", "group_named", "mode"),
    [
        (None, False, "user"),
        (Account(0, 0, ()), True, "user"),
        (Account(7, 9, ()), True, "user"),
        (Account(8, 9, ()), False, "group"),
        (Account(8, 7, ()), True, "group"),
        (Account(8, 9, ()), True, "all"),
    ],
)
def test_socket_mode_is_deduced_from_haproxys_account(haproxy, group_named, mode):
    assert metadata.deduce_mode(haproxy, group_named=group_named, uid=7, gid=7) == mode


@pytest.mark.parametrize(("line", "seconds"), [("", 2), ("rabbit_interval_max = 30", 30)])
def test_the_pause_between_reconnections_is_short_unless_configured(read, line, seconds):
    settings, _ = read(f"{CLEAN}[oslo_messaging_rabbit]\n{line}\n")
    assert settings.conf.oslo_messaging_rabbit.rabbit_interval_max == seconds
