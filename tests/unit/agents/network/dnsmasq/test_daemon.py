"""A daemon's start is judged by whether it can be found, even if a search has missed it."""

from unittest import mock

import pytest

from metadata_proxy.agents.network.dnsmasq import daemon


@pytest.mark.parametrize("is_running", [True, False])
def test_a_daemon_that_forks_during_the_search_has_not_ended(monkeypatch, is_running):
    process = mock.Mock(
        **{"find.side_effect": [False, is_running], "_pid_from_file.return_value": None}
    )
    monkeypatch.setattr(daemon.programs, "is_wrapper", lambda _: False)
    monkeypatch.setattr(daemon.daemons, "search", lambda *_: [])
    assert daemon.Daemon._wait_until_started(process, diskless=False) is is_running
