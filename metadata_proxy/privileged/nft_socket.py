"""Ask the kernel about host mode's nftables table over netlink. nft may first read every rule."""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator, Mapping

from metadata_proxy.privileged import links, nft_rules

TABLE_NAME = nft_rules.TABLE.split()[1]
NLMSG_ERROR = 2
FAMILY_BYTES = 4  # The size of the header that precedes a message's attributes.

_NETLINK_NETFILTER, _NFPROTO_NETDEV, _NLM_F_REQUEST = 12, 5, 1
_NLM_F_DUMP, _NLMSG_DONE = 0x300, 3
_HEADER = struct.Struct("=IHHII")


@contextlib.contextmanager
def request(kind: int, names: Mapping[int, str], flags: int = 0) -> Iterator[socket.socket]:
    """Send a message whose attributes are these names, and yield the socket for its replies."""
    body = struct.pack("B3x", _NFPROTO_NETDEV)
    for attribute, name in names.items():
        text = name.encode() + b"\0"
        body += struct.pack("=HH", 4 + len(text), attribute) + text + bytes(-len(text) % 4)
    head = _HEADER.pack(_HEADER.size + len(body), kind, _NLM_F_REQUEST | flags, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as kernel:
        kernel.send(head + body)
        yield kernel


def replies(kernel: socket.socket) -> Iterator[tuple[int, bytes]]:
    """Yield each message's type and body. The caller must stop after the last message."""
    while True:
        data, at = kernel.recv(2**16), 0
        while at < len(data):
            size, kind, *_ = _HEADER.unpack_from(data, at)
            yield kind, data[at + _HEADER.size : at + size]
            at += size + -size % 4


def dump(kind: int, names: Mapping[int, str]) -> Iterator[dict[int, bytes]]:
    """Yield the attributes of each message of a dump. A table or set that is missing has none."""
    with request(kind, names, _NLM_F_DUMP) as kernel:
        for reply_kind, body in replies(kernel):
            if reply_kind in (_NLMSG_DONE, NLMSG_ERROR):
                if (code := -struct.unpack_from("i", body)[0]) not in (0, errno.ENOENT):
                    raise OSError(code, os.strerror(code))
                return
            yield dict(links.attributes(body[FAMILY_BYTES:]))
