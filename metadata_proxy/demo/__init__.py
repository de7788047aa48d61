"""`metadata-proxy-demo`, with its stand-ins for Neutron, Nova and the message broker.

The tests build on these stand-ins, and the agent never imports them. This package is in the top
layer: it may import every other package except `ctl`.
"""
