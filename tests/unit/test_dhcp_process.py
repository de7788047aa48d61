"""A daemon's start is judged by whether it can be found, even if a search has missed it."""

from unittest import mock

import pytest

from metadata_proxy.dhcp.dnsmasq import process


@pytest.mark.parametrize("is_running", [True, False])
def test_a_daemon_that_forks_during_the_search_has_not_ended(monkeypatch, is_running):
    daemon = mock.Mock(**{"find.side_effect": [False, is_running], "_named.return_value": None})
    monkeypatch.setattr(process.programs, "is_wrapper", lambda _: False)
    monkeypatch.setattr(process.daemons, "search", lambda *_: [])
    assert process.Process._appears(daemon, diskless=False) is is_running
