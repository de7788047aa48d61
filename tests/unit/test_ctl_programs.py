from pathlib import Path

import pytest

from metadata_proxy.config.options import STOCK_NAMES
from metadata_proxy.config.settings import load
from metadata_proxy.ctl import check
from metadata_proxy.privileged import system

DHCP_UNIT = "metadata-proxy-dhcp"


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


@pytest.mark.parametrize(
    ("services", "unit"),
    [("metadata", "metadata-proxy"), ("dhcp", DHCP_UNIT), ("metadata,dhcp", DHCP_UNIT)],
)
def test_check_promises_a_stop_only_of_agents_that_the_unit_conflicts_with(services, unit):
    text = (Path(__file__).parents[2] / f"etc/systemd/{unit}.service").read_text()
    for name in map(STOCK_NAMES.get, services.split(",")):
        remedy = check.stock_remedy(name, services.split(","))
        assert ("our unit stops it" in remedy) == (f"Conflicts={name}.service" in text)
