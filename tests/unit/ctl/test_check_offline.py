"""What `check` finds in the files alone."""

import re
import shlex
import socket
import subprocess

import pytest

from metadata_proxy.config import options, scopes
from metadata_proxy.ctl import check
from metadata_proxy.privileged import system
from tests.support import manual

DNS = "dnsmasq_dns_servers = 192.0.2.53\n"
HOST = f"dhcp_mode = host\n{DNS}"
BUILTIN = f"dhcp_mode = builtin\n{DNS}"
PROXY = f"{BUILTIN}force_metadata = true\n"
LIMITS = "[metadata_rate_limiting]\nrate_limit_enabled = true\n"


@pytest.fixture
def findings(tmp_path, monkeypatch):
    """Checks these files where no program is installed, and no socket can be made."""
    monkeypatch.setattr(system, "search_path", lambda: str(tmp_path))
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.chdir(tmp_path)

    def findings(*texts, services="metadata,dhcp", flags=(), names="abc", base=True):
        secret = "metadata_proxy_shared_secret = s3cr" * ("metadata" in services)
        (tmp_path / "base").write_text(f"[DEFAULT]\ntransport_url = rabbit://u:s3cr@h\n{secret}")
        argv = ["--config-dir=/dev/null", f"--services={services}", *flags]
        argv += ["--config-file=base"] if base else []
        for name, text in zip(names, texts, strict=False):
            (tmp_path / name).write_text(text if text.startswith("[") else f"[DEFAULT]\n{text}")
            argv.append(f"--config-file={name}")
        outcome = check.run(argv, "metadata-proxy", offline=True)
        found = {"ok": [], "note": [], "warning": [], "error": []}
        for each in outcome.data["findings"]:
            found[each["level"]].append(each["message"])
        assert outcome.ok == (not found["error"])
        assert "s3cr" not in str(found)
        return found

    return findings


def assert_one_each(messages, *parts):
    assert [sum(part in each for each in messages) for part in parts] == [1] * len(parts), messages
    assert len(messages) == len(parts), messages


def test_every_error_of_every_file_and_service_comes_in_one_run(findings):
    found = findings(
        "metadata_workers = many\ndebug = maybe\nnova_metadata_port = 99999\nhost = a # mine\n"
        "transport_url = rabit://u:s3cr@h\nno equals sign\nmetadata_threads =\n"
        "default_log_levels = amqp=LOUD\nmetadata_proxy_shared_secret = $s3cr\n"
        "[oslo_messaging_rabbit]\nheartbeat_rate = 0\n[nova]\ndns_domain = foreign",
        "dhcp_lease_duration = 0\ndns_domain = a b\ninterface_driver = ivs\ndhcp_driver = other\n"
        f"nova_metadata_protocol = https\nauth_ca_cert = /no/ca.pem\n{LIMITS}ip_versions = 4,6",
        flags=["--health-bind=nowhere", "--reporter=nobody"],
    )
    assert_one_each(
        found["error"],
        *("a, line 2: metadata_workers", "a, line 3: ", "a, line 4: nova_metadata_port"),
        *("a, line 5: the value of host", "a, line 6: transport_url", "a, line 7: expected"),
        *("a, line 8: metadata_threads", "a, line 9: default_log_levels", "a, line 10: a $"),
        *("a, line 12: [oslo_messaging_rabbit] heartbeat_rate", "b, line 2: dhcp_lease_duration"),
        *("b, line 3: dns_domain", "b, line 4: interface_driver", "b, line 5: dhcp_driver"),
        *("b, line 7: cannot use auth_ca_cert", "b, line 10: [metadata_rate_limiting] ip_versions"),
        *("--health-bind nowhere", "--reporter"),
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("log_file = $nope", "line 2: a $ in log_file"),
        ("log_file = $log_file", "line 2: a $ in log_file"),
        ("nova_metadata_host = https://u:s3cr@a", "https://***@a is not a valid host"),
        ("metadata_workers = 1.5", "expected a whole number, not '1.5'"),
        (f"state_path = /{'a' * 120}", "line 2: metadata_proxy_socket /aaa"),
        ("dhcp_mode = host\ndnsmasq_dns_servers = a,192.0.2.53,b", "not a or b"),
        ("dhcp_mode = builtin\ndnsmasq_dns_servers = 192.0.2.53@eth0", "built-in mode takes"),
        (BUILTIN + "dnsmasq_txt_record = a..b,text", "line 4: dnsmasq_txt_record must be"),
        (BUILTIN + "dnsmasq_txt_record = a.test the comma is missing", "must be NAME,TEXT"),
        pytest.param(BUILTIN + f"dnsmasq_txt_record = a,{'b' * 2**16}", "longer than", id="long"),
        (BUILTIN + "builtin_dns_queries_per_second = 0", "line 4: builtin_dns_queries_per_second"),
        ("[agent]\nroot_helper = sudo 'x", "root_helper is not a command line"),
        ("[ovs]\novsdb_connection = 192.0.2.1:6640", "must be tcp:HOST:PORT"),
        (
            "[ovs]\novsdb_connection = ssl:a:1\nssl_key_file = /k\nssl_cert_file = a\n"
            "ssl_ca_cert_file = /c",
            "missing: ssl_key_file /k, ssl_ca_cert_file /c",
        ),
    ],
)
def test_an_error_is_named_and_hides_no_other(findings, text, complaint):
    assert_one_each(findings(text, "metadata_threads =")["error"], complaint, "metadata_threads")


