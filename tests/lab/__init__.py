"""A small, real OpenStack control plane on loopback. See README.md."""
