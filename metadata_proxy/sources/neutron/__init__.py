"""Talking to Neutron: calls with deadlines, and replies parsed into frozen records."""
