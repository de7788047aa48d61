"""`metadata-proxy-ctl check` and readiness against real Neutron and Nova."""

import json

from tests.lab import config
from tests.support import ctl, guest, wait


def test_check_tries_the_real_secret_and_compares_the_host(lab, cloud, serving, tmp_path):
    def check(**options):
        files = (lab.neutron_conf, lab.metadata_ini, config.write_ini(tmp_path / "a.ini", options))
        return ctl.findings(*(f"--config-file={file}" for file in files))

    wait.until(lambda: cloud.agents(host=serving.host), what="the agent entry", interval=0.2)
    good = check(host=serving.host)
    assert {good[part][0] for part in ("broker", "neutron", "nova", "secret")} == {"ok"}
    # The lab's neutron.conf sets root_helper for the DHCP agents.
    assert good["config"][0] == "note"
    assert "root_helper is ignored" in good["config"][1]
    bad = check(host=f"{serving.host}.example.org", metadata_proxy_shared_secret="wrong")
    assert bad["secret"][0] == "error"
    if lab.neutron_release.startswith("24."):
        assert (good["host"][0], bad["host"][0]) == ("note", "note")
    else:
        assert (good["host"][0], bad["host"][0]) == ("ok", "warning")
        assert bad["host"][1].endswith(f"set host = {serving.host}")


def test_readiness_tries_the_real_secret_before_any_guest_asks(node):
    def failing():
        return json.loads(guest.fetch(health, None, "/readyz").body or "{}").get("failing", {})

    health = node.dir / "health"
    node.start({"health_bind": f"unix:{health}", "metadata_proxy_shared_secret": "wrong"})
    wait.until(lambda: "shared secret" in failing().get("nova", ""), 60, "/readyz", interval=0.2)
    wait.until(lambda: list(failing()) == ["nova"], what="Neutron to pass", interval=0.2)
