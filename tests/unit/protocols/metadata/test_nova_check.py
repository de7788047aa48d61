"""The checks of Nova that `check` and /readyz share."""

import pytest

from metadata_proxy.http.client import HttpReply
from metadata_proxy.protocols.metadata import nova_check


@pytest.mark.parametrize(
    ("signed", "forged", "text"),
    [
        (403, 403, "metadata_proxy_shared_secret"),
        (404, 404, "ignores signatures"),
        (200, 200, "ignores signatures"),
        (500, 403, "status 500 for any instance"),
        (500, 500, "service_metadata_proxy"),
        (503, 503, "status 503 for any instance"),
    ],
)
def test_each_fault_with_signatures_is_named(signed, forged, text):
    assert text in nova_check.judge_signatures(signed, forged).reason


def test_nova_passes_if_it_refuses_only_the_forged_signature():
    assert nova_check.judge_signatures(404, 403) is None


@pytest.mark.parametrize(
    "reply",
    [
        HttpReply(200, {}, b'{"versions": []}', True),
        HttpReply(200, {}, b"", True),
        HttpReply(302, {}, b"", True),
        HttpReply(404, {}, b"2009-04-04\nlatest", True),
        None,
    ],
)
def test_another_server_is_not_taken_for_nova(reply):
    assert "This is not Nova's metadata API" in nova_check.judge_versions(reply, "a:1").reason


def test_novas_version_list_is_recognised():
    reply = HttpReply(200, {}, b"1.0\n2007-01-19\n2009-04-04\nlatest", True)
    assert nova_check.judge_versions(reply, "a:1") is None
