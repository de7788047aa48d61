#!/usr/bin/python3
"""Stands in for each stock agent in the machine. It does only what could collide with ours."""

import contextlib
import os
import signal
import socket
import sys

SOCKET = "/var/lib/neutron/metadata_proxy"

if not sys.argv[0].endswith("neutron-metadata-agent"):
    signal.pause()
with contextlib.suppress(FileNotFoundError):
    os.unlink(SOCKET)
listener = socket.create_server(SOCKET, family=socket.AF_UNIX)
while True:
    with contextlib.suppress(OSError), listener.accept()[0] as connection:
        connection.recv(2**16)
        connection.sendall(b'HTTP/1.0 200 OK\r\n\r\n{"uuid": "stock"}')
