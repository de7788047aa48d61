"""Read ports from the etcd of a Calico cloud, where Neutron's driver stores them as endpoints.

source             keep one host's inventory current
snapshot, keys     which keys a host reads, and what they held at one revision
parsing            turn the values into an inventory
port_finder        search for endpoints, for an operator
client, watch      etcd's JSON API: reads with a login and fail-over, and streams of changes
settings           where etcd is

This package may import monitoring, http, config, model and runtime.
"""
