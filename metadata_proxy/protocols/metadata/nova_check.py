"""Check that the configured server is Nova's metadata API, and has the same shared secret.

Both `metadata-proxy-ctl check` and /readyz use these checks. `check_api` leaves nothing in Nova's
log. `check_secret` leaves up to two lines there, so it should not be repeated often.
"""

import uuid
from typing import Literal, Protocol

from metadata_proxy.http.client import HttpReply
from metadata_proxy.protocols.metadata.nova_host import TEMPORARY, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamUnusable

Cause = Literal["not nova", "wrong secret", "ignores signatures"]

NOT_NOVA = "This is not Nova's metadata API"
# Every release of Nova lists these among its versions.
_VERSIONS = {b"2009-04-04", b"latest"}


class NovaProbes(Protocol):
    """The part of `NovaClient` that the checks use."""

    authority: str

    def ping(self, timeout: float) -> HttpReply | None: ...

    def ask_once(
        self, nova_request: NovaRequest, timeout: float, *, forged: bool = False
    ) -> HttpReply: ...


class NovaMisconfigured(UpstreamUnusable):
    """The server answers, but no guest can be served. The reason says what to change."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__("nova", reason)
        self.cause = cause


def check_api(nova: NovaProbes, timeout: float) -> None:
    """Raises NovaMisconfigured, or Unavailable if the server is unreachable or failing."""
    reply = nova.ping(timeout)
    if fault := judge_versions(reply, nova.authority):
        raise fault


def check_secret(nova: NovaProbes, timeout: float) -> None:
    """Ask for a made-up instance, with a valid and a forged signature. Raises as `check_api`.

    This works because Nova checks the signature before it looks for the instance.
    """
    probe = _made_up_request()
    signed = nova.ask_once(probe, timeout).status
    # A refusal already shows that signatures are checked.
    forged = signed if signed == 403 else nova.ask_once(probe, timeout, forged=True).status
    if fault := judge_signatures(signed, forged):
        raise fault


def refuses_forgery(nova: NovaProbes, timeout: float) -> bool:
    """Whether Nova checks signatures, which it can do without a database. Raises Unavailable."""
    return nova.ask_once(_made_up_request(), timeout, forged=True).status == 403


def _made_up_request() -> NovaRequest:
    fake_id = str(uuid.uuid4())
    return NovaRequest("GET", "/openstack", b"", fake_id, fake_id, "192.0.2.1", f"req-{fake_id}")


def judge_versions(reply: HttpReply | None, authority: str) -> NovaMisconfigured | None:
    """`reply` is None if the server's answer could not be read as HTTP."""
    if reply and reply.status == 200 and set(reply.body.split()) >= _VERSIONS:
        return None
    answer = f"status {reply.status} without Nova's versions" if reply else "no usable HTTP reply"
    return NovaMisconfigured(
        "not nova",
        f"{NOT_NOVA}: {authority} gives {answer}; check nova_metadata_host, nova_metadata_port "
        "and nova_metadata_protocol",
    )


def judge_signatures(signed: int, forged: int) -> Unavailable | None:
    """The fault, if any, shown by Nova's statuses for a valid and for a forged signature."""
    if signed == 403:
        return NovaMisconfigured(
            "wrong secret",
            "Nova refuses our shared secret; copy [neutron] metadata_proxy_shared_secret from "
            "nova.conf",
        )
    if forged != 403 and forged not in TEMPORARY:
        return NovaMisconfigured(
            "ignores signatures",
            "Nova ignores signatures; set [neutron] service_metadata_proxy = true in nova.conf",
        )
    if signed in TEMPORARY:
        reason = f"Nova lists its versions, but gives status {signed} for any instance; see its log"
        if forged == 500:  # Checking a signature needs no database, so Nova did not check it.
            reason += ", and that nova.conf has [neutron] service_metadata_proxy = true"
        return Unavailable("nova", reason)
    return None
