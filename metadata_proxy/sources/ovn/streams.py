"""Adapt the `ovs` library's connections. Its settings hold for the whole process."""

import errno
import random
import select
import socket
from typing import Any

from ovs import poller, stream

from metadata_proxy.sources.ovn.endpoints import TlsFiles, host_and_port


def _resolving(base: Any) -> Any:
    """Subclass a stream to resolve host names, which the library does only with libunbound.

    The library also lets an unreadable TLS file end its caller; here it fails only the attempt.
    """

    def open_resolved(suffix: str, dscp: int) -> Any:
        try:
            found = socket.getaddrinfo(*host_and_port(suffix), type=socket.SOCK_STREAM)
            address, port, *_ = random.choice(found)[4]
            return base._open(f"[{address!s}]:{port!s}", dscp)
        except (OSError, UnicodeError):
            return errno.EHOSTUNREACH, None

    return type(base.__name__, (base,), {"_open": staticmethod(open_resolved)})


def set_up(tls: TlsFiles | None) -> None:
    # The default is select(), which fails once a descriptor's number is above 1,023.
    poller.SelectPoll = select.poll
    stream.Stream.register_method("tcp", _resolving(stream.TCPStream))
    stream.Stream.register_method("ssl", _resolving(stream.SSLStream))
    if tls:  # The files are read for each connection, so a renewed certificate needs no reload.
        stream.Stream.ssl_set_private_key_file(tls.private_key)
        stream.Stream.ssl_set_certificate_file(tls.certificate)
        stream.Stream.ssl_set_ca_cert_file(tls.ca_cert)
