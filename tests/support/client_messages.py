"""The options that real DHCPv4 clients put in a DISCOVER, apart from the message type.

They were captured on Debian 12, with each client set to ask for the MTU and the classless routes.
"""

CLIENTS = ("dhclient", "dhcpcd", "udhcpc", "networkd")


def options(client, mac, hostname):
    """Return the options by code, in the client's order. `mac` is packed."""
    name, iaid = hostname.encode(), b"\xff" + mac[2:]
    return {
        "dhclient": {12: name, 55: bytes([1, 28, 2, 3, 15, 6, 119, 12, 44, 47, 26, 121, 42])},
        "dhcpcd": {
            55: bytes([1, 121, 3, 6, 12, 15, 26, 28, 33, 51, 54, 58, 59, 119]),
            57: (1472).to_bytes(2),
            61: iaid + bytes.fromhex("0001 0001 32c6bda0") + mac,
            80: b"",
            116: b"\1",
            145: b"\1",
        },
        "udhcpc": {
            57: (576).to_bytes(2),
            55: bytes([1, 3, 6, 12, 15, 26, 28, 42, 121]),
            12: name,
            60: b"udhcp 1.35.0",
            61: b"\1" + mac,
        },
        "networkd": {
            61: iaid + bytes.fromhex("0002 0000ab11 0033") + mac,
            55: bytes([1, 3, 6, 12, 15, 26, 33, 42, 120, 121]),
            57: (1472).to_bytes(2),
            12: name,
        },
    }[client]
