"""Build a client's TLS context from options. The master does, as a worker may not read the key."""

import os
import ssl

from oslo_config import cfg

from metadata_proxy.config.files import ConfigError


def trusting(option: str, ca: str | None) -> ssl.SSLContext:
    """`ca` is the file or folder that `option` names. Without it, the system's CAs are trusted."""
    try:
        file, folder = (None, ca) if ca and os.path.isdir(ca) else (ca, None)
        return ssl.create_default_context(cafile=file, capath=folder)
    except OSError as error:
        raise ConfigError(f"cannot use {option} {ca}: {error.strerror}") from None


def add_certificate(
    context: ssl.SSLContext, group: cfg.ConfigOpts, certificate: str, key: str
) -> None:
    """`certificate` and `key` name options. Without a key, the certificate's file must hold it."""
    try:
        # The empty password keeps OpenSSL from prompting for an encrypted key's.
        context.load_cert_chain(group[certificate], group[key] or None, password="")
    except OSError as error:
        files = " with ".join(f"{name} {group[name]}" for name in (certificate, key) if group[name])
        raise ConfigError(f"cannot use {files}: {error.strerror}") from None
