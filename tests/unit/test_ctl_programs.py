import pytest

from metadata_proxy.config.settings import load
from metadata_proxy.ctl import check
from metadata_proxy.privileged import system


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ("", ["ip", "dnsmasq", "ovs-vsctl"]),
        ("interface_driver = linuxbridge\nforce_metadata = true", ["ip", "dnsmasq", "haproxy"]),
        ("dhcp_mode = host", ["ip", "nft"]),
    ],
)
def test_check_names_the_programs_that_dhcp_lacks(tmp_path, monkeypatch, options, needed):
    (config := tmp_path / "conf").write_text(f"[DEFAULT]\n{options}\n")
    settings = load(["--config-file", str(config), "--config-dir", "/dev/null"], "metadata-proxy")
    monkeypatch.setattr(system, "search_path", lambda: str(tmp_path))
    assert check.programs(settings).message == f"DHCP needs {', '.join(needed)}; install that"
    for name in needed:
        (tmp_path / name).touch(0o755)
    assert check.programs(settings).level == "ok"
