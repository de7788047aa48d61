"""A guest's body on its way to Nova."""

import asyncio
import tempfile
import time
from unittest import mock

from metadata_proxy.http import parsing, wsgi
from metadata_proxy.http.client import HttpReply
from metadata_proxy.http.limits import UNKNOWN
from metadata_proxy.model.identity import Identity
from metadata_proxy.protocols.metadata import haproxy_headers
from metadata_proxy.protocols.metadata.app import MetadataApp

NETWORK = "7cd4a3f2-5b1e-4c8d-9a60-0123456789ab"


def test_the_largest_body_needs_no_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    nova = mock.AsyncMock(**{"ask.return_value": HttpReply(200, {}, b"", reusable=False)})
    identity = Identity("instance", "project", "port", NETWORK, "lookup")
    lookup = mock.Mock(**{"identify_now.return_value": identity})
    app = MetadataApp(lookup, nova, lambda *_: None)
    headers = {haproxy_headers.NETWORK: NETWORK, haproxy_headers.FORWARDED: "10.0.0.5"}
    request = parsing.HttpRequest("POST", "/", headers, b"x" * parsing.MAX_BODY)
    exchange = wsgi.RequestState(time.monotonic() + 60, UNKNOWN, request=request)
    relay = wsgi.call(app, wsgi.environ_of(request, exchange))
    assert asyncio.run(relay.response).status_code == 200
    assert nova.ask.call_args.args[0].body == request.body
