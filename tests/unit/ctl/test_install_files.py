import pytest

from metadata_proxy.ctl.install_files import rotates_our_log


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("/var/log/neutron/*.log {\n  daily\n}", True),
        ("/var/log/neutron/*.log{\r\n}", True),
        ('/var/log/nova/a.log "/var/log/neutron/*.log"\n{\n}', True),
        ("/var/log/*/*.log {}", True),
        ("/var/log/*.log {}", False),
        ("/var/log/neutron/neutron-*.log {}", False),
        ("  # /var/log/neutron/*.log {\n/var/log/syslog {}", False),
    ],
)
def test_another_rule_for_our_log_is_recognised(rules, expected):
    assert rotates_our_log(rules) == expected
