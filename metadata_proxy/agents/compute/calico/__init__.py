"""Calico mode: the compute agent with ports from etcd, on taps that the host routes.

mode, settings     join the etcd source to the compute agent
services           what a guest on a routed tap is given
gateways           check that the host can answer ARP for guests' gateways
explainer          the steps of `explain` that differ from host mode's

This package may import `agents.compute`, the modules in `agents` and any lower layer.
"""