def test_suspicious_values_cause_warnings(findings):
    found = findings(
        f"{DNS}nova_metadata_protocol = https\nnova_client_cert = a\ndhcp_lease_duration = 60\n"
        "dhcp_renewal_time = 60\ndhcp_rebinding_time = 59\n[agent]\nreport_interval = 0",
        base=False,
    )
    doubts = "report_interval", "nova_client_cert", "dhcp_renewal_time", "transport_url", "is empty"
    assert_one_each(found["warning"], *doubts)


def test_files_that_cannot_be_read_hide_no_error_in_the_others(findings):
    flags = ["--config-file=missing", "--config-dir=absent"]
    found = findings("metadata_workers = -1", "[agent\nreport_interval = 1", flags=flags)
    assert_one_each(found["error"], "read missing", "--config-dir absent", "a, line 2", "b, line 1")


def test_a_bad_value_that_a_later_file_overrides_is_a_warning(findings):
    found = findings("metadata_workers = many", "metadata_workers = 2", services="metadata")
    assert (found["error"], found["warning"]) == (
        [],
        ["a, line 2: metadata_workers is not valid, but b, line 2 overrides it"],
    )


@pytest.mark.parametrize("separator", [": ", " "])
def test_secret_on_a_continuation_line_is_not_quoted(findings, separator):
    found = findings(f"nova_metadata_host = a\n  metadata_proxy_shared_secret{separator}s3cr")
    assert_one_each(found["error"], "runs on into the indented metadata_proxy_shared_secret")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("nova_metadata_ip = 192.0.2.1", "did you mean nova_metadata_host?"),
        ("nova-metadata-host = a", "did you mean nova_metadata_host?"),
        ("hots = a", "did you mean host?"),
        ("dhcp_domain = a", "did you mean dns_domain?"),
        ("ovs_integration_bridge = a", "did you mean [ovs] integration_bridge?"),
        ("rabbit_password = s3cr", "did you mean transport_url?"),
        ("report_intervall = 1", "did you mean [agent] report_interval?"),
        ("[DEFUALT]\ndhcp_mode = host", "in [DEFUALT]; did you mean [DEFAULT]?"),
        ("[defaults]\nhost = a", "did you mean [DEFAULT]?"),
        ("[agents]\nreport_interval = 1", "did you mean [agent]?"),
        ("[osv]\ndatapath_type = netdev", "did you mean [ovs]?"),
        ("[oslo_messaging_rabit]\nssl = true", "did you mean [oslo_messaging_rabbit]?"),
        ("[ovs]\ndhcp_mode = host", "move it to [DEFAULT]"),
        ("[dhcp]\nforce_metadata = true", "move it to [DEFAULT]"),
        ("datapath_type = netdev", "move it to [ovs]"),
    ],
)
def test_the_name_that_was_meant_is_suggested(findings, text, advice):
    assert_one_each(findings(text, services="metadata")["warning"], advice)


def test_other_programs_options_and_the_libraries_older_names_draw_no_warning(findings):
    found = findings(
        "core_plugin = ml2\nbind_host = a\nagent_down_time = 75\nrpc_conn_pool_size = 30\n"
        "dhcp_agents_per_network = 2\ndhcp_agent_notification = true\napi_workers = 2\n"
        "[nova]\nhost = a\n[ovn]\novn_nb_connection = a\novsdb_connection_timeout = 1\n"
        "[ovs]\nbridge_mappings = a:b\n[agent]\nextensions = qos\n[ssl]\nca_file = a",
        services="metadata",
    )
    assert found["warning"] == []


