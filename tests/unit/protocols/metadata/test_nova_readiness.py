"""How /readyz treats Nova probes that fail while guests are being served."""

import pytest

from metadata_proxy.http.client import HttpReply
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.metadata import deep_check, nova_readiness
from metadata_proxy.protocols.metadata.nova_client import NovaRequest
from metadata_proxy.protocols.metadata.request_samples import RequestSamples
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamHealth

GUEST = NovaRequest("GET", "/openstack", b"", "instance", "project", "10.0.0.5", "req-1")


class Nova:
    """A status of None is an answer that comes too late for a probe."""

    authority = "nova:8775"

    def __init__(self, *, known, unknown):
        self.peer, self.known, self.unknown = UpstreamHealth("nova"), known, unknown

    def ping(self, timeout):
        return HttpReply(200, {}, b"2009-04-04\nlatest", True)

    def ask_once(self, question, timeout, *, forged=False):
        is_known = question.instance_id == GUEST.instance_id
        if not (status := 403 if forged else self.known if is_known else self.unknown):
            raise Unavailable("nova", "timed out")
        return HttpReply(status, {}, b"", True)


@pytest.fixture(autouse=True)
def _no_history(monkeypatch):
    monkeypatch.setattr(deep_check, "_FIRST_GAP_SECONDS", 0)
    metrics.GUEST_SERVED.set(float("-inf"), "nova")


@pytest.mark.parametrize(("known", "unknown"), [(200, 500), (None, None)])
def test_a_served_guest_outweighs_a_failure_on_the_made_up_instance(known, unknown):
    readiness = nova_readiness.NovaReadiness(Nova(known=known, unknown=unknown))
    assert "nova" in readiness.problems()
    readiness.record(GUEST, 200)
    assert readiness.problems() == {}


@pytest.mark.parametrize(("known", "is_named"), [(200, False), (500, True)])
def test_after_a_guests_failure_a_real_instance_decides(known, is_named):
    readiness = nova_readiness.NovaReadiness(Nova(known=known, unknown=500))
    readiness.record(GUEST, 200)
    readiness.record(GUEST, None)
    assert ("nova" in readiness.problems()) == is_named


def test_wrong_secret_is_reported_even_after_a_guest_was_served():
    readiness = nova_readiness.NovaReadiness(Nova(known=403, unknown=403))
    readiness.record(GUEST, 200)
    assert "shared secret" in readiness.problems()["nova"]


def test_later_success_in_another_worker_clears_the_failure():
    def fail(question):
        raise Unavailable("nova", "status 500")

    ours, theirs = RequestSamples("nova"), RequestSamples("nova")
    for tenant in "ab":
        ours.failed(tenant, GUEST)
    with pytest.raises(Unavailable):
        ours.confirm(fail)
    theirs.served("c", GUEST)
    ours.confirm(fail)
