"""Parse and validate the options that say where the two databases are."""

import os
import re
import ssl
from dataclasses import dataclass

from oslo_config import cfg

from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import required, required_number

_HOST = r"\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?"
_REMOTE = re.compile(rf"(tcp|ssl):({_HOST}):(\d{{1,5}})", re.ASCII)
_FORMS = "tcp:HOST:PORT, ssl:HOST:PORT or unix:/PATH, separated by commas"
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

    def common_name(self) -> str:
        """The certificate's CN, which OVN's access control compares with the chassis's name."""
        subject = ssl._ssl._test_decode_cert(self.certificate)["subject"]  # type: ignore[attr-defined]
        return str(dict(pair for part in subject for pair in part).get("commonName", ""))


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
        raise ConfigError(f"[{section}] {name} takes {_FORMS}, not {wrong[0]!r}")
    return Endpoint(
        peer,
        remotes,
        _tls(conf, name) if any(each.startswith("ssl:") for each in remotes) else None,
        int(required(conf.ovn, "ovsdb_probe_interval")),
        required_number(conf[section], "ovsdb_connection_timeout"),
    )


def _is_remote(text: str) -> bool:
    if text.startswith("unix:"):
        # White space is most likely a missing comma between two servers.
        return os.path.isabs(text.removeprefix("unix:")) and len(text.split()) == 1
    return bool((found := _REMOTE.fullmatch(text)) and 0 < int(found[3]) < 2**16)


def _tls(conf: cfg.ConfigOpts, needed_by: str) -> TlsFiles:
    if unset := [name for name in _TLS_OPTIONS if not conf.ovn[name]]:
        raise ConfigError(f"an ssl: {needed_by} needs [ovn] {' and '.join(unset)}")
    files = TlsFiles(*(conf.ovn[name] for name in _TLS_OPTIONS))
    if fault := _unreadable(conf) or _unusable(files):
        raise ConfigError(f"an ssl: {needed_by} needs its TLS files, but {fault}")
    return files


def _unreadable(conf: cfg.ConfigOpts) -> str:
    faults = []
    for name in _TLS_OPTIONS:
        try:
            open(conf.ovn[name], "rb").close()
        except OSError as error:
            faults.append(f"{name} {conf.ovn[name]} cannot be read ({error.strerror})")
    return ", and ".join(faults)


def _unusable(files: TlsFiles) -> str:
    for name, path in ("ovn_sb_ca_cert", files.ca_cert), ("ovn_sb_certificate", files.certificate):
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        except OSError:
            return f"{name} {path} holds no certificate in PEM format"
    try:
        files.context()
    except OSError as error:
        return (
            f"ovn_sb_private_key {files.private_key} must be the key of ovn_sb_certificate, in PEM "
            f"format and without a password: {error.strerror}"
        )
    return ""