def test_every_option_has_a_scope():
    names = {option.dest for _, listed in options.list_opts() for option in listed}
    assert sorted(scopes.SCOPES) == sorted(names)


@pytest.mark.parametrize(
    ("services", "text", "ignored"),
    [
        ("dhcp", HOST + LIMITS, ["rate_limit_enabled"]),
        ("dhcp", HOST + "dnsmasq_config_file = /none", ["dnsmasq_config_file"]),
        ("dhcp", HOST + "[metadata_haproxy]\ntimeout_client = 1", ["timeout_client"]),
        ("dhcp", HOST + "host_sync_interval = 9\n[ovs]\nintegration_bridge = b", []),
        ("dhcp", DNS + "host_sync_interval = 9", ["host_sync_interval"]),
        ("dhcp", DNS + "[ovs]\ndatapath_type = netdev\novsdb_timeout = 1", ["datapath_type"]),
        ("dhcp", DNS + "interface_driver = null\n[ovs]\novsdb_timeout = 1", ["ovsdb_timeout"]),
        ("dhcp", DNS + LIMITS, ["rate_limit_enabled"]),
        ("dhcp", DNS + "force_metadata = true\n" + LIMITS + "ip_versions = 6", []),
        ("dhcp", DNS + "dnsmasq_local_resolv = true", ["dnsmasq_local_resolv"]),
        ("dhcp", DNS + "nova_metadata_port = 1", ["nova_metadata_port"]),
        ("dhcp", DNS + "builtin_dns_queries_per_second = 9", ["builtin_dns_queries_per_second"]),
        ("dhcp", BUILTIN + "builtin_dns_queries_per_second = 9\n[ovs]\novsdb_timeout = 1", []),
        ("dhcp", BUILTIN + "dnsmasq_txt_record = a\ndnsmasq_lease_max = 9", ["dnsmasq_lease_max"]),
        ("dhcp", BUILTIN + LIMITS, ["rate_limit_enabled"]),
        ("dhcp", PROXY + "metadata_proxy_socket = /s\n" + LIMITS + "ip_versions = 6", []),
        ("dhcp", PROXY + "metadata_proxy_user = nobody-here", ["metadata_proxy_user"]),
        (
            "dhcp",
            PROXY + "[metadata_haproxy]\ntimeout_client = 1\ntimeout_server = 1",
            ["timeout_client"],
        ),
        ("metadata", HOST, ["dhcp_mode", "dnsmasq_dns_servers"]),
        ("metadata", "nova_metadata_insecure = true\nauth_ca_cert =", ["nova_metadata_insecure"]),
    ],
)
def test_each_setting_without_effect_is_warned_of(findings, services, text, ignored):
    warnings = findings(text, services=services)["warning"]
    assert_one_each(warnings, *(f": {name} is ignored" for name in ignored))


def test_neutron_conf_may_hold_another_services_options(findings):
    found = findings("dns_domain = a", services="metadata", names=["neutron.conf"])
    assert found["warning"] == []
    assert "dns_domain is ignored" in found["note"][0]


def test_having_no_forwarders_is_a_warning(findings, tmp_path):
    assert_one_each(findings("dhcp_mode = host")["warning"], "no DNS forwarders")
    (dnsmasq_conf := tmp_path / "dnsmasq.conf").write_text("# server=192.0.2.53\n")
    assert_one_each(
        findings(f"dnsmasq_config_file = {dnsmasq_conf}")["warning"], "no DNS forwarders"
    )
    dnsmasq_conf.write_text("server=192.0.2.53\n")
    assert findings(f"dnsmasq_config_file = {dnsmasq_conf}")["warning"] == []


def test_node_specific_problem_is_no_error_offline_but_missing_file_is(findings):
    text = f"{DNS}force_metadata = true\nmetadata_proxy_user = nobody-here\nstate_path = /dev/null"
    found = findings(text, flags=["--log-file=/no/folder/agent.log"])
    assert (found["error"], found["warning"]) == ([], [])
    assert_one_each(found["note"], "nobody-here", "dnsmasq, haproxy, ovs-vsctl", "not checked")
    assert_one_each(findings("dnsmasq_config_file = /none")["error"], "/none does not exist")


