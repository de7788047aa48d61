"""Ethernet, IP and UDP framing, ARP and neighbour discovery. No I/O; imports only model."""
