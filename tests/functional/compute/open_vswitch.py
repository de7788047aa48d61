"""Helpers for the `switch` fixture, which runs real Open vSwitch."""


def add_bridge(switch, name):
    switch("ovs-vsctl", "add-br", name, "--", "set", "Bridge", name, "datapath_type=netdev")
