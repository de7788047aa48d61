"""What `check` and `config` find in the OVN service's files alone."""

import socket
from pathlib import Path

import pytest
import trustme

from metadata_proxy.config import options
from metadata_proxy.config.settings import known_options
from metadata_proxy.ctl import check, config
from metadata_proxy.privileged import system

PROGRAM = "neutron-ovn-metadata-agent"
SECRET = "[DEFAULT]\nmetadata_proxy_shared_secret = s3cr\n"
USUAL = f"{SECRET}[ovn]\novn_sb_connection = tcp:192.0.2.1:6642\n"
TLS = (
    "[ovn]\novn_sb_connection = ssl:192.0.2.1:6642,ssl:sb.example.org:6642\n"
    "ovn_sb_private_key = key\novn_sb_certificate = cert\novn_sb_ca_cert = ca\n"
)
NEUTRON_CONF = """[DEFAULT]
core_plugin = ml2
service_plugins = ovn-router
dns_domain = example.org.
dhcp_lease_duration = 86400
dhcp_agent_notification = false
interface_driver = openvswitch
metadata_workers = 5
rpc_response_timeout = 60
rpc_response_max_timeout = 600
[agent]
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf
root_helper_daemon = sudo neutron-rootwrap-daemon /etc/neutron/rootwrap.conf
[database]
connection = mysql+pymysql://neutron:s3cr@192.0.2.2/neutron
[oslo_concurrency]
lock_path = $state_path/lock
"""
BROKER = """[DEFAULT]
transport_url = rabbit://u:s3cr@192.0.2.2/
control_exchange = neutron
[oslo_messaging_rabbit]
ssl = true
ssl_ca_file = /only/on/controllers
"""
TCP_SWITCH = "[ovs]\novsdb_connection = tcp:127.0.0.1:6640\n"
# The options that each deployer sets, by file.
DEPLOYERS = {
    "kolla": {
        "neutron.conf": NEUTRON_CONF + BROKER,
        "agent.ini": f"{USUAL}ovn_nb_connection = tcp:192.0.2.1:6641\novn_metadata_enabled = true\n"
        f"{TCP_SWITCH}[DEFAULT]\nauth_ca_cert = /etc/ssl/ca.pem\nnova_metadata_protocol = http\n"
        "metadata_proxy_socket = /var/lib/neutron/kolla/metadata_proxy\n",
    },
    "helm": {
        "neutron.conf": NEUTRON_CONF + BROKER,
        "agent.ini": f"{SECRET}metadata_workers = 2\n[cache]\nenabled = true\n"
        "[ovs]\novsdb_connection = unix:/run/openvswitch/db.sock\n",
        "ovn.ini": "[ovn]\novn_nb_connection = tcp:nb:6641\novn_sb_connection = tcp:sb:6642\n",
    },
    "edpm": {
        "01-neutron.conf": "[agent]\nreport_interval = 300\n",
        "01-rootwrap.conf": "[DEFAULT]\nfilters_path = /usr/share/neutron/rootwrap\n"
        "use_syslog = False\nsyslog_log_facility = syslog\nsyslog_log_level = ERROR\n",
        "01-agent.conf": f"{SECRET}metadata_workers = 1\n{TCP_SWITCH}"
        f"ovsdb_connection_timeout = 180\n{TLS}ovsdb_probe_interval = 60000\n",
    },
    "charms": {
        "neutron.conf": NEUTRON_CONF,
        "agent.ini": f"{SECRET}metadata_proxy_user = not-here\nmetadata_proxy_socket_mode = all\n"
        f"{TCP_SWITCH}{TLS}ovsdb_retry_max_interval = 180\n"
        "[metadata_rate_limiting]\nrate_limit_enabled = false\n",
    },
}


@pytest.fixture(autouse=True)
def _sealed(tmp_path, monkeypatch):
    """Work in a folder that has TLS files, where no socket can be made."""
    monkeypatch.setattr(system, "search_path", lambda: str(tmp_path))
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.chdir(tmp_path)
    issued = (authority := trustme.CA()).issue_cert("node.test")
    authority.cert_pem.write_to_path("ca")
    authority.private_key_pem.write_to_path("other-key")
    issued.private_key_pem.write_to_path("key")
    issued.cert_chain_pems[0].write_to_path("cert")


def arguments(files):
    for name, text in files.items():
        Path(name).write_text(text)
    return ["--config-dir=/dev/null", *(f"--config-file={name}" for name in files)]


def said(files, level, *flags, program=PROGRAM):
    outcome = check.run([*arguments(files), *flags], program, offline=True)
    assert "s3cr" not in str(outcome)
    return [each["message"] for each in outcome.data["findings"] if each["level"] == level]


@pytest.mark.parametrize("deployer", DEPLOYERS)
def test_a_deployers_files_pass_without_a_warning(deployer):
    files = DEPLOYERS[deployer]
    assert said(files, "error") + said(files, "warning") == []
    assert [each for each in said(files, "note") if each.startswith("neutron.conf")] == []


