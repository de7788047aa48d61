"""Adapt the `ovs` library's connections. Its settings hold for the whole process."""

import codecs
import errno
import random
import select
import socket
from typing import Any

from ovs import poller, stream

from metadata_proxy.sources.ovn.endpoints import TlsFiles, host_and_port


class _WholeCharacters(stream.Stream):  # type: ignore[misc]
    """The library disconnects if a read ends inside a character, as of a port's name."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def recv(self, n: int) -> tuple[int, bytes]:
        error, data = super().recv(n)
        if error or not data:
            return error, b""
        whole = self._decoder.decode(data).encode()
        return 0 if whole else errno.EAGAIN, whole


class _Resolving(_WholeCharacters):
    """Resolves host names, which the library does only with libunbound.

    The library also lets an unreadable TLS file end its caller; here it fails only the attempt.
    """

    @classmethod
    def _open(cls, suffix: str, dscp: int) -> Any:
        try:
            found = socket.getaddrinfo(*host_and_port(suffix), type=socket.SOCK_STREAM)
            address, port, *_ = random.choice(found)[4]
            return super()._open(f"[{address!s}]:{port!s}", dscp)
        except (OSError, UnicodeError):
            return errno.EHOSTUNREACH, None


class _UnixStream(_WholeCharacters, stream.UnixStream):  # type: ignore[misc]
    pass


class _TcpStream(_Resolving, stream.TCPStream):  # type: ignore[misc]
    pass


class _TlsStream(_Resolving, stream.SSLStream):  # type: ignore[misc]
    """Counts as connected before its handshake, which the first read or write then makes.

    The library allows a connection only a few seconds, too few for a busy server's handshake. It
    also spins while it waits for that.
    """

    _has_tcp = _awaits_server = False

    def connect(self) -> int:
        error: int
        if self._has_tcp:
            error = super().connect()
            self._awaits_server = error == errno.EAGAIN
        else:
            error = stream.Stream.connect(self)
            self._has_tcp = not error
        return error

    def wait(self, waiting: poller.Poller, event: int) -> None:
        super().wait(waiting, self.W_RECV if self._awaits_server else event)


def set_up(tls: TlsFiles | None) -> None:
    # The default is select(), which fails once a descriptor's number is above 1,023.
    poller.SelectPoll = select.poll
    for method, kind in ("unix", _UnixStream), ("tcp", _TcpStream), ("ssl", _TlsStream):
        stream.Stream.register_method(method, kind)
    if tls:  # The files are read for each connection, so a renewed certificate needs no reload.
        stream.Stream.ssl_set_private_key_file(tls.private_key)
        stream.Stream.ssl_set_certificate_file(tls.certificate)
        stream.Stream.ssl_set_ca_cert_file(tls.ca_cert)
