"""Attach a classic BPF program to a socket, so that the kernel drops what is not wanted."""

import ctypes
import socket
import struct
from collections.abc import Sequence

# An instruction is its code, the jumps if true and if false, and a constant. See linux/filter.h.
Instruction = tuple[int, int, int, int]
LOAD_HALF, LOAD_BYTE, AND, JUMP_IF_EQUAL = 0x28, 0x30, 0x54, 0x15
DROP, ACCEPT = (0x06, 0, 0, 0), (0x06, 0, 0, 2**32 - 1)

_SO_ATTACH_FILTER = 26


def attach(sock: socket.socket, instructions: Sequence[Instruction]) -> None:
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    header = struct.pack("HP", len(instructions), ctypes.addressof(program))
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)
