"""Parse and validate the options that say where the two databases are."""

import os
import re
import ssl
from dataclasses import dataclass

from oslo_config import cfg

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import required, required_number

_REMOTE = re.compile(r"(tcp|ssl):(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)
_FORMS = "tcp:HOST:PORT, ssl:HOST:PORT or unix:/PATH"
_TLS_OPTIONS = "ovn_sb_private_key", "ovn_sb_certificate", "ovn_sb_ca_cert"


@dataclass(frozen=True)
class TlsFiles:
    private_key: str
    certificate: str
    ca_cert: str

    def context(self) -> ssl.SSLContext:
        """Like OVN's own programs, verify the server's CA but not its name. Raises OSError."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(self.ca_cert)
        # The empty password keeps OpenSSL from prompting for an encrypted key's.
        context.load_cert_chain(self.certificate, self.private_key, password="")
        return context


@dataclass(frozen=True)
class Endpoint:
    """A database's servers, any one of which will do. `peer` is its name in errors and `status`.

    A connection that delivers no rows within `timeout` seconds is started afresh.
    """

    peer: str
    remotes: tuple[str, ...]
    tls: TlsFiles | None = None
    probe_milliseconds: int = 60_000
    timeout: float = 180


def host_and_port(suffix: str) -> tuple[str, int]:
    """Split what follows `tcp:` or `ssl:`."""
    host, _, port = suffix.rpartition(":")
    return host.strip("[]"), int(port)


def southbound(conf: cfg.ConfigOpts) -> Endpoint:
    return _endpoint(conf, "southbound", "ovn", "ovn_sb_connection")


def local_switch(conf: cfg.ConfigOpts) -> Endpoint:
    return _endpoint(conf, "ovsdb", "ovs", "ovsdb_connection")


def _endpoint(conf: cfg.ConfigOpts, peer: str, section: str, name: str) -> Endpoint:
    listed = (each.strip() for each in required(conf[section], name).split(","))
    remotes = tuple(dict.fromkeys(filter(None, listed)))
    if wrong := [each for each in remotes or (",",) if not _is_remote(each)]:
        raise ConfigError(f"[{section}] {name} takes {_FORMS}, not {wrong[0]}")
    return Endpoint(
        peer,
        remotes,
        _tls(conf, name) if any(each.startswith("ssl:") for each in remotes) else None,
        int(required(conf.ovn, "ovsdb_probe_interval")),
        required_number(conf[section], "ovsdb_connection_timeout"),
    )


def _is_remote(text: str) -> bool:
    if text.startswith("unix:"):
        return os.path.isabs(text.removeprefix("unix:"))
    return bool((found := _REMOTE.fullmatch(text)) and 0 < int(found[3]) < 2**16)


def _tls(conf: cfg.ConfigOpts, needed_by: str) -> TlsFiles:
    if unset := [name for name in _TLS_OPTIONS if not conf.ovn[name]]:
        raise ConfigError(f"an ssl: {needed_by} needs [ovn] {' and '.join(unset)}")
    files = TlsFiles(*(conf.ovn[name] for name in _TLS_OPTIONS))
    for name in _TLS_OPTIONS:
        try:
            open(conf.ovn[name], "rb").close()
        except OSError as error:
            raise ConfigError(f"cannot read {name} {conf.ovn[name]}: {error.strerror}") from None
    try:
        files.context()
    except OSError as error:
        raise ConfigError(
            f"cannot use {', '.join(_TLS_OPTIONS)}: {error.strerror}; they must be PEM files, "
            "and the key must be the certificate's, without a password"
        ) from None
    return files