def test_no_option_of_the_broker_is_taken_for_a_misspelling():
    broker = known_options(options.MASTER, with_broker=True).keys()
    broker -= known_options(options.MASTER, with_broker=False).keys()
    text = "".join(f"[{section}]\n{name} = 1\n" for section, name in broker)
    assert "transport_url" in text
    assert said({"neutron.conf": text, "a": USUAL}, "warning") == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[ovn]\novn_sb_connection = 192.0.2.1:6642", "line 2: [ovn] ovn_sb_connection takes tcp:"),
        ("[ovn]\novn_sb_connection = tcp:a:1,tcp:b", "not 'tcp:b'"),
        ("[ovn]\novn_sb_connection = tcp:a:1 tcp:b:1", "separated by commas"),
        ("[ovn]\novn_sb_connection = unix:/a unix:/b", "separated by commas"),
        ("[ovn]\novn_sb_connection = tcp:a..b:1", "not 'tcp:a..b:1'"),
        ("[ovn]\novn_sb_connection = tcp:a:66420", "not 'tcp:a:66420'"),
        ("[ovn]\novn_sb_connection =", "ovn_sb_connection is empty"),
        ("[ovs]\novsdb_connection = ptcp:6640", "line 2: [ovs] ovsdb_connection takes"),
        ("[ovn]\novsdb_probe_interval = 60s", "expected a whole number"),
        ("[ovn]\novn_sb_connection = ssl:a:1", "needs [ovn] ovn_sb_private_key and"),
        (TLS + "ovn_sb_ca_cert = /none", "ovn_sb_ca_cert /none cannot be read (No such file"),
        (TLS + "ovn_sb_ca_cert = key", "ovn_sb_ca_cert key holds no certificate"),
        (TLS + "ovn_sb_certificate = key", "ovn_sb_certificate key holds no certificate"),
        (TLS + "ovn_sb_private_key = other-key", "other-key must be the key of"),
        ("[agent]\nroot_helper = sudo 'x", "root_helper is not a command line"),
    ],
)
def test_an_error_is_named_once_and_hides_no_other(text, complaint):
    errors = said({"a": USUAL, "b": text, "c": "[DEFAULT]\nmetadata_threads ="}, "error")
    assert sorted(complaint in each for each in errors) == [False, True], errors


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[DEFAULT]\novn_sb_connection = tcp:a:1", "move it to [ovn]"),
        ("[ovn]\novsdb_connection = tcp:a:1", "move it to [ovs]"),
        ("[ovn]\novn_sb_conection = tcp:a:1", "did you mean ovn_sb_connection?"),
        ("[metadata_rate_limiting]\nrate_limit_enabled = true", "has its own limits"),
        ("[DEFAULT]\nidentity_cache_seconds = 5", "identity_cache_seconds is ignored"),
        ("[DEFAULT]\ndhcp_mode = host", "dhcp_mode is ignored"),
    ],
)
def test_a_setting_that_misses_its_aim_is_a_warning(text, advice):
    [warning] = said({"a": USUAL, "neutron.conf": text}, "warning")
    assert advice in warning


def test_files_without_a_southbound_database_or_a_secret_are_a_warning():
    southbound, secret = said({"neutron.conf": NEUTRON_CONF}, "warning")
    assert "ovn_sb_connection is not set" in southbound
    assert "metadata_proxy_shared_secret is empty" in secret


@pytest.mark.parametrize(
    ("services", "mode", "level"),
    [
        ("metadata", "dnsmasq", "error"),
        ("metadata,dhcp", "host", "error"),
        ("dhcp", "dnsmasq", "note"),
        ("metadata,dhcp", "dnsmasq", "note"),
    ],
)
def test_another_service_is_told_to_use_the_ovn_service(services, mode, level):
    def advice(text):
        files = {"a": f"{text}[DEFAULT]\ndhcp_mode = {mode}\n"}
        found = said(files, level, f"--services={services}", program="metadata-proxy")
        return [each for each in found if "--services ovn-metadata" in each]

    assert (len(advice(USUAL)), advice(SECRET)) == (1, [])


def test_config_shows_what_the_ovn_service_reads_and_ignores():
    files = {"neutron.conf": NEUTRON_CONF + BROKER, "a": USUAL}
    outcome = config.run(arguments(files), PROGRAM)
    assert (outcome.ok, "s3cr" in str(outcome)) == (True, False)
    rows = {each["name"]: each for each in outcome.data["options"]}
    assert rows["ovsdb_connection"]["value"] == "unix:/var/run/openvswitch/db.sock"
    assert rows["ovn_sb_connection"]["place"] == "a, line 4"
    read = "ovsdb_connection", "ovn_sb_connection", "nova_metadata_host", "root_helper"
    assert [name for name in read if rows[name]["ignored"]] == []
    assert rows["transport_url"]["ignored"] == "the OVN service needs no broker"
    assert rows["metadata_workers"]["ignored"] == "the OVN service has one worker"