@pytest.fixture
def judge_lines(findings, tmp_path):
    """Checks the built-in mode with this text as its dnsmasq_config_file."""

    def judge_lines(text, options=BUILTIN):
        (tmp_path / "own.conf").write_bytes(text.encode(errors="surrogateescape"))
        found = findings(f"{options}dnsmasq_config_file = own.conf")
        assert found["error"] == []
        return found

    return judge_lines


def test_each_unused_dnsmasq_line_is_listed_with_its_place(judge_lines, tmp_path):
    (folder := tmp_path / "more").mkdir()
    (folder / "a.conf").write_text("\n\nenable-tftp\nconf-file=own.conf\nconf-file=gone\n")
    (folder / "b.bak").write_text("dnssec\n")
    found = judge_lines("# server=192.0.2.1\r\nno-hosts\r\nconf-dir=more,*.conf\r\nbogus-priv # x")
    assert found["warning"] == [
        "more/a.conf, line 3: `enable-tftp` has no effect in the built-in mode",
        "own.conf, line 4: `bogus-priv` has no effect in the built-in mode",
        "cannot read gone: No such file or directory, so its lines were not checked",
    ]
    assert_one_each(found["note"], "file is ignored", "needs: ip, nft, ovs-vsctl", "not checked")


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("server=/corp/192.0.2.53", "use dnsmasq_dns_servers instead"),
        ("server=/corp/", "built-in mode"),
        ("domain=other.test", "use dns_domain instead"),
        ("dhcp-broadcast", "use dhcp_broadcast_reply instead"),
        ("dhcp-option-force=26,1400", "the network's mtu instead"),
        ("dhcp-option = tag:a, option:T1, 60", "use dhcp_renewal_time instead"),
        ("dhcp-option=option6:dns-server,[fd00::1]", "dns_nameservers instead"),
        ("dhcp-option=option:ntp-server,192.0.2.1", "extra_dhcp_opts instead"),
        ("dhcp-option=vendor:PXEClient,6,2b", "built-in mode"),
        ("port=0", "built-in mode"),
        ("dhcp-ignore=tag:known", "built-in mode"),
        ("dhcp-match=set:efi,option:client-arch,7", "built-in mode"),
        pytest.param(
            "\x1b[2J\udcff" + "x" * 5000, "x...` has no effect in the built-in mode", id="junk"
        ),
    ],
)
def test_an_unused_dnsmasq_line_names_what_replaces_it(judge_lines, line, ending):
    [warning] = judge_lines(line)["warning"]
    assert warning.endswith(ending)
    assert warning.isprintable()


def test_dnsmasq_lines_that_ask_for_what_the_mode_does_are_left_out(judge_lines):
    lines = "no-resolv\nserver = 192.0.2.53#53\ndomain=OpenStackLocal.\ndhcp-ignore = tag:!known\n"
    found = judge_lines(f"{lines}dhcp-broadcast\n", f"{BUILTIN}dhcp_broadcast_reply = true\n")
    assert found["warning"] == []
    assert "the built-in mode needs no line of own.conf" in found["ok"]


def test_a_forwarder_in_the_dnsmasq_file_does_not_count_in_the_built_in_mode(judge_lines):
    found = judge_lines("server=192.0.2.53", "dhcp_mode = builtin\n")
    assert_one_each(found["warning"], "no DNS forwarders", "use dnsmasq_dns_servers")


def test_the_built_in_page_shows_a_real_finding(judge_lines):
    warning = judge_lines("no-hosts\nserver=192.0.2.53", "dhcp_mode = builtin\n")["warning"][0]
    page = (manual.DOCS / "builtin.md").read_text()
    assert warning.replace("own.conf", "/etc/neutron/dnsmasq.conf") in page


def test_the_built_in_page_switches_the_mode_in_and_back(findings, tmp_path):
    page = (manual.DOCS / "builtin.md").read_text()
    edits = re.findall(r"^sed .*", page.replace("/etc/neutron", str(tmp_path)), re.M)
    text = f"[DEFAULT]\n{DNS}dhcp_mode = dnsmasq\n[agent]\nreport_interval = 30\n"
    for edit, needed in zip(edits, ["ip, nft, ovs", "ip, dnsmasq, ovs"], strict=True):
        (ini := tmp_path / "dhcp_agent.ini").write_text(text)
        subprocess.run(shlex.split(edit), check=True)
        found = findings(text := ini.read_text())
        assert (found["error"], found["warning"]) == ([], [])
        assert_one_each(found["note"], needed, "not checked")
