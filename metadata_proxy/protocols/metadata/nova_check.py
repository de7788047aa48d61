"""Whether the server that we are given is Nova's metadata API, and shares our secret.

`check` and readiness both judge Nova here. Asking for the version list leaves nothing in Nova's
own log. `check_secret` leaves up to two lines there, so it should not be repeated often.
"""

import uuid
from typing import Literal

from metadata_proxy.http.client import HttpReply
from metadata_proxy.protocols.metadata.nova import TEMPORARY, NovaClient, NovaRequest
from metadata_proxy.runtime.upstream_health import Unavailable, UpstreamUnusable

Cause = Literal["not nova", "wrong secret", "ignores signatures"]

NOT_NOVA = "This is not Nova's metadata API"
# Every release of Nova lists these among its versions.
_VERSIONS = {b"2009-04-04", b"latest"}


class NovaMisconfigured(UpstreamUnusable):
    """The server answers, but no guest can be served. The reason says what to change."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__("nova", reason)
        self.cause = cause


def check_api(nova: NovaClient, timeout: float) -> None:
    """Raises Misconfigured, or Unavailable if the server is away or failing."""
    reply = nova.ping(timeout)
    if fault := judge_versions(reply, nova.authority):
        raise fault


def check_secret(nova: NovaClient, timeout: float) -> None:
    """Raises as `check_api` does. Nova checks a signature before it looks for the instance."""
    nobody = str(uuid.uuid4())
    question = NovaRequest("GET", "/openstack", b"", nobody, nobody, "192.0.2.1", f"req-{nobody}")
    signed = nova.ask_once(question, timeout).status
    # A refusal already shows that signatures are checked.
    forged = signed if signed == 403 else nova.ask_once(question, timeout, forged=True).status
    if fault := judge_signatures(signed, forged):
        raise fault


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
    """Takes Nova's statuses for an unknown instance, with our signature and with a false one."""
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
