"""`metadata-proxy-demo`, with its stand-ins for Neutron, Nova and the message broker.

`main` runs two parts: `metadata_service`, and then `builtin_mode` inside a `sandbox`.

The tests build on these stand-ins, and the agent never imports them. This package is in the top
layer: it may import every other package except `ctl`.
"""
