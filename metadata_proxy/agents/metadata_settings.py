"""Reads and checks the metadata options, which the metadata and compute agents both use."""

import os
import ssl
from pathlib import Path

from oslo_config import cfg

from metadata_proxy.config import accounts, shared_secret, tls
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import required, required_number
from metadata_proxy.http import unix
from metadata_proxy.model.account import Account
from metadata_proxy.protocols.metadata.nova_client import NovaEndpoint
from metadata_proxy.protocols.metadata.settings import MetadataSettings

_MODES = {"user": 0o644, "group": 0o664, "all": 0o666}


def parse(conf: cfg.ConfigOpts, *, has_haproxy: bool = True) -> MetadataSettings:
    user, group = conf.metadata_proxy_user, conf.metadata_proxy_group
    account = accounts.find(user, group) if has_haproxy and (user or group) else None
    mode = conf.metadata_proxy_socket_mode
    if mode == "deduce":
        mode = deduce_mode(account, group_named=bool(group), uid=os.geteuid(), gid=os.getegid())
    path = Path(required(conf, "metadata_proxy_socket")).absolute()
    if len(os.fsencode(path)) > unix.MAX_PATH:
        raise ConfigError(
            f"metadata_proxy_socket {path} is longer than {unix.MAX_PATH} bytes; "
            "shorten it, or state_path"
        )
    host, *fallbacks = required(conf, "nova_metadata_host").split(",")
    return MetadataSettings(
        socket=path,
        socket_mode=_MODES[mode],
        backlog=int(required(conf, "metadata_backlog")),
        workers=max(1, int(required(conf, "metadata_workers"))),
        requests_at_once=int(required(conf, "metadata_threads")),
        deadline=required_number(conf, "metadata_request_deadline"),
        cache_seconds=required_number(conf, "identity_cache_seconds"),
        account=account,
        nova=NovaEndpoint(
            host=host,
            fallbacks=tuple(fallbacks),
            port=int(required(conf, "nova_metadata_port")),
            tls=_tls(conf) if conf.nova_metadata_protocol == "https" else None,
            secret=shared_secret.read(conf),
        ),
    )


def require_routers(conf: cfg.ConfigOpts) -> None:
    """Refuse `serve_routers = false` where only the metadata workers can serve guests."""
    if not conf.serve_routers:
        raise ConfigError(
            "serve_routers = false needs dhcp_mode = host and --services metadata,dhcp; "
            "otherwise nothing would answer guests' metadata requests"
        )


def deduce_mode(haproxy: Account | None, *, group_named: bool, uid: int, gid: int) -> str:
    """The narrowest socket mode that lets haproxy connect.

    If no group is named, the L3 and DHCP agents start haproxy under their own group.
    """
    if haproxy is None or haproxy.uid in (0, uid):
        return "user"
    return "group" if not group_named or haproxy.gid == gid else "all"


def _tls(conf: cfg.ConfigOpts) -> ssl.SSLContext:
    ca = None if conf.nova_metadata_insecure else conf.auth_ca_cert or None
    context = tls.trusting("auth_ca_cert", ca)
    if conf.nova_metadata_insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if conf.nova_client_cert and conf.nova_client_priv_key:
        tls.add_certificate(context, conf, "nova_client_cert", "nova_client_priv_key")
    return context
