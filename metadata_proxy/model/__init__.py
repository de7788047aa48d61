"""The records that all layers share, and the three interfaces between the layers.

The records are frozen, and nothing here does I/O. The interfaces are `port_source`,
`instance_lookup` and `network_backend`. This package imports no other package of ours.
"""
