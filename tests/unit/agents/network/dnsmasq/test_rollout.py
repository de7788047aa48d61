"""How many daemons are restarted at once, and when that stops."""

import contextlib

import pytest

from metadata_proxy.agents.network.dnsmasq.rollout import AT_ONCE, RestartDeferred, Rollout


def permit(rollout, network_id):
    return rollout.permit(network_id, "dnsmasq", wait=False, forced=False)


def test_one_daemon_restarts_first_and_then_a_few_at_a_time():
    rollout = Rollout("", lambda program: [], (called := []).append)
    with permit(rollout, "first"), pytest.raises(RestartDeferred), permit(rollout, "second"):
        pass
    assert called == ["second"]
    with contextlib.ExitStack() as running:
        for number in range(AT_ONCE):
            running.enter_context(permit(rollout, str(number)))
        with pytest.raises(RestartDeferred), permit(rollout, "last"):
            pass
    assert called == ["second", "last"]


def test_failed_restart_halts_the_rollout_until_the_config_changes(tmp_path):
    (config := tmp_path / "dnsmasq.conf").write_text("cache-size=1\n")
    rollout = Rollout(str(config), lambda program: [], lambda network_id: None)
    with pytest.raises(OSError, match="no room"), permit(rollout, "first"):
        raise OSError("no room")
    with (
        pytest.raises(OSError, match="first did not come back: no room"),
        permit(rollout, "second"),
    ):
        pass
    config.write_text("cache-size=2\n")
    with permit(rollout, "second"):
        assert "no room" in rollout.problem
    assert rollout.problem is None
